#pragma once

#include "lowering/stage.hpp"

namespace postlude::lowering {

/// Every axis that a program mentions.
ir::Axes axes_in(const ir::Program& program);

/// Replaces one axis by an expression.
ir::Program replace_axis(const ir::Program& program, ir::Axis axis, const ir::Affine& replacement);

/// Writes out each step along an axis as instructions and stores of its own.
ir::Program unroll_axis(const ir::Program& program, ir::Axis axis);

/// Joins axes that the program, and each of `others`, walks as if they were one.
ir::Program merge_axes(ir::Program program, const std::vector<ir::Affine*>& others = {});

/// Orders the axes of a program with one store so that the store's nearest elements are innermost.
LoopStage as_loop_stage(const ir::Program& program);

/// Copies every point of `extents` between two buffers of one dtype.
LoopStage copy_stage(const Sizes& extents, DType dtype, ir::BufferId source, const ir::Affine& source_address,
                     ir::BufferId destination, const ir::Affine& destination_address);

}  // namespace postlude::lowering
