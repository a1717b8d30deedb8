#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Whether both of a product's operands are fp8 tensors, times scales that change only between blocks of this much of
/// K.
bool is_scaled_by_blocks(const Product& product, int block);

/// Has a stage of such a product multiply the fp8 tensors themselves, and moves its decodings to `stage.block_scales`.
void multiply_unscaled(ProductStage& stage);

}  // namespace postlude::lowering
