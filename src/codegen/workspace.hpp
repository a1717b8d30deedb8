#pragma once

#include "codegen/plan.hpp"

namespace postlude::codegen {

/// Gives each buffer from `first` on its place in the workspace. Two share memory if no launch lies in both their
/// lives.
void place_workspace(Plan& plan, ir::BufferId first);

}  // namespace postlude::codegen
