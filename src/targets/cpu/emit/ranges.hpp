#pragma once

#include "lowering/column_ranges.hpp"
#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {

/// One launch for several ranges. Each keeps its own tiles and its own function, and a task runs one of theirs. Throws
/// `RangesApart` if they need different mainloops.
Launch emit_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges, const Processor& processor,
                   const Switches& switches);

}  // namespace postlude::codegen::cpu
