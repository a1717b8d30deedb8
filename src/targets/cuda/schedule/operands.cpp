#include "targets/cuda/schedule/operands.hpp"

#include <span>

#include "lowering/axes.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

bool suits_wgmma(const ProductStage& stage, const Settings& settings) {
  const auto has_few_axes = [](const Operand& operand, Axis axis) {
    return length(operand.address.axes() - Axes{axis}) <= kMostOuterAxes;
  };
  return may_use_wgmma(stage.operand_dtype, settings) && has_few_axes(stage.a, kRow) &&
         has_few_axes(stage.b[0], kColumn);
}

// Copies an operand into workspace, with dense, aligned lines along K or else along `axis`.
void repack(Lowering& lowering, const ProductStage& stage, Operand& operand, Axis axis, bool depth_major) {
  Shape extents = stage.program.extents;
  const Axis depth = length(extents);
  extents.push_back(stage.k_extent);
  std::vector<Axis> order = {depth_major ? depth : axis, depth_major ? axis : depth};
  for (const Axis outer : operand.address.axes() - Axes{axis}) order.push_back(outer);
  Affine packed;
  int64_t size = 1;
  for (const Axis next : order) {
    if (extents[next] > 1) packed.terms[next] = size;
    size = round_up(size * extents[next], kFullAlignment / bytes_of(stage.operand_dtype));
  }
  const Buffer source = lowering.buffers[operand.buffer];
  const BufferId buffer = lowering.add_workspace("packed " + source.name, stage.operand_dtype, {size});
  lowering.before.push_back(copy_stage(extents, source.dtype, operand.buffer,
                                       operand.address + Affine::of(depth, operand.k_stride), buffer, packed));
  operand = {buffer, packed + Affine::of(depth, -packed[depth]), packed[depth]};
}

// Returns whether the lines run along K. Only 16-bit operands can be read by the tensor cores the other way.
bool prepare(Lowering& lowering, const ProductStage& stage, std::span<Operand> parts, Axis axis, bool hopper,
             bool may_transpose) {
  const int64_t line_stride = std::abs(parts[0].address[axis]);
  const bool depth_major = !may_transpose || bytes_of(stage.operand_dtype) != 2 || line_stride == 0 ||
                           line_stride >= std::abs(parts[0].k_stride);
  for (Operand& operand : parts) {
    const CopyDescriptor descriptor = operand_descriptor(lowering, stage, operand, axis, 64, depth_major);
    // Repacking answers to an instruction's rules alone, whatever is switched off.
    if (choose_intrinsic(descriptor, {hopper ? Intrinsic::TmaLoad : Intrinsic::AsyncCopy}, {}) == Intrinsic::Elements) {
      repack(lowering, stage, operand, axis, depth_major);
    }
  }
  return depth_major;
}

}  // namespace

bool may_use_wgmma(DType operand_dtype, const Settings& settings) {
  return settings.hopper && settings.switches.offers(name_of(Intrinsic::TmaLoad)) && bytes_of(operand_dtype) <= 2;
}

CopyDescriptor operand_descriptor(const Lowering& lowering, const ProductStage& stage, const Operand& operand,
                                  Axis axis, int lines, bool depth_major) {
  std::vector<BoxCopy::Side> box = {{axis, lines}, {kAxisK, kLineBytes / bytes_of(stage.operand_dtype)}};
  if (!depth_major) std::swap(box[0], box[1]);
  return describe_copy(operand_copy(operand, box, stage.operand_dtype), stage, lowering.buffers);
}

OperandForm prepare_operands(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  const bool hopper = suits_wgmma(stage, settings);
  // mma.sync takes fp8 on only some GPUs. float16 holds both kinds exactly, and every GPU sums it in float32.
  if (!hopper && is_float8(stage.operand_dtype)) stage.operand_dtype = DType::Float16;
  // Boxes of 64 columns would be mostly padding for narrow groups, and may not fit what the tile must hold.
  const bool wide_enough = (stage.extent(kColumn) > 32 || stage.extent(kGroup) == 1) &&
                           !candidate_tilings(stage, {hopper, true, false}, settings.gpu).empty();
  // A group of rows starts anywhere, and a copy along the rows must start on 16 bytes.
  return {hopper, prepare(lowering, stage, {&stage.a, 1}, kRow, hopper, !stage.ends),
          prepare(lowering, stage, stage.b, kColumn, hopper, wide_enough)};
}

}  // namespace postlude::codegen::cuda
