#include "targets/cpu/emit/top_k.hpp"

#include "codegen/selection.hpp"
#include "lowering/top_k.hpp"
#include "targets/cpu/kernel/top_k_sizes.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;

// Roughly how many candidates make a task worth handing to a thread.
constexpr int64_t kTaskCandidates = 1 << 11;

}  // namespace

void place_candidates(lowering::Lowering& lowering, lowering::ProductStage& stage, Launch& launch) {
  for (const auto& [candidates, list] : candidates_of(lowering, stage)) {
    lay_out_candidates(lowering, stage, *candidates, list.count, list.count + kListPadding + 2);
    if (launch.sync_buffer) {
      fill_with_ones(lowering, candidates->positions);
    } else {
      launch.sync_buffer = candidates->positions;
    }
  }
}

void emit_list(Code& code, Printer& printer, ValueId id, const std::string& terms) {
  const Instruction& list = printer.program()[id];
  if (list.opcode == Opcode::TopK)
    code.line("const auto $ = first_of_row<$, $>($, tile.columns);", Printer::name(id), order_of(list), list.count,
              terms);
  for (const Store& store : printer.program().stores) {
    if (store.value != id) continue;
    const std::string values = printer.address(store.buffer, store.address);
    code.line("offer_to_row<$, $>($, tile.column, tile.columns, $, $);", order_of(list), list.count, terms, values,
              printer.address(list.buffer, store.address));
  }
}

// A task is a run of lines, and lanes run along a line's innermost axis.
Launch emit_selection(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                      const Processor& processor) {
  const Program& program = stage.program;
  const SelectionParts parts(stage);
  const Instruction& list = program[parts.list];
  const std::string heap = Printer::name(parts.list);
  const Size lines_per_task = ceil_div(kTaskCandidates, parts.candidates);
  Launch launch;
  Printer printer(program, lowering, launch.parameters, Printer::coordinates_of(stage));
  printer.outline_if_long();
  ScratchLayout scratch;
  const auto carve = [&](const std::string& name, DType type) {
    const std::string offset = launch.parameters.add_integer(name, scratch.take(list.count * bytes_of(type)));
    return fill_in("reinterpret_cast<$*>(scratch + $)", type_name(type), offset);
  };
  const std::string values = carve("values", list.type);
  const std::string positions = carve("positions", DType::Int32);
  const std::string each = launch.parameters.add_integer("lines_per_task", lines_per_task);

  Code body;
  body.open("extern \"C\" void run(const Parameters* parameters, i64 task, char* scratch, void*)");
  body.line("const Parameters p = *parameters;");
  body.open("for (i64 line = task * $, end = least(line + $, $); line < end; ++line)", each, each,
            launch.parameters.add_integer("lines", parts.lines));
  printer.decompose(body, "i64", "line", parts.line_axes);
  body.line("Heap<$> ${$, $, $};", order_of(list), heap, values, positions, printer.extent(parts.nth));
  const int depth = body.depth();
  const std::optional<Axis> lane_axis = open_lane_loops(body, printer, parts.candidate_axes);
  for (const ValueId id : parts.before)
    printer.define(body, id, [&](ValueId value) { return access_lanes(printer, value, lane_axis); });
  body.line("$.offer_lanes($, count);", heap, join(list.operands, ", ", Printer::name));
  body.close_to(depth);
  body.line("$.sort();", heap);
  const std::string& nth = printer.coordinate(parts.nth);
  body.open("for (i64 $ = 0; $ < $; ++$)", nth, nth, printer.extent(parts.nth), nth);
  for (const ValueId id : parts.after) printer.define(body, id, {});
  for (const Store& store : program.stores) store_lanes(body, printer, store, std::nullopt);
  body.close_to(0);

  Code source = begin_source(DType::Float32, processor.vector_bytes / bytes_of(DType::Float32));
  source.include("targets/cpu/kernel/select.hpp");
  launch.source = finish_source(std::move(source), printer, body);
  launch.blocks = ceil_div(parts.lines, lines_per_task);
  launch.local_bytes = scratch.used();
  return launch;
}

}  // namespace postlude::codegen::cpu
