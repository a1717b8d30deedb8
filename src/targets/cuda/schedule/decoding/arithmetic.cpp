#include "targets/cuda/schedule/decoding/arithmetic.hpp"

#include <bit>
#include <numeric>

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kLargestExactInteger = 256;  // in bfloat16
constexpr int kMostScaledRows = 32;        // whose sums a thread has the registers to keep twice

// Whether pairs of the product's dtype hold each number, plus its offset. A table's values may be rounded if nothing
// else is.
bool has_narrow_numbers(const Decoding& decoding, DType dtype, bool may_round) {
  if (decoding.encoding == Encoding::Table) return (decoding.is_table_exact || may_round) && !decoding.offset;
  if (decoding.is_float8()) return dtype == DType::Float16 && !decoding.offset;
  if (!decoding.offset) return true;
  const std::optional<IntegerRange>& offset = decoding.offset->range;
  const int least = -excess_of(decoding);
  return offset && offset->low + least >= -kLargestExactInteger &&
         offset->high + least + (1 << decoding.bits) - 1 <= kLargestExactInteger;
}

// A bound on the magnitude of a number plus its offset. Tables and offsets of unknown range are taken to be like bytes.
int largest_number(const Decoding& decoding) {
  if (decoding.is_float8()) return decoding.encoding == Encoding::E5M2 ? 1 << 16 : 1 << 9;
  const std::optional<IntegerRange> offset = decoding.offset ? decoding.offset->range : IntegerRange{0, 0};
  if (!has_integers(decoding) || !offset) return kLargestExactInteger;
  const int least = -excess_of(decoding);
  const Int128 largest = std::max(-(offset->low + least), offset->high + least + (1 << decoding.bits) - 1);
  return static_cast<int>(std::min<Int128>(largest, kLargestExactInteger));
}

}  // namespace

// A bfloat16 has the range to hold what rounding a scale lost, and float16 has not.
bool needs_floats(const Decoding& decoding, DType dtype, bool scales_sums) {
  if (!has_narrow_numbers(decoding, dtype, scales_sums || !decoding.scale)) return true;
  if (decoding.bias) return !decoding.bias->is_exact || !decoding.scale->is_exact;
  return decoding.scale && !scales_sums && !decoding.scale->is_exact && dtype != DType::BFloat16;
}

// That takes an FMA for each of a group's sums, which must be no more than scaling its weights would take.
bool may_scale_sums(const Decoding& decoding, DType dtype, const Tiling& tiling) {
  if (!tiling.multiplies_sync() || tiling.loaded_rows > kMostScaledRows || !decoding.scale || decoding.bias)
    return false;
  // A float16 may not have the range for an unscaled value, unless it is a small number or comes from a table.
  if (dtype == DType::Float16 && !has_narrow_numbers(decoding, dtype, true)) return false;
  const int64_t run = std::gcd(decoding.scale->k_run, tiling.depth());
  const int each_pair = needs_floats(decoding, dtype, false) ? 4 : decoding.scale->is_exact ? 1 : 2;
  return run >= 16 && 2 * tiling.loaded_rows < each_pair * run;
}

// bfloat16 activations reach to the end of float32's range, so a group's unscaled sum must not exceed its largest one.
int shrinkage_of(const Decoding& decoding, DType dtype, const Tiling& tiling) {
  if (dtype != DType::BFloat16) return 1;
  const bool scales_sums = may_scale_sums(decoding, dtype, tiling);
  const int least = has_integers(decoding) && !needs_floats(decoding, dtype, scales_sums) ? kLeastShrinkage : 1;
  if (!scales_sums) return least;
  const auto largest_sum =
      static_cast<unsigned>(std::gcd(decoding.scale->k_run, tiling.depth()) * largest_number(decoding));
  return std::max(least, static_cast<int>(std::bit_ceil(largest_sum)));
}

}  // namespace postlude::codegen::cuda
