#pragma once

#include "lowering/stage.hpp"

namespace postlude::lowering {

/// Joins programs, each over axes of its own, into one over axes that all of them share.
///
/// An axis walks the accumulator's row-major position by some step for some count, as a digit of a mixed-radix number
/// does, and axes with the same digit are the same axis. Digits are split until they line up. A digit that only some
/// reads walk is unrolled, which leaves reads that differ by a constant: the parts. With `unroll_narrow_groups`, so
/// is an innermost digit of a few columns that is reduced. Throws `Unfusable`.
ir::Program unify_digits(std::vector<ir::Program> pieces, const Size& column_count, bool unroll_narrow_groups);

/// The position of each read of the accumulator.
std::vector<ir::Affine> accumulator_reads(const ir::Program& program);

/// The axes that any reduction runs over, whether in the kernel or after it.
ir::Axes reduced_axes(const ir::Program& program);

}  // namespace postlude::lowering
