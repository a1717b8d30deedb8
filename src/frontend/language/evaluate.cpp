#include "frontend/language/evt_rules.hpp"
#include "frontend/language/script.hpp"
#include "ir/graph.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

// Tuples can double with each line, and they make no nodes, so the graph's limit does not bound them.
constexpr int64_t kMaxTupleItems = 1 << 18;

class Evaluation {
 public:
  Evaluation(const Script& script, const Declarations* declarations) : script_(script), declarations_(declarations) {}

  Returned run(const std::map<StepId, Datum>& inputs) {
    for (const Step& step : script_.steps) {
      const auto input = inputs.find(length(data_));
      data_.push_back(at(step, [&] { return input == inputs.end() ? compute(step) : admit(step, input->second); }));
    }
    const Datum& returned = data_[script_.returned];
    const Data results = returned.is<Tuple>() ? returned.items() : Data{returned};
    std::vector<Value> values;
    for (int i = 0; i < length(results); ++i) {
      const StepId written = script_.result_step(i).value_or(script_.returned);
      values.push_back(at(script_.steps[written], [&] { return result(i, results[i]); }).value());
    }
    return {values, returned.is<Tuple>()};
  }

 private:
  template <class Work>
  Datum at(const Step& step, Work work) const {
    try {
      return work();
    } catch (const ArgumentError& error) {
      throw ArgumentError(script_.source->located(error.what(), step.where));
    } catch (const UnsupportedError& error) {
      throw UnsupportedError(script_.source->located(error.what(), step.where));
    }
  }

  const TensorSpec* declaration_of(std::string_view name) const {
    return declarations_ != nullptr && declarations_->contains(name) ? &declarations_->find(name)->second : nullptr;
  }

  Datum admit(const Step& step, const Datum& input) const {
    const TensorSpec* example = declaration_of(step.where);
    return example != nullptr && input.is<Value>() ? evt::as_input(step.where, input.value(), *example) : input;
  }

  Data operands_of(const Step& step) {
    Data operands;
    for (const StepId id : step.operands) {
      if (operands.emplace_back(data_[id]).is<Tuple>()) tuple_items_ += length(data_[id].items());
    }
    if (tuple_items_ > kMaxTupleItems)
      throw UnsupportedError(text_of("this is past the limit of ", kMaxTupleItems, " items in all tuples"));
    return operands;
  }

  Datum compute(const Step& step) {
    if (step.kind == Step::Kind::Input && step.operands.empty())
      throw ArgumentError(text_of("the call gives no argument for ", step.where));
    if (step.kind == Step::Kind::Input || step.kind == Step::Kind::Name) return data_[step.operands[0]];
    Data operands = operands_of(step);
    if (step.kind == Step::Kind::Tuple) return Tuple(std::move(operands));
    if (step.function == nullptr) return step.evaluate(operands);
    return step.function->evaluate(declarations_ != nullptr ? evt::with_batch(*step.function, operands) : operands);
  }

  Datum result(int index, const Datum& datum) {
    const std::string_view name = script_.result_name(index);
    const TensorSpec* declared = declaration_of(name);
    if (!datum.is<Value>() && declared == nullptr)
      throw UnsupportedError(text_of("an epilogue returns a tensor or a tuple of them, not ", datum.kind()));
    if (declared == nullptr) return datum;
    const Step* origin = &script_.steps[*script_.result_step(index)];
    while (origin->kind == Step::Kind::Name) origin = &script_.steps[origin->operands[0]];
    const bool reduces = origin->function != nullptr && origin->function->family == Function::Family::Reduction;
    const std::optional<Value> reduced =
        reduces ? evt::reduced_to(declared->shape, *origin->function, operands_of(*origin)) : std::nullopt;
    return evt::as_result(name, reduced.value_or(datum.value()), *declared);
  }

  const Script& script_;
  const Declarations* declarations_;
  Data data_;  // one for each step so far
  int64_t tuple_items_ = 0;
};

}  // namespace

Returned evaluate(const Script& script, const Value& accumulator, const std::vector<std::optional<Datum>>& arguments,
                  const Declarations* declarations) {
  if (arguments.size() > script.arguments.size()) {
    const std::string names = script.arguments.empty() ? "" : text_of(" (", join(script.argument_names()), ")");
    throw ArgumentError(text_of("the epilogue takes ", script.arguments.size(), " arguments after the product", names,
                                ", and was given ", arguments.size()));
  }
  std::map<StepId, Datum> inputs = {{script.accumulator, accumulator}};
  for (int i = 0; i < length(arguments); ++i) {
    if (arguments[i]) inputs.emplace(script.arguments[i], *arguments[i]);
  }
  return Evaluation(script, declarations).run(inputs);
}

}  // namespace postlude::language
