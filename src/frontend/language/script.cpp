#include "frontend/language/script.hpp"

namespace postlude::language {

std::vector<std::string> Script::argument_names() const {
  std::vector<std::string> names;
  for (const StepId argument : arguments) names.emplace_back(steps[argument].where);
  return names;
}

std::optional<StepId> Script::result_step(int index) const {
  const Step& step = steps[returned];
  if (step.kind != Step::Kind::Tuple) return index == 0 ? std::optional(returned) : std::nullopt;
  return index < length(step.operands) ? std::optional(step.operands[index]) : std::nullopt;
}

std::string_view Script::result_name(int index) const {
  const std::optional<StepId> step = result_step(index);
  return step && steps[*step].kind == Step::Kind::Name ? steps[*step].where : "";
}

}  // namespace postlude::language
