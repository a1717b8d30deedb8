#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;

// Roughly how many elements make a task worth handing to a thread.
constexpr int64_t kTaskElements = 1 << 14;

}  // namespace

// Lanes run along the innermost axis. An item is one vector of points, and a task is a run of items.
Launch emit_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const Processor& processor) {
  const Program& program = stage.program;
  const int lanes = processor.vector_bytes / bytes_of(DType::Float32);
  const std::optional<Axis> lane_axis = stage.rank > 0 ? std::optional(stage.rank - 1) : std::nullopt;
  const Size line = lane_axis ? program.extents[*lane_axis] : 1;
  const Size items = stage.point_count() / line * ceil_div(line, lanes);
  const Size items_per_task = ceil_div(kTaskElements, stage.most_terms() * lanes);

  Launch launch;
  Printer printer(program, lowering, launch.parameters, Printer::coordinates_of(stage));
  printer.outline_if_long();
  Code body;
  body.open("extern \"C\" void run(const Parameters* parameters, i64 task, char* scratch, void*)");
  body.line("const Parameters p = *parameters;");
  body.line("const i64 line = $, vectors = rounded_up(line, kLanes) / kLanes;",
            lane_axis ? printer.extent(*lane_axis) : "1");
  const std::string each = launch.parameters.add_integer("items_per_task", items_per_task);
  body.open("for (i64 item = task * $, end = least(item + $, $); item < end;)", each, each,
            launch.parameters.add_integer("items", items));
  printer.decompose(body, "i64", "item / vectors", first_axes(std::max(stage.rank - 1, 0)));
  body.open("for (i64 first = item % vectors * kLanes; first < line && item < end; first += kLanes, ++item)");
  if (lane_axis) body.line("const i64 $ = first, count = least(kLanes, line - first);", printer.coordinate(*lane_axis));
  print_point(
      body, printer, stage, [&](ValueId id) { return access_lanes(printer, id, lane_axis); },
      [&](ValueId id, const std::function<void()>& print_term) {
        const int depth = body.depth();
        for (const Axis axis : program[id].over) {
          const std::string& counter = printer.coordinate(axis);
          body.open("for (i64 $ = 0; $ < $; ++$)", counter, counter, printer.extent(axis), counter);
        }
        print_term();
        body.close_to(depth);
      });
  for (const Store& store : program.stores) store_lanes(body, printer, store, lane_axis);
  body.close_to(0);

  launch.source = finish_source(begin_source(DType::Float32, lanes), printer, body);
  launch.blocks = ceil_div(items, items_per_task);
  launch.local_bytes = ScratchLayout().used();
  return launch;
}

}  // namespace postlude::codegen::cpu
