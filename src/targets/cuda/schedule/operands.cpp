#include "targets/cuda/schedule/operands.hpp"

#include <span>

#include "lowering/axes.hpp"
#include "lowering/decoding/block_scales.hpp"
#include "support/text.hpp"
#include "targets/cuda/schedule/decoding/decoder.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kMostMatricesOfB = 4;                      // each takes tensor maps, and a kernel has 4 KiB of parameters
constexpr int64_t kFarthestRowBytes = int64_t{1} << 34;  // kernel/loader/gather.cuh counts 16 bytes in an int

Axes outer_axes(const Operand& operand, Axis axis) {
  return (operand.address.axes() | operand.gathered_row.axes()) - Axes{axis};
}

bool fits_tensor_map_rank(const ProductStage& stage) {
  const auto has_few_axes = [](const Operand& operand, Axis axis) {
    return length(outer_axes(operand, axis)) <= kMostOuterAxes;
  };
  const auto fits = [&](const auto& each) { return has_few_axes(each.a, kRow) && has_few_axes(each.b[0], kColumn); };
  return fits(stage) && std::ranges::all_of(stage.addends, fits);
}

// wgmma takes either kind of fp8 for each operand.
DType multiplied_dtype(const Lowering& lowering, const ProductStage& stage, const Operand& operand) {
  return is_float8(stage.operand_dtype) ? lowering.buffers[operand.buffer].dtype : stage.operand_dtype;
}

// `k` is the axis of `extents` that stands for K.
LoopStage gathering_stage(const Sizes& extents, Axis k, const Operand& operand, DType dtype, BufferId destination,
                          const Affine& destination_address) {
  const Affine row = operand.gather->is_along_k ? Affine::of(k) : operand.gathered_row;
  Program program = operand.gather->offsets.substituted(extents, [&](Axis) { return row; });
  const Store found = program.stores[0];
  const ValueId element =
      program.load(operand.buffer, dtype, operand.address + Affine::of(k, operand.k_stride), found.value);
  const ValueId value =
      program.apply(Op::Where, {found.when.value(), element, program.number(0, compute_dtype(dtype))});
  program.stores = {{destination, destination_address, value, destination_address.axes()}};
  return as_loop_stage(
      program.substituted(extents, [&](Axis axis) { return extents[axis] > 1 ? Affine::of(axis) : Affine{}; }));
}

// Copies an operand into workspace, with dense, aligned lines along K or else along `axis`.
void repack(Lowering& lowering, const ProductStage& stage, Operand& operand, Axis axis, bool k_major) {
  Sizes extents = stage.program.extents;
  const Axis k = length(extents);
  extents.push_back(stage.k_extent);
  for (const auto& [padded, stored] : operand.stored_extents) extents[padded == kAxisK ? k : padded] = stored;
  std::vector<Axis> order = {k_major ? k : axis, k_major ? axis : k};
  for (const Axis outer : outer_axes(operand, axis)) order.push_back(outer);
  Affine packed;
  Size size = 1;
  for (const Axis next : order) {
    if (extents[next] > 1) packed.terms[next] = size;
    size = round_up(size * extents[next], kFullAlignment / bytes_of(stage.operand_dtype));
  }
  const Buffer source = lowering.buffers[operand.buffer];
  const BufferId buffer =
      lowering.add_workspace("packed " + source.name, multiplied_dtype(lowering, stage, operand), {size});
  lowering.before.push_back(operand.gather
                                ? gathering_stage(extents, k, operand, source.dtype, buffer, packed)
                                : copy_stage(extents, source.dtype, operand.buffer,
                                             operand.address + Affine::of(k, operand.k_stride), buffer, packed));
  operand = {buffer, packed + Affine::of(k, -packed[k]), packed[k], operand.stored_extents};
}

bool is_loadable(const Lowering& lowering, const ProductStage& stage, const Operand& operand, Axis axis,
                 const Architecture& architecture, bool k_major) {
  const CopyDescriptor descriptor = operand_descriptor(lowering, stage, operand, axis, 64, k_major);
  // The switches are ignored here: a test that switches an instruction off should not cause a repack.
  return choose_intrinsic(descriptor, {operand.gather ? Intrinsic::Gather : operand_intrinsic(architecture)}, {}) !=
         Intrinsic::Elements;
}

std::optional<std::string> obstacle_to_gathering(const Lowering& lowering, const ProductStage& stage,
                                                 const Operand& operand, Axis axis, const Architecture& architecture,
                                                 bool k_major) {
  const Buffer& source = lowering.buffers[operand.buffer];
  const int bytes = bytes_of(source.dtype);
  if (k_major == operand.gather->is_along_k) return "this product needs them transposed";
  if (source.dtype != multiplied_dtype(lowering, stage, operand) || (architecture.has_tma && bytes == 4))
    return "this product needs them converted";
  const auto is_aligned = [&](const Size& step) { return step * bytes % kFullAlignment == 0; };
  if (!is_loadable(lowering, stage, operand, axis, architecture, k_major) ||
      !std::ranges::all_of(operand.gather->steps, is_aligned))
    return "they are not dense runs of whole, aligned 16 bytes";
  Size span = 0;
  for (int dim = 0; dim < length(source.shape); ++dim) span += source.shape[dim] * abs(source.strides[dim]);
  return span * bytes < kFarthestRowBytes ? std::nullopt : std::optional<std::string>("they span over 16 GiB");
}

// The tensor cores can read only 16-bit operands M-major or N-major.
bool is_k_major(const ProductStage& stage, const Operand& operand, Axis axis, bool may_transpose) {
  if (!may_transpose || bytes_of(stage.operand_dtype) != 2) return true;
  // A group of K may start at any element, but a K-major copy must start on 16 bytes.
  if (stage.k_groups) return false;
  if (operand.gather) return !operand.gather->is_along_k;
  const Size line_stride = abs(operand.address[axis]);
  return line_stride == 0 || line_stride >= abs(operand.k_stride);
}

// Repacks an operand unless the kernel can load it in that order.
void make_loadable(Lowering& lowering, const ProductStage& stage, std::span<Operand> parts, Axis axis,
                   const Architecture& architecture, bool k_major) {
  std::optional<std::string> obstacle;
  for (const Operand& operand : parts) {
    if (operand.gather && !obstacle)
      obstacle = obstacle_to_gathering(lowering, stage, operand, axis, architecture, k_major);
  }
  for (Operand& operand : parts) {
    if (!obstacle && is_loadable(lowering, stage, operand, axis, architecture, k_major)) continue;
    const std::string& name = lowering.buffers[operand.buffer].name;
    const std::string why = obstacle ? text_of("the gathered rows of ", name, ": ", *obstacle)
                                     : text_of("packed ", name, ": the kernel loads dense, aligned lines of ",
                                               ir::name_of(multiplied_dtype(lowering, stage, operand)), " along ",
                                               k_major        ? "K"
                                               : axis == kRow ? "M"
                                                              : "N");
    if (!contains(lowering.intermediates, why)) lowering.intermediates.push_back(why);
    repack(lowering, stage, operand, axis, k_major);
  }
}

// The same in whichever order suits it, and returns whether that is K-major.
bool prepare(Lowering& lowering, const ProductStage& stage, std::span<Operand> parts, Axis axis,
             const Architecture& architecture, bool may_transpose) {
  const bool k_major = is_k_major(stage, parts[0], axis, may_transpose);
  make_loadable(lowering, stage, parts, axis, architecture, k_major);
  return k_major;
}

void prepare_addends(Lowering& lowering, ProductStage& stage, const OperandForm& form) {
  for (Addend& addend : stage.addends) {
    const ProductStage alone = stage.with_only(addend);
    make_loadable(lowering, alone, {&addend.a, 1}, kRow, *form.architecture, form.k_major_a);
    make_loadable(lowering, alone, addend.b, kColumn, *form.architecture, form.k_major_b);
  }
}

// An N-major B comes in boxes of 64 columns. Those are mostly padding if its groups are narrow, and may leave no tiling
// that holds a whole reduction.
bool is_wide_enough(const ProductStage& stage, const OperandForm& form, const Gpu& gpu) {
  return (stage.extent(kColumn) > 32 || stage.extent(kGroup) == 1) && !candidate_tilings(stage, form, gpu).empty();
}

// float32 and float64 are multiplied so slowly that storing a deep product costs less than halving the tile does. Where
// the results are far smaller than a product, the memory that is saved matters more.
bool is_faster_apart(const ProductStage& stage, const Settings& settings) {
  constexpr int64_t kDeep = 1024;
  constexpr int64_t kFewRows = 128;
  const bool is_slow =
      stage.operand_dtype == DType::Float64 || (stage.operand_dtype == DType::Float32 && !settings.tf32);
  const auto is_full = [](const Store& store) {
    return store.over.contains(kRow) && store.over.contains(kColumn) && !store.when;
  };
  return stage.accumulators() > 1 && is_slow && std::ranges::any_of(stage.program.stores, is_full) &&
         whole_k(stage, 1) > kDeep && stage.extent(kRow) > kFewRows;
}

const Architecture& architecture_of(const ProductStage& stage, const Settings& settings) {
  const DType dtype = stage.operand_dtype;
  const bool is_wide = dtype == DType::Float64 || (dtype == DType::Float32 && !settings.tf32);
  // float64 sums take twice the registers, so a float32 row that needs the widest tile keeps its own sums.
  if (is_wide && &settings.architecture == &kSm90 && settings.gpu.has_fast_float64 &&
      held_span(stage, kColumnUnit) <= widest_tile(DType::Float64))
    return kSm90Wide;
  // TMA can load a group of K only from operands that are not K-major.
  if (stage.k_groups && (bytes_of(dtype) != 2 || !is_wide_enough(stage, {&kSm90, false, false}, settings.gpu)))
    return kSm80;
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

std::optional<Operand> interleaved_parts(const ProductStage& stage) {
  if (stage.parts() != 2 || stage.b[0].buffer != stage.b[1].buffer) return std::nullopt;
  Operand even = stage.b[even_part(stage)];
  const Operand& odd = stage.b[1 - even_part(stage)];
  if (stage.extent(kGroup) != 1 || even.address[kColumn] != 2 || odd.address != even.address + Affine{1} || even.gather)
    return std::nullopt;
  even.address.terms[kColumn] = 1;
  even.stored_extents[kColumn] = 2 * stage.extent(kColumn);
  return even;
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
  if (!stage.addends.empty() && interleaved_parts(stage))
    throw Unsummable{lowering.accumulator.value(), "the epilogue pairs up columns that alternate in memory"};
  if (!stage.addends.empty() && (1 + length(stage.addends)) * stage.parts() > kMostMatricesOfB)
    throw Unsummable{lowering.accumulator.value(), "one kernel cannot take so many matrices"};
  if (is_faster_apart(stage, settings))
    throw Unsummable{lowering.accumulator.value(), "with operands so wide and deep, storing one is faster"};
  // A grouped product's A must be K-major: a group may start at any row, but an M-major copy must start on 16 bytes.
  const bool k_major_a = prepare(lowering, stage, {&stage.a, 1}, kRow, architecture, !stage.ends);
  if (const std::optional<Operand> both = interleaved_parts(stage); both && bytes_of(stage.operand_dtype) == 2) {
    const OperandForm form{&architecture, k_major_a, false, true};
    if (is_wide_enough(stage, form, settings.gpu) && is_loadable(lowering, stage, *both, kColumn, architecture, false))
      return form;
  }
  const bool may_transpose = is_wide_enough(stage, {&architecture, k_major_a, false}, settings.gpu);
  const OperandForm form{&architecture, k_major_a,
                         prepare(lowering, stage, stage.b, kColumn, architecture, may_transpose)};
  prepare_addends(lowering, stage, form);
  return form;
}

Sizes addend_starts(const ProductStage& stage, int k_blocks) {
  const int64_t depth = kLineBytes / bytes_of(stage.operand_dtype);
  Sizes starts;
  Size next = ceil_div(stage.k_extent, depth);
  for (int i = 0; i < length(stage.addends); ++i) {
    starts.push_back(stage.starts_accumulator(i) ? round_up(next, k_blocks) : next);
    next = starts.back() + ceil_div(stage.addends[i].k_extent, depth);
  }
  return starts;
}

Size whole_k(const ProductStage& stage, int k_blocks) {
  if (stage.addends.empty()) return stage.k_extent;
  return addend_starts(stage, k_blocks).back() * (kLineBytes / bytes_of(stage.operand_dtype)) +
         stage.addends.back().k_extent;
}

}  // namespace postlude::codegen::cuda
