#pragma once

#include <span>

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// The most stages that are worth trying to join.
constexpr int kMostJoinedStages = 6;

/// Makes one stage of several that can be run a row at a time, such as a norm's statistics and then its elements. The
/// result's first `rank` axes count the rows. Unlike other loop stages, it may store along its later axes too. One
/// stage with no reduction is its own result.
std::optional<LoopStage> join_by_rows(const Lowering& lowering, std::span<const LoopStage> stages);

/// The buffers that a program loads from, under their own names even where it reads them as another dtype.
std::set<ir::BufferId> loaded_buffers(const Lowering& lowering, const ir::Program& program);

}  // namespace postlude::lowering
