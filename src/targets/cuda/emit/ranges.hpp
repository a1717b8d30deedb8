#pragma once

#include "targets/cuda/emit/emit.hpp"
#include "targets/cuda/schedule/ranges.hpp"

namespace postlude::codegen::cuda {

/// Prints what `emit_mainloop_hooks` and `emit_epilogue` would, for a kernel that runs several ranges. The mainloop's
/// hooks are printed once, and read the parameters of their tile's range. Each range has its own epilogue. Throws
/// `RangesApart` if the ranges would need different mainloops.
void emit_ranges(Code& code, ParameterBlock& parameters, const lowering::Lowering& lowering,
                 std::span<const lowering::ProductStage> ranges, std::span<const ProductSchedule> chosen,
                 const Settings& settings);

}  // namespace postlude::codegen::cuda
