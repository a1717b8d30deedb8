#pragma once

#include "targets/cuda/schedule/decoding/packed_boxes.hpp"

namespace postlude::codegen::cuda {

/// Scales that sit inside the blocks arrive with the fields. This gives each such load of a factor, and the byte of a
/// block that it reads. A stage has `depth` values of K.
std::map<ir::ValueId, int> find_staged_loads(const PackedBoxes& boxes, const lowering::Factor& factor, int depth);

}  // namespace postlude::codegen::cuda
