#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Throws `Unsummable` if an operand of a joint product is padded, since it would have to be copied.
void require_unpadded(Lowering& lowering, ir::NodeId product);

/// Throws `Unsummable` if the segment's stages store a joint product or compute some of it twice, since its members
/// would do better apart.
void require_gain_from_joining(const Lowering& lowering, int earlier_splits);

}  // namespace postlude::lowering
