#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Stages of one product that run in one launch. Each is a *range* of its columns, with an epilogue of its own.
using Ranges = std::vector<ProductStage>;

/// Thrown by a target that finds that one launch cannot run some ranges after all, or would be slower than several.
struct RangesApart {};

/// Sorts the segment's product stages into launches. `can_share` says whether a target would try to run
/// some in one. Stages stay apart, and in order, if any needs to run before another.
std::vector<Ranges> group_into_launches(const Lowering& lowering, const std::function<bool(const Ranges&)>& can_share);

}  // namespace postlude::lowering
