#include "targets/cuda/schedule/operands.hpp"

#include <span>

#include "lowering/axes.hpp"
#include "lowering/decoding/block_scales.hpp"
#include "targets/cuda/schedule/decoding/decoder.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

bool fits_tensor_map_rank(const ProductStage& stage) {
  const auto has_few_axes = [](const Operand& operand, Axis axis) {
    return length(operand.address.axes() - Axes{axis}) <= kMostOuterAxes;
  };
  return has_few_axes(stage.a, kRow) && has_few_axes(stage.b[0], kColumn);
}

// wgmma takes either kind of fp8 for each operand.
DType multiplied_dtype(const Lowering& lowering, const ProductStage& stage, const Operand& operand) {
  return is_float8(stage.operand_dtype) ? lowering.buffers[operand.buffer].dtype : stage.operand_dtype;
}

// Copies an operand into workspace, with dense, aligned lines along K or else along `axis`.
void repack(Lowering& lowering, const ProductStage& stage, Operand& operand, Axis axis, bool k_major) {
  Sizes extents = stage.program.extents;
  const Axis k = length(extents);
  extents.push_back(stage.k_extent);
  for (const auto& [padded, stored] : operand.stored_extents) extents[padded == kAxisK ? k : padded] = stored;
  std::vector<Axis> order = {k_major ? k : axis, k_major ? axis : k};
  for (const Axis outer : operand.address.axes() - Axes{axis}) order.push_back(outer);
  Affine packed;
  Size size = 1;
  for (const Axis next : order) {
    if (extents[next] > 1) packed.terms[next] = size;
    size = round_up(size * extents[next], kFullAlignment / bytes_of(stage.operand_dtype));
  }
  const Buffer source = lowering.buffers[operand.buffer];
  const BufferId buffer =
      lowering.add_workspace("packed " + source.name, multiplied_dtype(lowering, stage, operand), {size});
  lowering.before.push_back(copy_stage(extents, source.dtype, operand.buffer,
                                       operand.address + Affine::of(k, operand.k_stride), buffer, packed));
  operand = {buffer, packed + Affine::of(k, -packed[k]), packed[k], operand.stored_extents};
}

// Repacks an operand if it must, and returns whether it is K-major. The tensor cores can read only 16-bit operands
// M-major or N-major.
bool prepare(Lowering& lowering, const ProductStage& stage, std::span<Operand> parts, Axis axis,
             const Architecture& architecture, bool may_transpose) {
  const Size line_stride = abs(parts[0].address[axis]);
  const bool k_major =
      !may_transpose || bytes_of(stage.operand_dtype) != 2 || line_stride == 0 || line_stride >= abs(parts[0].k_stride);
  for (Operand& operand : parts) {
    const CopyDescriptor descriptor = operand_descriptor(lowering, stage, operand, axis, 64, k_major);
    // The switches are ignored here: a test that switches an instruction off should not cause a repack.
    if (choose_intrinsic(descriptor, {operand_intrinsic(architecture)}, {}) == Intrinsic::Elements) {
      repack(lowering, stage, operand, axis, k_major);
    }
  }
  return k_major;
}

const Architecture& architecture_of(const ProductStage& stage, const Settings& settings) {
  const DType dtype = stage.operand_dtype;
  const bool is_wide = dtype == DType::Float64 || (dtype == DType::Float32 && !settings.tf32);
  // float64 sums take twice the registers, so a float32 row that needs the widest tile keeps its own sums.
  if (is_wide && &settings.architecture == &kSm90 && settings.gpu.has_fast_float64 &&
      held_span(stage, kColumnUnit) <= widest_tile(DType::Float64))
    return kSm90Wide;
  return fits_tensor_map_rank(stage) ? architecture_for(dtype, settings) : kSm80;
}

}  // namespace

const Architecture& architecture_for(DType operand_dtype, const Settings& settings) {
  const Architecture& best = settings.architecture;
  const bool can_load = !best.has_tma || settings.switches.offers(name_of(Intrinsic::TmaLoad));
  const bool can_multiply =
      bytes_of(operand_dtype) <= best.widest_operand_bytes || (operand_dtype == DType::Float32 && settings.tf32);
  return can_load && can_multiply ? best : kSm80;
}

CopyDescriptor operand_descriptor(const Lowering& lowering, const ProductStage& stage, const Operand& operand,
                                  Axis axis, const Size& lines, bool k_major) {
  std::vector<BoxCopy::Side> box = {{axis, lines}, {kAxisK, kLineBytes / bytes_of(stage.operand_dtype)}};
  if (!k_major) std::swap(box[0], box[1]);
  return describe_copy(operand_copy(operand, box, multiplied_dtype(lowering, stage, operand)), stage, lowering.buffers);
}

OperandForm prepare_operands(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  if (stage.a.decoding) multiply_unscaled(stage);
  const Architecture& architecture = architecture_of(stage, settings);
  if (!stage.block_scales.empty() && !architecture.promotes_fp8) throw Undecodable{"it has too many batch dimensions"};
  if (stage.b[0].decoding) {
    // Only cp.async can take packed lines that do not start on 16 bytes.
    const Architecture& decoding =
        decoding_tilings(lowering, stage, architecture, settings.switches).empty() ? kSm80 : architecture;
    return {&decoding, prepare(lowering, stage, {&stage.a, 1}, kRow, decoding, false), true};
  }
  // mma.sync takes fp8 on only some GPUs. float16 holds both kinds exactly, and every GPU sums it in float32.
  if (!architecture.promotes_fp8 && is_float8(stage.operand_dtype)) stage.operand_dtype = DType::Float16;
  // An N-major B comes in boxes of 64 columns. Those are mostly padding if its groups are narrow, and may leave no
  // tiling that holds a whole reduction.
  const bool wide_enough = (stage.extent(kColumn) > 32 || stage.extent(kGroup) == 1) &&
                           !candidate_tilings(stage, {&architecture, true, false}, settings.gpu).empty();
  // A grouped product's A must be K-major: a group may start at any row, but an M-major copy must start on 16 bytes.
  return {&architecture, prepare(lowering, stage, {&stage.a, 1}, kRow, architecture, !stage.ends),
          prepare(lowering, stage, stage.b, kColumn, architecture, wide_enough)};
}

}  // namespace postlude::codegen::cuda
