#pragma once

#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "postlude/value.hpp"
#include "support/numeric.hpp"
#include "support/text.hpp"

namespace postlude::frontend {

/// Resolves a dimension that may count from the end.
inline int resolve_dim(int dim, int rank) {
  if (dim < -rank || dim >= rank) throw ArgumentError(text_of("dimension ", dim, " is out of range for rank ", rank));
  return dim < 0 ? dim + rank : dim;
}

inline Dims resolve_dims(const Dims& dims, int rank) {
  Dims resolved;
  for (const int dim : dims) {
    if (contains(resolved, resolve_dim(dim, rank))) throw ArgumentError(text_of("dimension ", dim, " is named twice"));
    resolved.push_back(resolve_dim(dim, rank));
  }
  return resolved;
}

/// Resolves a slice's start or stop as Python does. Going backwards, -1 then stands for the place before the first.
inline Size resolve_bound(const Size& bound, const Size& extent, int64_t step) {
  const int shift = step < 0 ? -1 : 0;
  // Guards cost a new trace where a slice starts to be cut short, but they keep the formulas simple enough to fuse.
  return std::clamp<Size>(bound < 0 ? bound + extent : bound, shift, extent + shift);
}

/// With a new dimension of extent 1, which is `dim` of the result.
inline Value unsqueeze(const Value& x, int dim) {
  Sizes shape = shape_of(x);
  shape.insert(shape.begin() + resolve_dim(dim, length(shape) + 1), 1);
  return reshape(x, shape);
}

}  // namespace postlude::frontend
