#pragma once

#include "lowering/stage.hpp"

namespace postlude::codegen::cpu {

// The host never reads a grouped product's ends, so a schedule is chosen for groups that are about equal. Any other
// ends are still right, and take more tiles or more blocks.

/// How many groups of rows can have any. It is 1 if the rows are not grouped.
Size busy_groups(const lowering::ProductStage& stage);

/// Whether the average group that has any rows has at most `most`.
bool has_few_rows(const lowering::ProductStage& stage, const Size& most);

/// The rows, and the K, that few groups exceed. Each is the whole extent if that is not grouped.
Size planned_rows(const lowering::ProductStage& stage);
Size planned_k(const lowering::ProductStage& stage);

}  // namespace postlude::codegen::cpu
