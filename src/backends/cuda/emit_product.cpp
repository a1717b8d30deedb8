#include "backends/cuda/emit.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kFewRows = 64;     // that one tile holds, so that each element of B is read once
constexpr int kBandRows = 2048;  // of the tiles that are walked together

// wgmma names each register of its result, so its text depends on the tile's width.
void emit_wgmma(Code& code, const ProductStage& stage, const Tiling& tiling, const OperandForm& form) {
  const int count = tiling.columns() / 2;
  const bool integer = stage.operand_dtype == DType::Int8;
  std::vector<std::string> places;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    places.push_back(text_of("%", i));
    operands.push_back(fill_in("\"+$\"(d[$])", integer ? "r" : "f", i));
  }
  const std::string_view type = integer ? "s8" : type_name(stage.operand_dtype);
  std::string flags = integer ? "" : ", 1, 1";
  if (bytes_of(stage.operand_dtype) == 2) flags += fill_in(", $, $", !form.depth_major_a, !form.depth_major_b);
  code.open("FN void wgmma(Sum (&d)[$], u64 a, u64 b, int add)", count);
  code.line(R"(asm volatile("{.reg .pred p; setp.ne.b32 p, %$, 0; wgmma.mma_async.sync.aligned.m64n$k$.$.$.$ ")",
            count + 2, tiling.columns(), 32 / bytes_of(stage.operand_dtype), integer ? "s32" : "f32", type, type);
  code.line(R"(             "{$}, %$, %$, p$;}")", join(places, ","), count, count + 1, flags);
  code.line(R"(             : $ : "l"(a), "l"(b), "r"(add));)", join(operands, ","));
  code.close();
}

// Prints `load_operands`, which fills one block of a stage: A, then B as [tile][part][group][column].
class OperandEmitter {
 public:
  OperandEmitter(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                 const Tiling& tiling, const Settings& settings)
      : code_(code), printer_(printer), lowering_(lowering), stage_(stage), tiling_(tiling), settings_(settings) {}

  std::vector<plan::Transfer> emit(const OperandForm& form) {
    code_.open("FN void load_operands(const Parameters& p, const Tile& tile, int block, u32 stage$)",
               tiling_.hopper() ? ", Barrier done, int rank" : "");
    code_.line("const int k = block * $;", kLineBytes / bytes_of(stage_.operand_dtype));
    emit_boxes(stage_.a, kRow, form.depth_major_a ? tiling_.loaded_rows : 64, form.depth_major_a);
    // The blocks of a cluster take B's boxes in turn, so there should be an even number.
    const bool halved = tiling_.cluster > 1 && tiling_.parts * tiling_.groups % 2 == 1;
    const int lines = form.depth_major_b ? tiling_.width / (halved ? 2 : 1) : 64;
    for (int tile = 0; tile < tiling_.across; ++tile) {
      for (const Operand& part : stage_.b) emit_boxes(part, kColumn, lines, form.depth_major_b, tile * tiling_.width);
    }
    code_.close();
    if (tiling_.hopper()) {
      code_.open("FN void prefetch_maps(const Parameters& p)");
      for (const std::string& map : maps_) code_.line("prefetch_map($);", map);
      code_.close();
    }
    return transfers_;
  }

 private:
  void emit_boxes(const Operand& operand, Axis axis, int lines, bool depth_major, int start = 0) {
    const plan::Window window = operand_window(lowering_, stage_, operand, axis, lines, depth_major);
    const Intrinsic intrinsic =
        choose_intrinsic(window, {tiling_.hopper() ? Intrinsic::TmaLoad : Intrinsic::AsyncCopy}, settings_);
    if (start == 0) transfers_.push_back({window, name_of(intrinsic)});
    if (tiling_.hopper())
      maps_.push_back(printer_.parameters().add_tensor_map(text_of("operand", maps_.size()), window));
    for (int group = 0; group < (axis == kRow ? 1 : tiling_.groups); ++group) {
      for (int first = 0; first < (axis == kRow ? tiling_.loaded_rows : tiling_.width);
           first += lines, offset_ += lines * kLineBytes) {
        code_.open("");
        code_.line("const int $ = tile.$ + $, group = tile.group + $;", printer_.coordinate(axis),
                   printer_.coordinate(axis), start + first, group);
        if (!tiling_.hopper()) {
          emit_block_copy(operand, window, intrinsic);
        } else if (axis == kRow && depth_major) {
          emit_rows_of_a(operand, window);
        } else if (axis == kRow || tiling_.cluster == 1) {
          const bool once = axis == kColumn && stage_.extent(kRow) * stage_.batch_count() <= kFewRows;
          code_.line("tma_load$(stage + $, $, $, done);", once ? "_once" : "", offset_, maps_.back(),
                     corner_of(printer_, window));
        } else {
          code_.line("if (rank == $) tma_multicast(stage + $, $, $, done);", shared_boxes_++ % 2, offset_, maps_.back(),
                     corner_of(printer_, window));
        }
        code_.close();
      }
    }
  }

  // TMA is several times slower at filling rows with zeros than at loading them, so the last rows of A come in a box of
  // their own height. What the rest of the tile then holds reaches only sums that are never used.
  void emit_rows_of_a(const Operand& operand, const plan::Window& window) {
    const int last_rows = static_cast<int>((stage_.extent(kRow) - 1) % tiling_.rows()) + 1;
    const plan::Window last = operand_window(lowering_, stage_, operand, kRow, last_rows, true);
    const std::string whole = maps_.back();
    maps_.push_back(printer_.parameters().add_tensor_map("last_rows", last));
    code_.line("if (row < p.rows) tma_load(stage, p.rows - row < kTileRows ? $ : $, $, done);", maps_.back(), whole,
               corner_of(printer_, window));
  }

  void emit_block_copy(const Operand& operand, const plan::Window& window, Intrinsic intrinsic) {
    const Affine address = plan::operand_movement(operand, {}, stage_.operand_dtype).address;
    const auto remaining = [&](Axis axis) {
      return axis == plan::kDepth ? "p.depth - k"
                                  : fill_in("int($) - $", printer_.extent(axis), printer_.coordinate(axis));
    };
    const plan::Window::Dimension& lines = window.dimensions[1];
    const std::string corner = fill_in("$ + k * i64($)", printer_.address(operand.buffer, address, {plan::kDepth}),
                                       printer_.stride(operand.buffer, address, plan::kDepth));
    code_.line("$<$>(stage + $, $, $, group < $ ? $ : 0, $);",
               intrinsic == Intrinsic::AsyncCopy ? "copy_async" : "copy_elements", lines.box, offset_, corner,
               printer_.stride(operand.buffer, address, lines.axis), printer_.extent(kGroup), remaining(lines.axis),
               remaining(window.dimensions[0].axis));
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const ProductStage& stage_;
  const Tiling& tiling_;
  const Settings& settings_;
  std::vector<plan::Transfer> transfers_;
  std::vector<std::string> maps_;
  int offset_ = 0;
  int shared_boxes_ = 0;
};

void emit_locate_batch(Code& code, Printer& printer, const ProductStage& stage) {
  code.open("FN void locate_batch(const Parameters& p, Tile& tile, int flat)");
  for (Axis axis = kFirstBatch; axis < kFirstBatch + stage.batch_rank(); ++axis) {
    code.line("$ = flat % int($), flat /= int($);", printer.coordinate(axis), printer.extent(axis),
              printer.extent(axis));
  }
  code.close();
}

void emit_settings(Code& source, const ProductStage& stage, const Schedule& schedule, const OperandForm& form,
                   bool tf32) {
  const Tiling& tiling = schedule.tiling;
  source.include("backends/common/kernel/types.hpp");
  source.line("using Operand = $;\nusing Sum = Held<Operand>;", type_name(stage.operand_dtype));
  source.line("constexpr bool kHopper = $, kDepthMajorA = $, kDepthMajorB = $, kPromote = $, kTf32 = $, kGrouped = $;",
              tiling.hopper(), form.depth_major_a, form.depth_major_b, is_float8(stage.operand_dtype),
              tf32 && stage.operand_dtype == DType::Float32, stage.extent(kGroup) > 1);
  source.line("constexpr int kTileWarps = $, kSlabs = $, kSlabStride = $, kCluster = $, kAcross = $, kBatchRank = $;",
              tiling.warps, tiling.slabs, tiling.hopper() ? 64 : kPatchRows, tiling.cluster, tiling.across,
              stage.batch_rank());
  source.line("constexpr int kThreads = $, kConsumerWarps = $, kLoadedRows = $, kDepthBlocks = $;", tiling.threads(),
              tiling.consumer_warps(), tiling.loaded_rows, tiling.depth_blocks);
  source.line("constexpr int kParts = $, kGroups = $, kWidth = $, kStrip = $;", tiling.parts, tiling.groups,
              tiling.width, tiling.strip);
  source.line("constexpr int kStages = $, kSlots = $, kSlotBytes = $, kStagingAt = $, kBarriersAt = $;\n",
              schedule.stages, schedule.slots, schedule.accesses.slot_bytes, schedule.staging_at(),
              schedule.barriers_at());
}

// Laid out as kernel/exchange.cuh has it.
Mailbox make_mailbox(Lowering& lowering, const ProductStage& stage) {
  const Program& program = stage.program;
  std::map<ValueId, Affine> boxes;
  int64_t words = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!program[id].over.contains(kColumn) || program[id].over.contains(kRow)) continue;
    int64_t size =
        32 * stage.extent(kColumnSlot) * (program[id].type == DType::Float32 ? 1 : bytes_of(program[id].type) / 2);
    Affine& box = boxes[id] = Affine{words};
    for (Axis axis = kRowSlot; axis < length(program.extents); axis = std::max(axis + 1, kFirstBatch)) {
      box = box + Affine::of(axis, size);
      size *= stage.extent(axis);
    }
    words += size;
  }
  return {lowering.add_workspace("mailbox", DType::UInt32, {words}), boxes};
}

void list_transfers(const Accesses& accesses, std::vector<plan::Transfer>& transfers) {
  const auto add = [&](const Stream& stream) { transfers.push_back({stream.window, name_of(stream.intrinsic)}); };
  for (const auto& entry : accesses.row_vectors) add(entry.second);
  for (const SweepStreams& streams : accesses.streams) {
    for (const auto& entry : streams.loads) add(entry.second);
    std::ranges::for_each(streams.stores, add);
  }
}

}  // namespace

plan::Launch emit_product(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  plan::Launch launch;
  const OperandForm form = prepare_operands(lowering, stage, settings);
  const Tiling tiling = choose_tiling(lowering, stage, form, settings, launch.schedules);
  const SlotCounts tiles = tile_counts(stage, tiling);
  // Each warp leaves a partial result of its own, so that a reduction over rows needs no barrier.
  assign_slots(
      lowering, stage,
      {ceil_div(stage.extent(kRow), tiling.rows()) * tiling.warps, tiles.groups, tiles.columns * tiling.across});
  Schedule schedule =
      fit_schedule(lowering, stage, plan::schedule_sweeps(stage.program, stage.parts()), tiling, settings).value();
  if (exchanges(stage, tiling)) launch.mailbox = schedule.mailbox.emplace(make_mailbox(lowering, stage)).buffer;

  plan::ParameterBlock& parameters = launch.parameters;
  parameters.add_count("rows", stage.extent(kRow));
  parameters.add_count("columns", stage.extent(kGroup) * stage.extent(kColumn));
  parameters.add_count("depth", stage.depth);
  parameters.add_count("steps", step_count(stage, tiling));
  parameters.add_count("tiles", tiles.total() * stage.batch_count());
  parameters.add_count("row_tiles", tiles.rows);
  parameters.add_count("group_tiles", tiles.groups);
  parameters.add_count("column_tiles", tiles.columns);
  parameters.add_count(
      "band", schedule.mailbox ? 1 : std::min<int64_t>(tiles.rows, kBandRows / (tiling.rows() * tiling.cluster)));

  Printer printer(stage.program, lowering.buffers, parameters, Printer::coordinates_of(stage));
  Code body;
  if (tiling.hopper()) emit_wgmma(body, stage, tiling, form);
  emit_locate_batch(body, printer, stage);
  launch.transfers = OperandEmitter(body, printer, lowering, stage, tiling, settings).emit(form);
  emit_epilogue(body, printer, schedule);
  list_transfers(schedule.accesses, launch.transfers);

  Code source;
  emit_settings(source, stage, schedule, form, settings.tf32);
  source.include("backends/cuda/kernel/staging.cuh");
  if (schedule.mailbox) source.include("backends/cuda/kernel/exchange.cuh");
  if (!tiling.hopper()) source.include("backends/cuda/kernel/async_copy.cuh");
  append_kernel(source, lowering, settings, parameters, body);
  source.include(tiling.hopper() ? "backends/cuda/kernel/sm90.cuh" : "backends/cuda/kernel/sm80.cuh");

  launch.source = source.text();
  launch.blocks = tiling.cluster * launched_clusters(stage, tiling, settings.gpu);
  launch.threads = tiling.threads();
  launch.local_bytes = schedule.shared_bytes();
  launch.description =
      fill_in("$, schedule $, $ stages", tiling.hopper() ? "wgmma" : "mma.sync", tiling.name(), schedule.stages);
  return launch;
}

}  // namespace postlude::backends::cuda
