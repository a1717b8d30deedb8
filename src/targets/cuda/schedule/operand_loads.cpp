#include "targets/cuda/schedule/operand_loads.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

// M varies between calls of one kernel, so A always has a last box, unless its rows are grouped.
bool needs_last_box(const ProductStage& stage, const Tiling& tiling, ir::Axis axis) {
  return axis == kRow ? !stage.ends : stage.extent(kColumn) % (tiling.width * tiling.tiles_along_n()) != 0;
}

}  // namespace

std::vector<OperandLoad> plan_operand_loads(const Lowering& lowering, const ProductStage& stage, const Tiling& tiling,
                                            const OperandForm& form, const Switches& switches, bool is_ragged) {
  const auto plan = [&](const Operand& operand, ir::Axis axis, bool k_major, int first_line) {
    const int parts = axis == kColumn && form.interleaves_parts ? tiling.parts : 1;
    const int lines =
        axis == kRow ? tiling.loaded_rows : parts * tiling.loaded_columns / (tiling.parts * tiling.groups);
    const bool multicast = tiling.cluster == (axis == kRow ? Cluster::OneByTwo : Cluster::TwoByOne);
    // An odd number of boxes is halved, so that each block of the cluster loads the same amount.
    const bool halved = multicast && (axis == kRow || tiling.parts * tiling.groups % 2 == 1);
    const int box_lines = k_major ? lines / (halved ? 2 : 1) : kTransposedBoxLines;
    const CopyDescriptor descriptor = operand_descriptor(lowering, stage, operand, axis, box_lines, k_major);
    // A group of K may start at any element, and only plain loads can start a line there.
    const Intrinsic intrinsic = operand.gather ? Intrinsic::Gather
                                : stage.k_groups && k_major
                                    ? Intrinsic::Elements
                                    : choose_intrinsic(descriptor, {operand_intrinsic(*tiling.architecture)}, switches);
    OperandLoad load{operand, axis, first_line, lines, box_lines, descriptor, intrinsic, parts};
    if (operand.gather) return load;
    if (stage.k_groups && intrinsic == Intrinsic::TmaLoad) {
      const CopyDescriptor::Dimension& k = descriptor.dimensions[1];
      load.descriptor.dimensions[1].extent = min(k.extent, k.box);
      load.descriptor.dimensions.push_back({kAxisKStart, k.extent, k.stride, 1});
    }
    load.skips_boxes = tiling.architecture->has_tma && (!k_major || is_ragged || needs_last_box(stage, tiling, axis));
    if (load.skips_boxes && k_major) {
      const Size last_lines = (stage.extent(axis) - 1) % box_lines + 1;
      load.last_box = operand_descriptor(lowering, stage, operand, axis, last_lines, true);
    }
    // wgmma would truncate float32 operands, so TMA rounds them to tf32 first.
    if (tiling.architecture->has_tma && stage.operand_dtype == DType::Float32) {
      load.descriptor.converts = true;
      if (load.last_box) load.last_box->converts = true;
    }
    return load;
  };
  std::vector<OperandLoad> loads = {plan(stage.a, kRow, form.k_major_a, 0)};
  for (int tile = 0; tile < tiling.block_tiles && !tiling.decodes(); ++tile) {
    for (const Operand& part : form.interleaves_parts ? std::vector{interleaved_parts(stage).value()} : stage.b)
      loads.push_back(plan(part, kColumn, form.k_major_b, tile * tiling.width));
  }
  return loads;
}

}  // namespace postlude::codegen::cuda
