#include "backends/cpu/emit.hpp"

namespace postlude::backends::cpu {
namespace {

using namespace ir;
using namespace lowering;
using plan::kDepth;

// The best intrinsic that takes a box, whose innermost dimension becomes the lanes of a vector. Each is named in
// reports as "pack." and its name in pack.hpp.
std::string choose_packing(const plan::Window& window, bool is_a, const plan::Switches& switches) {
  const auto offered = [&](const std::string& name) { return !contains(switches.disabled_intrinsics, "pack." + name); };
  if (is_a && window.is_dense(0) && !window.converts && offered("in_place")) return "in_place";
  if (window.is_dense(0) && offered("rows")) return "rows";
  if (!is_a && window.is_dense(1) && offered("transpose")) return "transpose";
  return "elements";
}

Code begin_product_source(const ProductStage& stage, const Blocking& blocking) {
  Code source = begin_source(blocking.real, blocking.lanes);
  source.line("using Sum = $;", type_name(held(stage.operand_dtype)));
  return source;
}

std::string mainloop_source(const Lowering& lowering, const ProductStage& stage, const Blocking& blocking,
                            const plan::Switches& switches, std::vector<plan::Transfer>& transfers) {
  const auto packing = [&](const Operand& operand, const std::vector<plan::Movement::Side>& box, bool is_a) {
    const plan::Window window =
        match_window(plan::operand_movement(operand, box, blocking.real), stage, lowering.buffers);
    std::string name = blocking.dots ? "in_place" : choose_packing(window, is_a, switches);
    transfers.push_back({window, "pack." + name});
    return name;
  };
  const std::string a = packing(stage.a, {{kRow, blocking.tile_rows}, {kDepth, blocking.block_depth}}, true);
  std::string b;
  for (const Operand& part : stage.b)
    b = packing(part, {{kDepth, blocking.block_depth}, {kColumn, blocking.lanes}}, false);

  Code source = begin_product_source(stage, blocking);
  source.line("using Operand = $;", type_name(stage.operand_dtype));
  source.include("backends/cpu/kernel/pack.hpp");
  if (!blocking.dots) {
    source.line("constexpr int kTileRows = $, kTileVectors = $;", blocking.tile_rows, blocking.tile_vectors);
    source.line("constexpr Packing kPackA = Packing::$, kPackB = Packing::$;", a, b);
  }
  source.include(blocking.dots ? "backends/cpu/kernel/dot_mainloop.hpp" : "backends/cpu/kernel/mainloop.hpp");
  return source.text();
}

// Tasks go down the rows first, so that a thread's next one can use the block of B that it has packed.
void emit_run(Code& code, Printer& printer, const ProductStage& stage, const Blocking& blocking, Scratch& scratch) {
  const auto number = [&](const std::string& name, int64_t value) {
    return printer.parameters().add_integer(name, value);
  };
  code.open("extern \"C\" void run(const Parameters* parameters, i64 task, char* scratch, Mainloop mainloop)");
  code.line("const Parameters& p = *parameters;");
  code.line("Tile tile;");
  std::vector<Axis> counters = {kRowSlot, kColumnSlot, kGroupSlot};
  for (int batch = 0; batch < stage.batch_rank(); ++batch) counters.push_back(kFirstBatch + batch);
  for (const Axis axis : counters)
    code.line("$ = task % $, task /= $;", printer.coordinate(axis), printer.extent(axis), printer.extent(axis));
  for (const auto& [axis, size] :
       {std::pair{kRow, blocking.rows}, {kGroup, blocking.groups}, {kColumn, blocking.width}}) {
    const std::string& name = printer.coordinate(axis);
    const std::string step = number(name + "s_per_tile", size);
    code.line("const i64 $ = tile.$ = tile.$_slot * $;", name, name, name, step);
    code.line("tile.$s = least($, $ - $);", name, step, printer.extent(axis), name);
  }
  code.line("tile.a = $;", printer.address(stage.a.buffer, stage.a.address));
  for (int part = 0; part < stage.parts(); ++part)
    code.line("tile.b[$] = $;", part, printer.address(stage.b[part].buffer, stage.b[part].address));
  const int64_t element = bytes_of(blocking.real);
  const bool one_block = blocking.pitch <= blocking.block_columns && stage.depth <= blocking.block_depth;
  for (const auto& [field, value] :
       std::initializer_list<std::pair<std::string, int64_t>>{{"a_row_stride", stage.a.address[kRow]},
                                                              {"a_depth_stride", stage.a.depth_stride},
                                                              {"b_group_stride", stage.b[0].address[kGroup]},
                                                              {"b_column_stride", stage.b[0].address[kColumn]},
                                                              {"b_depth_stride", stage.b[0].depth_stride},
                                                              {"parts", stage.parts()},
                                                              {"depth", stage.depth},
                                                              {"pitch", blocking.pitch},
                                                              {"block_columns", blocking.block_columns},
                                                              {"block_depth", blocking.block_depth},
                                                              {"whole_panel", blocking.whole_panel ? 1 : 0}}) {
    code.line("tile.$ = $;", field, number(field, value));
  }
  code.line("tile.width = rounded_up(tile.columns, kLanes);");
  code.line("tile.last_packed = reinterpret_cast<PackedBlock*>(scratch);");
  const auto carve = [&](const std::string& field, std::string_view type, int64_t elements) {
    code.line("tile.$ = reinterpret_cast<$*>(scratch + $);", field, type,
              number(field, scratch.take(elements * element)));
  };
  carve("packed_b", "Real", blocking.dots ? 0 : blocking.block_columns * blocking.block_depth);
  carve("packed_a", "Real", blocking.tile_rows * round_up(blocking.block_depth, blocking.lanes));
  carve("sums", "Sum", (one_block ? blocking.epilogue_rows() : blocking.rows) * blocking.pitch);
  code.line("tile.epilogue = epilogue, tile.parameters = parameters, tile.scratch = scratch;");
  code.line("mainloop(tile);");
  code.close();
}

}  // namespace

plan::Launch emit_product(Lowering& lowering, ProductStage& stage, const Processor& processor,
                          const plan::Switches& switches) {
  const bool dense_depth = stage.a.depth_stride == 1 && stage.b[0].depth_stride == 1;
  const Blocking blocking =
      choose_blocking(stage, processor, dense_depth && !contains(switches.disabled_intrinsics, "pack.in_place"));
  const SlotCounts tiles{ceil_div(stage.extent(kRow), blocking.rows), ceil_div(stage.extent(kGroup), blocking.groups),
                         ceil_div(stage.extent(kColumn), blocking.width)};
  assign_slots(lowering, stage, tiles);

  plan::Launch launch;
  launch.library_source = mainloop_source(lowering, stage, blocking, switches, launch.transfers);
  Printer printer(stage.program, lowering.buffers, launch.parameters, Printer::coordinates_of(stage));
  Scratch scratch;
  Code body;
  body.open("struct Tile : Task");
  body.line("const Parameters* parameters;\nchar* scratch;");
  body.line("i64 row, group, column, row_slot, group_slot, column_slot, batch[$];", std::max(stage.batch_rank(), 1));
  body.close(";\n");
  emit_epilogue(body, printer, blocking, scratch);
  body.line("");
  emit_run(body, printer, stage, blocking, scratch);

  Code source = begin_product_source(stage, blocking);
  source.include("backends/cpu/kernel/task.hpp");
  launch.source = finish_source(std::move(source), launch.parameters, body);
  launch.blocks = tiles.total() * stage.batch_count();
  launch.local_bytes = scratch.used();
  launch.description = blocking.dots ? fill_in("dot products, $ columns a task", blocking.pitch)
                                     : fill_in("$x$ tasks, $x$ blocks of b, $x$ register tiles", blocking.rows,
                                               blocking.pitch, blocking.block_depth, blocking.block_columns,
                                               blocking.tile_rows, blocking.tile_vectors * blocking.lanes);
  return launch;
}

}  // namespace postlude::backends::cpu
