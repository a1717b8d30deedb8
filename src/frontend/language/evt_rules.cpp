#include "frontend/language/evt_rules.hpp"

#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::language::evt {
namespace {

using ir::squeezed;
using ir::to_string;

constexpr int kProductRank = 3;

Sizes padded(Sizes shape, int rank) {
  shape.insert(shape.begin(), std::max(rank - length(shape), 0), 1);
  return shape;
}

// A call has the examples' own shapes. Only an export has extents that vary, and the examples then grow with them.
bool same_but_for_leading_ones(const Sizes& x, const Sizes& y) {
  return padded(x, length(y)).examples() == padded(y, length(x)).examples();
}

bool broadcasts(const Sizes& from, const Sizes& to) {
  return std::ranges::equal(padded(from, length(to)), padded(to, length(from)),
                            [](const Size& x, const Size& y) { return x == 1 || x.example() == y.example(); });
}

// `x` with the dimensions of extent 1 that its example has.
Value shaped_like(const Value& x, Sizes example) {
  const Sizes own = squeezed(shape_of(x));
  auto next = own.begin();
  for (Size& extent : example) extent = extent == 1 ? extent : *next++;
  return reshape(x, example);
}

Value batched(const Value& x) { return reshape(x, padded(shape_of(x), kProductRank)); }

}  // namespace

Value as_input(std::string_view name, const Value& x, const TensorSpec& example) {
  if (frontend::Trace::is_weak(x)) return x;
  const bool is_scalar = name != "accum" && squeezed(shape_of(x)).empty();  // as a missing tensor is
  const bool fits = same_but_for_leading_ones(shape_of(x), example.shape);
  if (!fits && !is_scalar) {
    throw ArgumentError(text_of(name, " has shape ", to_string(shape_of(x)), ", but was traced with ",
                                to_string(example.shape), "; trace again, or use fuse for any shape"));
  }
  const Value shaped = fits ? shaped_like(x, example.shape) : expand(reshape(x, {}), example.shape);
  const bool is_index = x.dtype() == DType::Int64;
  return ir::is_integer(x.dtype()) && !is_index ? frontend::relabel(shaped, DType::Float32) : shaped;
}

Data with_batch(const Function& function, Data operands) {
  using enum Function::Family;
  if ((function.family != Reduction && function.family != Permutation) || operands[1].is<None>()) return operands;
  const int rank = length(shape_of(operands[0].value()));
  const Dims dims = operands[1].dims();
  if (std::ranges::any_of(dims, [&](int dim) { return dim >= rank || dim < -rank; }))
    operands[0] = batched(operands[0].value());
  return operands;
}

std::optional<Value> reduced_to(const Sizes& declared, const Function& reduction, Data operands) {
  const Value x = batched(operands[0].value());
  const Sizes shape = shape_of(x);
  if (!broadcasts(declared, shape)) return std::nullopt;
  operands[0] = x;
  if (const Value written = reduction.evaluate(operands).value();
      same_but_for_leading_ones(shape_of(written), declared))
    return written;
  const Sizes kept = padded(declared, length(shape));
  Data dims;
  for (int64_t dim = -length(shape); dim < 0; ++dim) {
    if (kept.end()[dim] == 1) dims.emplace_back(dim);
  }
  if (dims.empty()) return std::nullopt;
  operands[1] = Tuple(std::move(dims));
  return reduction.evaluate(operands).value();
}

Value as_result(std::string_view name, const Value& x, const TensorSpec& declared) {
  const Sizes shape = shape_of(x);
  const bool same_elements = squeezed(shape).examples() == squeezed(declared.shape).examples();
  if (!same_elements && (shape.size() > declared.shape.size() || !broadcasts(shape, declared.shape)))
    throw ArgumentError(
        text_of(name, " has shape ", to_string(shape), ", but its example has ", to_string(declared.shape)));
  const Value shaped = same_elements ? shaped_like(x, declared.shape) : expand(x, declared.shape);
  if (ir::is_floating(declared.dtype)) return frontend::relabel(shaped, declared.dtype);
  return (ir::is_integer(declared.dtype) ? round(shaped) : shaped).to(declared.dtype);
}

}  // namespace postlude::language::evt
