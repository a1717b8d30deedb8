#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Makes one kernel's work of several programs that read the accumulator: finds their shared axes and their parts, and
/// says which axis is the tile's rows, groups and columns. Throws `Unfusable`, also if the tile would have to hold
/// more than `span` columns.
ProductStage form_product_stage(const Lowering& lowering, const std::vector<ir::Program>& pieces,
                                const TileLimits& limits, const Size& span);

}  // namespace postlude::lowering
