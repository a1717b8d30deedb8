#include <cmath>
#include <numbers>

#include "frontend/pointwise.hpp"
#include "frontend/random_bits.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

using frontend::relabel;
using frontend::Trace;

void require_floating(DType dtype) {
  if (!ir::is_floating(dtype) || ir::bytes_of(dtype) == 1)
    throw ArgumentError(text_of("random numbers are floats of 16 bits or more, not ", ir::name_of(dtype)));
}

// Each call takes the trace's next stream.
ir::Expr next_bits(const Sizes& shape, const Value& seed, DType dtype) {
  if (!ir::is_integer(seed.dtype()) || ir::element_count(shape_of(seed)) != 1) {
    throw ArgumentError(
        text_of("a seed is one integer, not ", ir::name_of(seed.dtype()), " of shape ", ir::to_string(shape_of(seed))));
  }
  if (length(shape) > ir::kMaxRank) throw UnsupportedError(text_of("this is past the limit of rank ", ir::kMaxRank));
  if (std::ranges::any_of(shape, [](const Size& extent) { return extent < 0; }))
    throw ArgumentError(text_of("cannot draw random numbers of shape ", ir::to_string(shape)));
  Trace& trace = Trace::current();
  const ir::Expr whole = ir::Expr(trace.graph(), trace.node_of(seed)).relabel(DType::Int64).reshape({});
  return frontend::random_bits(whole, trace.draws().count++, shape, dtype);
}

// In the compute dtype of `dtype`, and never 0 or 1. Small values keep all their bits, since they decide how often
// sampling picks an unlikely token. The cast is the only rounding, so the reference gives the same numbers.
Value open_uniform(const Sizes& shape, const Value& seed, DType dtype) {
  require_floating(dtype);
  const bool is_double = dtype == DType::Float64;
  const int bits = is_double ? 63 : 31;
  const ir::Expr drawn = frontend::highest_bits(next_bits(shape, seed, is_double ? DType::Int64 : DType::Int32), bits);
  const Value odd = Trace::current().record(drawn.id()) | 1;
  return minimum(odd.to(ir::compute_dtype(dtype)) * std::ldexp(1.0, -bits), is_double ? 1 - 0x1p-53 : 1 - 0x1p-24);
}

// A constant is checked now, and anything else when the kernel runs.
Value checked_probability(const Value& p) {
  const ir::Node& node = Trace::current().graph()[Trace::current().node_of(p)];
  if (node.kind != ir::NodeKind::Constant)
    return where(frontend::check(ir::Fault::Probability, (p >= 0) & (p <= 1), 0), frontend::detach(p), 0);
  const double number = convert(node.value, node.dtype, DType::Float64).real();
  if (std::isnan(number) || number < 0 || number > 1)
    throw ArgumentError(text_of("a probability is between 0 and 1, not ", real_to_string(number)));
  return p;
}

// One probability becomes a threshold for the bits themselves, which saves converting each element to a float.
Value trials(const Sizes& shape, const Value& p, const Value& seed) {
  if (!shape_of(p).empty()) {
    const DType dtype = p.dtype() == DType::Float64 ? DType::Float64 : DType::Float32;
    return open_uniform(shape, seed, dtype) < expand(relabel(p, dtype), shape);
  }
  const Value exact = relabel(p, DType::Float64);
  const Value threshold = minimum(floor(exact * 0x1p32) - 0x1p31, 0x1p31 - 1).to(DType::Int32);
  return where(exact >= 1, true, Trace::current().record(next_bits(shape, seed, DType::Int32).id()) < threshold);
}

// Keeps a positive value from rounding to zero when it is stored. Only float16 has too small a range for ours.
Value positive(const Value& x, DType dtype) {
  return relabel(dtype == DType::Float16 ? maximum(x, 0x1p-24) : x, dtype);
}

}  // namespace

Value rand(const Sizes& shape, DType dtype, const Value& seed) {
  const Value uniform = open_uniform(shape, seed, dtype);
  if (dtype == uniform.dtype()) return uniform;
  return positive(minimum(uniform, 1 - std::ldexp(1.0, -1 - ir::info(dtype).fraction_bits)), dtype);
}

// By the Box-Muller transform.
Value randn(const Sizes& shape, DType dtype, const Value& seed) {
  const Value radius = sqrt(-2 * log(open_uniform(shape, seed, dtype)));
  const Value angle = (open_uniform(shape, seed, dtype) - 0.5) * std::numbers::pi;
  return relabel(radius * sin(angle), dtype);
}

Value exponential(const Sizes& shape, DType dtype, const Value& seed) {
  return positive(-log1p(-open_uniform(shape, seed, dtype)), dtype);
}

Value bernoulli(const Sizes& shape, const Value& p, const Value& seed) {
  return trials(shape, checked_probability(p), seed);
}

Value dropout(const Value& x, const Value& p, const Value& seed) {
  if (!ir::is_floating(x.dtype())) throw ArgumentError(text_of("dropout takes floats, not ", ir::name_of(x.dtype())));
  if (!shape_of(p).empty()) throw ArgumentError("dropout takes one probability");
  const Value kept = 1.0 - relabel(checked_probability(p), DType::Float64);
  return x * where(trials(shape_of(x), kept, seed), relabel(1.0 / kept, x.dtype()), 0);
}

}  // namespace postlude
