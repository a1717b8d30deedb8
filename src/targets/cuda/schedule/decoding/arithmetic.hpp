#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

// How a GPU computes a decoding's elements, so that each is rounded at most once.

inline bool has_integers(const lowering::Decoding& decoding) {
  return decoding.encoding == lowering::Encoding::Unsigned || decoding.encoding == lowering::Encoding::Signed;
}

/// A signed field's top bit is flipped, which adds this to it.
inline int excess_of(const lowering::Decoding& decoding) {
  return decoding.encoding == lowering::Encoding::Signed ? 1 << (decoding.bits - 1) : 0;
}

/// Whether the scale should multiply the sums of each group, and not the weights.
bool may_scale_sums(const lowering::Decoding& decoding, DType dtype, const Tiling& tiling);

/// Whether the factors must be applied in float32, and not to pairs of the product's dtype.
bool needs_floats(const lowering::Decoding& decoding, DType dtype, bool scales_sums);

}  // namespace postlude::codegen::cuda
