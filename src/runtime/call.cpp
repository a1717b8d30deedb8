#include "runtime/call.hpp"

#include "frontend/products.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "runtime/views.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

using ir::Buffer;

const TensorView* view_in(const Argument& argument) {
  const auto* per_group = std::get_if<PerGroup>(&argument);
  return per_group != nullptr ? &per_group->values : std::get_if<TensorView>(&argument);
}

// What goes in the place of an address.
std::pair<DType, ir::Scalar> number_in(const Argument& argument) {
  if (const auto* real = std::get_if<double>(&argument)) return {DType::Float64, ir::Scalar::of_real(*real)};
  if (const auto* integer = std::get_if<int64_t>(&argument)) return {DType::Int64, ir::Scalar::of_integer(*integer)};
  return {std::get<Missing>(argument).dtype, {}};
}

}  // namespace

Arguments::Arguments(std::vector<Argument> values, bool is_epilogue)
    : values(std::move(values)), matrix_count(is_epilogue ? 1 : 0) {
  const auto is_tensor = [&](int i) {
    return i < length(this->values) && std::holds_alternative<TensorView>(this->values[i]);
  };
  if (is_epilogue && !(is_tensor(0) && is_tensor(1)))
    throw ArgumentError("an epilogue's call starts with two tensors, a and b");
}

Arguments::Arguments(const TensorView& a, const Matrices& b, const std::vector<Argument>& others, bool is_epilogue)
    : matrix_count(is_epilogue ? length(b.views) : 0), is_grouped(b.ends.has_value()) {
  if (b.views.empty()) throw ArgumentError("b has no matrices");
  if (!is_epilogue && (is_grouped || b.views.size() > 1))
    throw ArgumentError(
        "several matrices or groups as b are for fuse; with jit, use cat or grouped_matmul in the function");
  values.reserve(b.views.size() + others.size() + 2);
  values.emplace_back(a);
  values.insert(values.end(), b.views.begin(), b.views.end());
  if (b.ends) values.emplace_back(*b.ends);
  values.insert(values.end(), others.begin(), others.end());
}

std::string Arguments::name_of(int index, const std::vector<std::string>& names) const {
  if (const int own = index - operand_count(); own >= 0)
    return own < length(names) ? names[own] : text_of("argument ", own);
  if (index == 0 || index > matrix_count) return index == 0 ? "a" : "ends";
  return matrix_count > 1 ? text_of("b[", index - 1, "]") : "b";
}

ir::Graph Arguments::trace(const detail::Function& function, const std::vector<Buffer>& buffers) const {
  frontend::require_within_limits(length(values) - operand_count(), 0);
  frontend::Trace trace;
  std::vector<Value> operands;
  operands.reserve(operand_count());
  for (int i = 0; i < operand_count(); ++i) operands.push_back(trace.argument(i, buffers[i]));
  const std::optional<Value> ends = is_grouped ? std::optional(operands.back()) : std::nullopt;
  std::vector<Value> parameters;
  if (!operands.empty())
    parameters = {
        frontend::accumulator(operands[0], {operands.begin() + 1, operands.begin() + 1 + matrix_count}, ends)};
  const bool is_scalar = !operands.empty() && shape_of(parameters[0]).empty();
  for (int i = operand_count(); i < length(values); ++i) {
    const auto* absent = std::get_if<Missing>(&values[i]);
    const Value value =
        absent != nullptr ? trace.missing(absent->dtype, absent->fill, is_scalar) : trace.argument(i, buffers[i]);
    const bool is_per_group = std::holds_alternative<PerGroup>(values[i]);
    parameters.push_back(is_per_group ? frontend::per_group(value, ends ? operands[0] : value, ends) : value);
  }
  const std::vector<Value> results = function.trace(parameters);
  frontend::require_within_limits(0, length(results));
  return trace.finish(results);
}

Call::Call(Arguments given, const std::vector<TensorView>& outputs, const std::vector<std::string>& names)
    : arguments(std::move(given)), signature{{}, length(arguments.values)} {
  std::string first;  // the tensor that decides the device
  const auto add_view = [&](const std::string& name, const TensorView& view) {
    if (first.empty()) std::tie(first, device) = std::pair(name, view.device);
    if (view.device != device) throw ArgumentError(text_of(name, " is not on the same device as ", first));
    kernel_arguments.push_back(reinterpret_cast<ir::KernelArgument>(view.data));
    signature.buffers.push_back(buffer_of(name, view));
  };
  for (int i = 0; i < signature.input_count; ++i) {
    const std::string name = arguments.name_of(i, names);
    if (const TensorView* view = view_in(arguments.values[i])) {
      add_view(name, *view);
      continue;
    }
    const auto [dtype, number] = number_in(arguments.values[i]);
    kernel_arguments.push_back(number.bits);
    signature.buffers.push_back(number_buffer(name, dtype));
  }
  for (int i = 0; i < length(outputs); ++i) add_view(text_of("result ", i), outputs[i]);
  signature.aliases = find_aliases(signature, kernel_arguments, arguments.operand_count());
}

Shape Call::key() const {
  Shape numbers = {static_cast<int64_t>(device.kind), device.index,          arguments.matrix_count,
                   arguments.operand_count(),         signature.input_count, length(signature.buffers)};
  for (const Argument& argument : arguments.values) {
    numbers.push_back(static_cast<int64_t>(argument.index()));
    if (const auto* absent = std::get_if<Missing>(&argument))
      numbers.push_back(ir::Scalar::of_real(absent->fill).integer());
  }
  for (const Buffer& buffer : signature.buffers)
    numbers.insert(numbers.end(), {static_cast<int64_t>(buffer.dtype), buffer.alignment, length(buffer.shape)});
  return numbers;
}

}  // namespace postlude::runtime
