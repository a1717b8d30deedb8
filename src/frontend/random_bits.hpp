#pragma once

#include "ir/expr.hpp"

namespace postlude::frontend {

/// Uniform bits for each element of `shape`, as `dtype`, which is int32 or int64. `seed` is a 0-d int64, and each
/// `stream` is independent of the others. They are plain integer arithmetic on the seed and the element's position, so
/// every target, tile, chunk and shard finds the same bits, and so does a backward pass.
ir::Expr random_bits(const ir::Expr& seed, int stream, const Sizes& shape, DType dtype);

/// The highest `count` bits of `x`, as a number that is not negative.
ir::Expr highest_bits(const ir::Expr& x, int count);

}  // namespace postlude::frontend
