#pragma once

#include "targets/cuda/schedule/cost_model.hpp"
#include "targets/cuda/schedule/decoding/decoder.hpp"

namespace postlude::codegen::cuda {

DecodingCost cost_of(const Decoder& decoder, const Tiling& tiling);

/// Roughly how long a kernel that decodes B takes, with each tile's K split `k_splits` ways. It is empty if that way
/// does not suit these sizes.
std::optional<double> estimate_decoding(const Candidate& candidate, int k_splits, const ProductSizes& sizes,
                                        const Gpu& gpu);

}  // namespace postlude::codegen::cuda
