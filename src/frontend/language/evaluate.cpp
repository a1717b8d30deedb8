#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "frontend/language/evt_rules.hpp"
#include "frontend/language/script.hpp"
#include "frontend/language/tensor.hpp"
#include "ir/graph.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

// Tuples can double with each line, and they make no nodes, so the graph's limit does not bound them.
constexpr int64_t kMaxTupleItems = 1 << 18;

// Makes an object for each tensor in `datum` that has none yet.
Datum with_tensors(Datum datum, const std::function<Tensor(const Value&)>& make) {
  if (datum.is<Tuple>()) {
    Data items;
    for (const Datum& item : datum.items()) items.push_back(with_tensors(item, make));
    return Tuple(std::move(items));
  }
  if (datum.is<Value>() && !datum.is_run_time_number() && !datum.tensor)
    datum.tensor = std::make_shared<Tensor>(make(datum.value()));
  return datum;
}

// Whether a subscript gives a view. A tensor among its indices makes a copy, unless it is 0-d and so stands for an
// integer.
bool selects(const Datum& key) {
  if (key.is<Tuple>()) return std::ranges::all_of(key.items(), selects);
  return !key.tensor || key.tensor->shape().empty();
}

// Whether a step gives a view that is not made of layout operations alone.
bool is_opaque_view(const Step& step, const Data& operands) {
  if (step.kind == Step::Kind::Subscript) return selects(operands[1]);
  return step.function != nullptr && step.function->family == Function::Family::Reshaping && operands[1].is<DType>();
}

class Evaluation {
 public:
  Evaluation(const Script& script, const Declarations* declarations) : script_(script), declarations_(declarations) {}

  Returned run(const std::map<StepId, Datum>& inputs) {
    for (const Step& step : script_.steps) {
      in_call_ = in_call_ || step.kind == Step::Kind::Input;
      const auto input = inputs.find(length(data_));
      data_.push_back(at(step, [&] { return input == inputs.end() ? compute(step) : admit(step, input->second); }));
      integers_.note(data_.back());
    }
    const Datum& returned = data_[script_.returned];
    const Data results = returned.is<Tuple>() ? returned.items() : Data{returned};
    std::vector<Value> values;
    for (int i = 0; i < length(results); ++i) {
      const StepId written = script_.result_step(i).value_or(script_.returned);
      values.push_back(at(script_.steps[written], [&] { return result(i, results[i]); }).value());
    }
    return {values, returned.is<Tuple>(), integers_.verdict()};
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
    const bool declared = example != nullptr && input.is<Value>();
    const std::string owner = length(data_) == script_.accumulator ? "" : text_of("the argument ", step.where);
    return with_tensors(declared ? evt::as_input(step.where, input.value(), *example) : input,
                        [&](const Value& value) { return Tensor(value, owner); });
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
    if (step.kind == Step::Kind::Tuple) return Tuple(std::move(operands), step.is_list);
    if (step.kind == Step::Kind::InPlace && operands[0].tensor) return assign_in_place(step, operands);
    return operate(step, std::move(operands));
  }

  Datum assign_in_place(const Step& step, const Data& operands) const {
    const Assignment assignment{script_.steps[step.operands[0]].where, step.where};
    Tensor& tensor = *operands[0].tensor;
    if (in_call_ && !tensor.owner().empty()) {
      throw UnsupportedError(
          text_of("in Python this writes to ", tensor.owner(), ", which text never does; ", assignment.advice()));
    }
    tensor.write(step.evaluate(operands).value(), assignment);
    return operands[0];
  }

  Datum operate(const Step& step, Data operands) {
    // Taking the first operand's shape, or a view of it, does not read it. What the step gives tells which it did.
    const std::shared_ptr<Tensor> first = operands.empty() ? nullptr : operands[0].tensor;
    if (first) operands[0] = first->unread();
    const auto tensor_of = [&](const Value& value) {
      if (const std::optional<Tensor> view = first ? first->view(value) : std::nullopt) return *view;
      if (first && is_opaque_view(step, operands)) return first->unknown_view(value);
      if (first) first->read();
      return Tensor(value, in_call_ ? "" : "a tensor from outside the def");
    };
    if (step.function == nullptr) {
      const Datum result = step.evaluate(operands);
      if (step.kind == Step::Kind::InPlace && operands[0].is<Tuple>()) operands[0].get<Tuple>()->extend();
      return result.is<Tuple>() ? result : with_tensors(result, tensor_of);  // its items are older tensors
    }
    if (step.function->family == Function::Family::Random && !in_call_ && !script_.name.empty())
      throw UnsupportedError("in Python this would draw once for all calls; move it into the def");
    if (declarations_ == nullptr) return with_tensors(step.function->evaluate(operands), tensor_of);
    if (step.function->family == Function::Family::Reduction) reduced_[&step] = operands;
    return with_tensors(step.function->evaluate(evt::with_batch(*step.function, operands)), tensor_of);
  }

  Datum result(int index, const Datum& datum) {
    const std::string_view name = script_.result_name(index);
    const TensorSpec* declared = declaration_of(name);
    if (!datum.is<Value>() && declared == nullptr)
      throw UnsupportedError(text_of("a function returns a tensor or a tuple of them, not ", datum.kind()));
    if (declared == nullptr) return datum.value();
    const Step* origin = &script_.steps[*script_.result_step(index)];
    while (origin->kind == Step::Kind::Name) origin = &script_.steps[origin->operands[0]];
    const bool reduces = reduced_.contains(origin) && !(datum.tensor && datum.tensor->is_written());
    const std::optional<Value> reduced =
        reduces ? evt::reduced_to(declared->shape, *origin->function, reduced_.at(origin)) : std::nullopt;
    return evt::as_result(name, reduced.value_or(datum.value()), *declared);
  }

  const Script& script_;
  const Declarations* declarations_;
  Data data_;  // one for each step so far
  int64_t tuple_items_ = 0;
  IntegerRange integers_;
  bool in_call_ = false;                 // false during the statements before the def, which Python runs only once
  std::map<const Step*, Data> reduced_;  // each reduction's operands as they were, for CUTLASS's rules
};

}  // namespace

Returned evaluate(const Script& script, const std::optional<Value>& accumulator,
                  const std::vector<std::optional<Datum>>& arguments, const Declarations* declarations) {
  if (arguments.size() > script.arguments.size()) {
    const std::string names = script.arguments.empty() ? "" : text_of(" (", join(script.argument_names()), ")");
    throw ArgumentError(text_of(accumulator ? "the epilogue takes " : "the function takes ", script.arguments.size(),
                                accumulator ? " arguments after the product" : " arguments", names, ", and was given ",
                                arguments.size()));
  }
  std::map<StepId, Datum> inputs;
  if (accumulator) inputs.emplace(script.accumulator, *accumulator);
  for (int i = 0; i < length(arguments); ++i) {
    if (arguments[i]) inputs.emplace(script.arguments[i], *arguments[i]);
  }
  return Evaluation(script, declarations).run(inputs);
}

}  // namespace postlude::language
