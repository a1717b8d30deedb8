#pragma once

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

}  // namespace postlude::frontend
