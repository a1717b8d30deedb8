#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Where a scatter's terms go. A key is a place in its result, over the dimensions along which the indices change.
struct Destinations {
  KeyIndex index;
  Sizes key_strides;  // for each dimension of the result
  Sizes index_shape;  // the points that are numbered, with an extent of 1 wherever the indices do not change
};

/// Adds the stage that sorts a scatter's indices, or that finds their last writers, unless there is one.
Destinations index_keys(Lowering& lowering, ir::NodeId scatter);

}  // namespace postlude::lowering
