#include "cli/default_shapes.hpp"

#include "support/text.hpp"

namespace postlude::cli {
namespace {

using language::Step;
using language::StepId;
using Family = language::Function::Family;

bool is_product(const Step& step) {
  return step.function != nullptr &&
         (step.function->family == Family::Product || step.function->family == Family::Linear);
}

// The inputs that a step is computed from, in the order that they are written, and whether a product is among them.
struct Origins {
  std::set<StepId> inputs;
  bool has_product = false;
};

std::vector<Origins> origins_of(const language::Script& script) {
  std::vector<Origins> all(script.steps.size());
  for (StepId id = 0; id < length(all); ++id) {
    const Step& step = script.steps[id];
    all[id].has_product = is_product(step) || id == script.accumulator;
    if (all[id].has_product) continue;
    if (step.kind == Step::Kind::Input) all[id].inputs = {id};
    for (const StepId operand : step.operands) {
      all[id].inputs.insert(all[operand].inputs.begin(), all[operand].inputs.end());
      all[id].has_product = all[id].has_product || all[operand].has_product;
    }
  }
  return all;
}

}  // namespace

std::vector<DefaultShape> default_shapes(const language::Script& script) {
  const std::vector<Origins> origins = origins_of(script);
  std::map<StepId, DefaultShape> shapes;
  // The first input of an operand is the matrix, and the others are vectors along its rows.
  const auto assign = [&](const Origins& operand, char rows, char columns, char summed) {
    if (operand.has_product) return;
    for (const StepId input : operand.inputs) {
      const bool is_matrix = input == *operand.inputs.begin();
      shapes.emplace(input, is_matrix ? DefaultShape{{rows, 'x', columns}, summed} : DefaultShape{{columns}});
    }
  };
  for (const Step& step : script.steps) {
    if (!is_product(step)) continue;
    const char summed = origins[step.operands[0]].has_product ? 'N' : 'K';
    const Step& b = script.steps[step.operands[1]];
    const bool is_transpose = b.kind == Step::Kind::Other && (b.where == "T" || b.where == "mT");
    const bool by_columns = is_transpose != (step.function->family == Family::Linear);
    assign(origins[step.operands[0]], 'M', 'K', 0);
    assign(origins[step.operands[1]], by_columns ? 'N' : summed, by_columns ? summed : 'N', summed);
  }
  std::vector<DefaultShape> ordered;
  ordered.reserve(script.arguments.size());
  for (const StepId argument : script.arguments) ordered.push_back(shapes[argument]);
  return ordered;
}

bool has_product(const language::Script& script) { return std::ranges::any_of(script.steps, is_product); }

}  // namespace postlude::cli
