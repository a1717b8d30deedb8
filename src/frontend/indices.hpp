#pragma once

#include "postlude/value.hpp"

namespace postlude::frontend {

/// Integer `indices` as int64. Along any dimension but `dim` that they were only expanded or repeated along, they are
/// cut down to an extent of 1, so that an index for whole rows is seen as one.
Value compact_indices(const Value& indices, int dim);

/// `x` with each of `values` put at its index along `dim`, or with `accumulates` added there. All three have one rank,
/// and the indices and the values broadcast to `x` along the other dimensions.
Value scatter(const Value& x, int dim, const Value& indices, const Value& values, bool accumulates);

}  // namespace postlude::frontend
