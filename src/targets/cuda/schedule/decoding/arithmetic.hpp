#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

// How a GPU computes a decoding's elements, so that each is rounded at most once.

/// bfloat16's subnormal numbers turn bits into integers, but no bfloat16 is large enough to scale them all the way back
/// (kernel/decoder/pairs.cuh). They come out at least this many times too small.
constexpr int kLeastShrinkage = 64;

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

/// The power of two by which its values are decoded too small. A tile's sums are multiplied by it at the end.
int shrinkage_of(const lowering::Decoding& decoding, DType dtype, const Tiling& tiling);

}  // namespace postlude::codegen::cuda
