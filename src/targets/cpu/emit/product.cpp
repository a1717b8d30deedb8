#include <utility>

#include "lowering/top_k.hpp"
#include "targets/cpu/emit/addends.hpp"
#include "targets/cpu/emit/decoding.hpp"
#include "targets/cpu/emit/emit.hpp"
#include "targets/cpu/emit/gather.hpp"
#include "targets/cpu/emit/top_k.hpp"
#include "targets/cpu/kernel/decoding/limits.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

static_assert(kMaxParts == 4, "Task::b in kernel/task.hpp has room for four parts");
using Loop = Method::Loop;

std::vector<Transfer> transfers_of(const Lowering& lowering, const ProductStage& stage, const Blocking& blocking) {
  const Method& method = blocking.method;
  std::vector<Transfer> transfers = {
      {descriptor_of_a(lowering, stage, method, blocking.block_k), intrinsic_of(stage.a, method.a)}};
  for (int part = 0; part < stage.parts() && !method.decodes; ++part)
    transfers.push_back(
        {descriptor_of_b(lowering, stage, method, blocking.block_k, part), intrinsic_of(stage.b[part], method.b)});
  return transfers;
}

std::string describe(const Blocking& blocking) {
  const Method& method = blocking.method;
  const std::string slices = blocking.slices > 1 ? fill_in("$ slices of K, ", blocking.slices.example()) : "";
  const std::string tiles = fill_in("$, $$x$ tiles", name_of(method.instruction), slices, blocking.rows.example(),
                                    blocking.columns.example());
  if (method.loop != Loop::Packed) return tiles + (method.loop == Loop::Dots ? " of dot products" : " of scaled rows");
  return fill_in("$, $x$ blocks of b, $x$ register tiles", tiles, blocking.block_k.example(),
                 blocking.block_columns.example(), method.tile_rows, method.tile_columns);
}

std::string describe_decoding(const MethodChoice& choice) {
  std::vector<std::string> ways;
  for (const auto& [method, decoder] : choice.parts) {
    const std::string_view direction = decoder.is_scattered() ? "one at a time"
                                       : decoder.is_along_k() ? "along K"
                                                              : "along the columns";
    const std::string way =
        fill_in("$-bit fields $$", decoder.bits, direction, decoder.inline_scale ? " with inline scales" : "");
    if (!contains(ways, way)) ways.push_back(way);
  }
  return ways.empty() ? "" : ", decoding " + join(ways, " and ");
}

struct SliceBuffers {
  BufferId sums;
  BufferId arrivals;
  Size first_arrival;  // since the ranges of one launch share that buffer
};

std::optional<SliceBuffers> add_slice_buffers(Lowering& lowering, const ProductStage& stage, const Blocking& blocking,
                                              std::optional<BufferId>& arrivals) {
  if (blocking.slices == 1) return std::nullopt;
  const Size count = blocking.tile_count(stage);
  const BufferId sums = lowering.add_workspace("sums of slices", compute_dtype(stage.operand_dtype),
                                               {count, blocking.rows, stage.accumulators() * blocking.columns});
  if (!arrivals) arrivals = lowering.add_workspace("arrivals", DType::Int32, {0});
  Size& words = lowering.buffers[*arrivals].shape[0];
  return SliceBuffers{sums, *arrivals, std::exchange(words, words + count / blocking.slices)};
}

// Prints the entry point, which describes each tile of its task to the mainloop. `stage` has its interleaved parts
// merged, `period` of them into one.
class RunEmitter {
 public:
  RunEmitter(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage, int period,
             const Blocking& blocking, ScratchLayout& scratch, const std::optional<WeightEmitter>& weights)
      : code_(code),
        printer_(printer),
        lowering_(lowering),
        stage_(stage),
        period_(period),
        blocking_(blocking),
        scratch_(scratch),
        weights_(weights) {}

  void emit(const Size& tiles, const std::optional<SliceBuffers>& slices, std::string_view linkage,
            const std::string& first_line) {
    if (slices) {
      code_.open("static void finish_slice(const Task& task, i64 first_row, i64 rows, const Sum* sums)");
      code_.line(
          "if (join_slices(task, static_cast<const Tile&>(task).slices)) epilogue(task, first_row, rows, sums);");
      code_.close("\n");
    }
    code_.open("$ void run(const Parameters* parameters, i64 task, char* scratch, Mainloop mainloop)", linkage);
    code_.append(first_line);
    code_.line("const Parameters& p = *parameters;");
    code_.line("Tile tile;");
    code_.line("tile.epilogue = $, tile.parameters = parameters, tile.scratch = scratch;",
               slices ? "finish_slice" : "epilogue");
    emit_constants();
    const std::string each = number("tiles_per_task", blocking_.tiles_per_task);
    code_.open("for (i64 next = task * $, end = least(next + $, $); next < end; ++next)", each, each,
               number("tiles", tiles));
    emit_position();
    emit_streams();
    emit_operands();
    if (slices) emit_slice(*slices);
    if (slices || stage_.k_groups) emit_range_of_k(slices.has_value());
    emit_stored_extents();
    emit_gathers(code_, printer_, lowering_, stage_, blocking_, scratch_);
    emit_addends(code_, printer_, stage_, blocking_, scratch_);
    const std::string_view call =
        weights_ && weights_->has_mixed_parts() ? "multiply_parts_in_turn(tile, mainloop)" : "mainloop(tile)";
    if (stage_.ends || stage_.k_groups) {
      code_.line("$ ? $ : finish_zeros(tile, $);", stage_.ends ? "cursor.group < groups.count" : "tile.k_extent > 0",
                 call, number("strip_rows", blocking_.epilogue_rows()));
    } else {
      code_.line("$;", call);
    }
    code_.close();
    code_.close();
  }

 private:
  std::string number(const std::string& name, const Size& value) {
    return printer_.parameters().add_integer(name, value);
  }

  void carve(const std::string& field, std::string_view type, const Size& bytes) {
    code_.line("tile.$ = reinterpret_cast<$*>(scratch + $);", field, type, number(field, scratch_.take(bytes)));
  }

  void emit_constants() {
    const Method& method = blocking_.method;
    const Size pitch = made_odd(stage_.accumulators() * blocking_.columns / method.lanes) * method.lanes;
    auto fields = stride_fields(stage_.a, stage_.b[0]);
    fields.insert(fields.end(), {{"accumulators", stage_.accumulators()},
                                 {"parts", stage_.parts()},
                                 {"k_extent", blocking_.slice_k},
                                 {"pitch", pitch},
                                 {"block_columns", blocking_.block_columns},
                                 {"block_k", blocking_.block_k},
                                 {"keeps_b", blocking_.keeps_b},
                                 {"whole_panel", blocking_.whole_panel ? 1 : 0}});
    for (const auto& [field, value] : fields) code_.line("tile.$ = $;", field, number(field, value));
    code_.line("tile.last_packed = reinterpret_cast<PackedBlock*>(scratch);");
    // With one block, a strip's sums are finished at once. This is a formula, as a guard would often fail.
    const Size has_more_blocks =
        stage_.k_groups || !stage_.addends.empty()
            ? 1
            : clamp(max(blocking_.columns - blocking_.block_columns, blocking_.slice_k - blocking_.block_k), 0, 1);
    const Size rows_of_sums = max(blocking_.epilogue_rows(), has_more_blocks * blocking_.rows);
    carve("packed_b", "char", blocking_.packed_bytes(stage_.operand_dtype));
    carve("packed_a", "char", blocking_.packed_a_bytes(stage_.operand_dtype));
    carve("sums", "Sum", rows_of_sums * pitch * method.word_bytes());
    if (weights_) carve("decoding_scratch", "char", kDecodingScratchBytes);
    code_.line("tile.first_k = tile.first_gathered_row = 0, tile.a_offsets = tile.b_offsets = nullptr;");
  }

  void emit_grouped_rows(const std::string& step) {
    code_.line("const RowGroups groups = $;", printer_.row_groups(*stage_.ends, step, "1"));
    code_.line("RowGroupCursor cursor;\nif (!cursor.seek(groups, int(tile.row_slot))) continue;");
    code_.line("const i64 row = tile.row = cursor.first_row + (tile.row_slot - cursor.first_tile) * $;", step);
    code_.line("tile.rows = least($, cursor.end_row - row);", step);
    code_.line("tile.batch[0] = least(cursor.group, groups.count - 1);");
  }

  // Tiles go down the rows first, so that a thread's next one can use the blocks of B that it has packed. Groups
  // of few rows share nothing with each other, so there a thread stays with one group's A and streams its B in order.
  void emit_position() {
    std::vector<Axis> counters = {kRowSlot, kColumnSlot, kGroupSlot};
    if (stage_.ends && blocking_.method.loop != Loop::Packed) counters = {kColumnSlot, kGroupSlot, kRowSlot};
    for (int batch = 0; batch < stage_.batch_rank() && !stage_.ends; ++batch) counters.push_back(kFirstBatch + batch);
    code_.line("i64 rest = next;");
    for (const Axis axis : counters)
      code_.line("$ = take_digit(rest, $);", printer_.coordinate(axis), printer_.extent(axis));
    for (const auto& [axis, size] :
         {std::pair{kRow, blocking_.rows}, {kGroup, blocking_.groups}, {kColumn, blocking_.width}}) {
      const std::string& name = printer_.coordinate(axis);
      const std::string step = number(name + "s_per_tile", size);
      if (axis == kRow && stage_.ends) {
        emit_grouped_rows(step);
        continue;
      }
      code_.line("const i64 $ = tile.$ = tile.$_slot * $;", name, name, name, step);
      code_.line("tile.$s = least($, $ - $);", name, step, printer_.extent(axis), name);
    }
    code_.line("tile.width = rounded_up(tile.columns, kLanes);");
  }

  void emit_operands() {
    code_.line("tile.a = $;", printer_.address(stage_.a.buffer, stage_.a.address));
    const int depth = code_.depth();
    if (period_ > 1) {
      code_.line("tile.columns *= $, tile.width *= $;", period_, period_);
      code_.open("");
      code_.line("const i64 column = tile.column * $;", period_);
    }
    if (weights_) weights_->emit_weights(code_, printer_);
    for (int part = 0; part < stage_.parts() && !weights_; ++part)
      code_.line("tile.b[$] = $;", part, printer_.address(stage_.b[part].buffer, stage_.b[part].address));
    code_.close_to(depth);
  }

  // Finds where the tile's slices meet. The slice's index is what `emit_position` left in `rest`.
  void emit_slice(const SliceBuffers& buffers) {
    const auto start = [&](const std::string& name, BufferId buffer, const Size& bytes = 0) {
      return printer_.parameters().add_argument(name, text_of(printer_.stored_type(buffer), "*"), buffer, bytes);
    };
    const std::string count = number("slices", blocking_.slices);
    const std::string size = number("slice_size", blocking_.rows * stage_.accumulators() * blocking_.columns);
    code_.line("const i64 which = next - rest * (p.tiles / $);", count);
    code_.line("tile.slices = {$ + which * $ * $, $ + which, $, $, rest};", start("slice_sums", buffers.sums), count,
               size, start("arrivals", buffers.arrivals, buffers.first_arrival * bytes_of(DType::Int32)), count, size);
  }

  // Narrows the tile to its group of K, and to its slice of that.
  void emit_range_of_k(bool is_sliced) {
    const std::string whole_k = number("whole_k", stage_.k_extent);
    if (const std::optional<KGroups>& groups = stage_.k_groups) {
      const Method& method = blocking_.method;
      code_.line("const i64 k_group = $;", printer_.position(groups->group));
      code_.line("enter_k_group(tile, KGroupCursor().seek($, $, int($), int(k_group)), rest, $);",
                 printer_.address(groups->ends, {}), number("ends_stride", printer_.buffer(groups->ends).strides[0]),
                 whole_k, is_sliced ? "p.slices" : "1");
      code_.line("fit_blocks_to_k(tile, $, p.block_k, p.keeps_b * p.k_extent);",
                 method.lanes * method.k_per_word(stage_.operand_dtype));
    } else {
      code_.line("tile.first_k = rest * p.k_extent;");
      code_.line("tile.k_extent = least(p.k_extent, $ - tile.first_k);", whole_k);
    }
    code_.line("tile.a = static_cast<const Stored<$>*>(tile.a) + tile.first_k * tile.a_k_stride;",
               printer_.stored_type(stage_.a.buffer));
    for (int part = 0; part < stage_.parts() && !weights_; ++part)
      code_.line("tile.b[$] = static_cast<const Stored<$>*>(tile.b[$]) + tile.first_k * tile.b_k_stride;", part,
                 printer_.stored_type(stage_.b[part].buffer), part);
  }

  // Tells the mainloop how much of the tile is in memory.
  void emit_stored_extents() {
    const auto emit = [&](const std::string& field, const Operand& operand, Axis axis, std::string_view first,
                          std::string_view size) {
      if (const auto stored = operand.stored_extents.find(axis); stored != operand.stored_extents.end()) {
        code_.line("tile.$ = clamped($ - $, $);", field, number(field, stored->second), first, size);
      } else {
        code_.line("tile.$ = $;", field, size);
      }
    };
    emit("a_stored_rows", stage_.a, kRow, "row", "tile.rows");
    emit("a_stored_k", stage_.a, kAxisK, "tile.first_k", "tile.k_extent");
    emit("b_stored_columns", stage_.b[0], kColumn, "column", "tile.columns");
    emit("b_stored_k", stage_.b[0], kAxisK, "tile.first_k", "tile.k_extent");
  }

  void emit_streams() {
    std::vector<std::string> streams;
    const auto add = [&](BufferId buffer, const Affine& address) {
      if (address[kRow] == 0 || address[kColumn] != 1) return;
      const int bytes = bytes_of(printer_.buffer(buffer).dtype);
      streams.push_back(fill_in("{$, $ * $, $ * $, tile.columns * $}", printer_.address(buffer, address),
                                printer_.stride(buffer, address, kRow), bytes, printer_.stride(buffer, address, kGroup),
                                bytes, bytes));
    };
    const Program& program = printer_.program();
    for (ValueId id = 0; id < program.value_count(); ++id) {
      if (program[id].opcode == Opcode::Load && program[id].operands.empty())
        add(program[id].buffer, program[id].index);
    }
    for (const Store& store : program.stores) {
      if (!store.offset) add(store.buffer, store.address);
    }
    if (!streams.empty()) code_.line("const Stream streams[] = {$};", join(streams));
    code_.line("tile.streams = $, tile.stream_count = $;", streams.empty() ? "nullptr" : "streams", streams.size());
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const ProductStage& stage_;
  int period_;
  const Blocking& blocking_;
  ScratchLayout& scratch_;
  const std::optional<WeightEmitter>& weights_;
};

}  // namespace

Launch emit_product(Lowering& lowering, ProductStage& stage, const Processor& processor, const Switches& switches,
                    SharedLaunch* shared) {
  SharedLaunch alone;
  auto& [source, arrivals] = shared != nullptr ? *shared : alone;
  const Interleaving interleaving(stage);
  const ProductStage merged = interleaving.merged(stage);
  const MethodChoice choice = choose_method(lowering, merged, processor, switches);
  const Method& method = choice.method;
  if (!stage.addends.empty() && (interleaving.period() > 1 || !reads_all_addends(method, lowering, stage)))
    throw Unsummable{lowering.accumulator.value(), "their operands lie differently in memory"};
  const bool whole_panel = needs_whole_panel(stage.program) || choice.has_mixed_parts();
  const Blocking blocking = choose_blocking(lowering, stage, method, whole_panel, processor, switches.schedule);
  assign_slots(lowering, stage, blocking.tiles(stage));
  const std::optional<SliceBuffers> slices = add_slice_buffers(lowering, stage, blocking, arrivals);

  Launch launch;
  if (slices) launch.sync_buffer = slices->arrivals;
  place_candidates(lowering, stage, launch);
  Printer printer(stage.program, lowering, launch.parameters, Printer::coordinates_of(stage));
  printer.outline_if_long();
  ScratchLayout scratch;
  Code body;
  body.open("struct Tile : $", method.decodes ? "DecodingTask" : "Task");
  body.line("const Parameters* parameters;\nchar* scratch;");
  body.line("i64 row, group, column, row_slot, group_slot, column_slot, batch[$];", std::max(stage.batch_rank(), 1));
  if (slices) body.line("Slices slices;");
  body.close(";\n");
  emit_epilogue(body, printer, blocking, interleaving, scratch);
  body.line("");
  std::optional<WeightEmitter> weights;
  if (method.decodes) weights.emplace(lowering, merged, choice, launch.parameters).emit_functions(body);
  const std::string run_prologue = shared != nullptr ? "" : emit_prologue(body, lowering, launch);
  RunEmitter(body, printer, lowering, merged, interleaving.period(), blocking, scratch, weights)
      .emit(blocking.tile_count(stage), slices, shared != nullptr ? "static" : "extern \"C\"", run_prologue);

  if (source.text().empty()) source = begin_product_source(stage, method);
  source.include(slices ? "targets/cpu/kernel/slices.hpp" : "targets/cpu/kernel/task.hpp");
  if (method.decodes) {
    source.include("targets/cpu/kernel/decoding/cells.hpp");
    source.include("targets/cpu/kernel/decoding/task.hpp");
  }
  if (interleaving.period() > 1) source.include("targets/cpu/kernel/interleaving.hpp");
  if (!stage.addends.empty()) source.include("targets/cpu/kernel/addends.hpp");
  if (has_lists(stage.program)) source.include("targets/cpu/kernel/top_k.hpp");
  if (stage.ends) source.include("codegen/kernel/row_groups.hpp");
  if (stage.k_groups) source.include("targets/cpu/kernel/k_groups.hpp");
  launch.source = shared != nullptr ? printer.outlined_functions() + body.text() : finish_source(source, printer, body);
  launch.library_source = mainloop_source(merged, choice);
  launch.transfers = transfers_of(lowering, merged, blocking);
  launch.blocks = ceil_div(blocking.tile_count(stage), blocking.tiles_per_task);
  launch.local_bytes = scratch.used();
  launch.description = describe(blocking) + describe_decoding(choice);
  launch.schedules = blocking.names;
  return launch;
}

}  // namespace postlude::codegen::cpu
