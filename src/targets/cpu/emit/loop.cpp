#include "lowering/axes.hpp"
#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using lowering::LoopStage;

// Roughly how many elements make a task worth handing to a thread.
constexpr int64_t kTaskElements = 1 << 14;

// Where a reduction's terms are gathered rows, up to this many vectors share the work of finding each row.
constexpr int kRowVectors = 8;
constexpr int kLongestUnrolledProgram = 96;

bool reduces_gathered_rows(const LoopStage& stage, Axis lane_axis) {
  const Program& program = stage.program;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& load = program[id];
    if (load.opcode != Opcode::Load || load.operands.empty() || !program.variance(id).contains(lane_axis)) continue;
    const Axes& rows = program.variance(load.operands[0]);
    if (!rows.empty() && !rows.contains(lane_axis) && *rows.rbegin() >= stage.rank) return true;
  }
  return false;
}

int vectors_per_item(const LoopStage& stage, int lanes) {
  if (stage.rank == 0 || stage.program.value_count() > kLongestUnrolledProgram) return 1;
  const Size& line = stage.program.extents[stage.rank - 1];
  if (!line.is_constant() || !reduces_gathered_rows(stage, stage.rank - 1)) return 1;
  int vectors = kRowVectors;
  while (vectors > 1 && line % (vectors * lanes) != 0) vectors /= 2;
  return vectors;
}

// Has each point do the work of `vectors` points, which are a vector apart.
LoopStage with_vectors(LoopStage stage, int vectors, int lanes) {
  if (vectors == 1) return stage;
  const Axis lane_axis = stage.rank - 1;
  const Axis vector = stage.program.add_axis(vectors);
  stage.program = lowering::unroll_axis(
      lowering::replace_axis(stage.program, lane_axis, Affine::of(lane_axis) + Affine::of(vector, lanes)), vector);
  return stage;
}

void emit_reductions(Code& body, Printer& printer, const std::vector<ValueId>& totals, std::optional<Axis> lane_axis,
                     const std::function<void()>& define_terms) {
  const Instruction& first = printer.program()[totals[0]];
  const std::optional<ValueId> count = first.term_count();
  const bool is_ragged = count && lane_axis && printer.program().variance(*count).contains(*lane_axis);
  const int depth = body.depth();
  for (const Axis axis : first.over) {
    const std::string& counter = printer.coordinate(axis);
    const std::string end =
        count ? fill_in("greatest_lane($, $)", Printer::name(*count), is_ragged ? "count" : "1") : printer.extent(axis);
    body.open("for (i64 $ = 0, $_end = $; $ < $_end; ++$)", counter, counter, end, counter, counter, counter);
    if (is_ragged) body.line("const V<bool> has_term = lt(V<i64>($), $);", counter, Printer::name(*count));
  }
  define_terms();
  for (const ValueId id : totals) {
    const std::string total = Printer::name(id);
    body.line("$ = $;", total,
              is_ragged ? fill_in("where(has_term, $, $)", printer.with_term(id), total) : printer.with_term(id));
  }
  body.close_to(depth);
}

std::optional<Axis> lane_axis_of(const LoopStage& stage) {
  return stage.rank > 0 ? std::optional(stage.rank - 1) : std::nullopt;
}

// Computes and stores the `count` points from the current one on.
void emit_points(Code& body, Printer& printer, const LoopStage& stage) {
  const std::optional<Axis> lane_axis = lane_axis_of(stage);
  print_point(
      body, printer, stage, [&](ValueId id) { return access_lanes(printer, id, lane_axis); },
      [&](const std::vector<ValueId>& totals, const std::function<void()>& define_terms) {
        emit_reductions(body, printer, totals, lane_axis, define_terms);
      });
  for (const Store& store : stage.program.stores) store_lanes(body, printer, store, lane_axis);
}

void emit_key_index(Code& body, Printer& printer, const LoopStage& stage, const lowering::KeyIndex& index) {
  const std::string keys = printer.address(stage.program.stores.at(0).buffer, {});
  const std::string count = printer.parameters().add_integer("points", stage.point_count());
  const std::string key_count = printer.parameters().add_integer("key_count", index.key_count);
  const std::string by_key = printer.address(index.by_key, {});
  if (index.order) {
    body.line("sort_by_key($, $, $, $, $);", keys, count, key_count, by_key, printer.address(*index.order, {}));
  } else {
    body.line("find_last_writers($, $, $, $);", keys, count, key_count, by_key);
  }
}

}  // namespace

std::string emit_prologue(Code& code, const lowering::Lowering& lowering, Launch& launch) {
  launch.has_prologue = !lowering.prologue.empty();
  if (!launch.has_prologue) return "";
  code.open("static void prologue(const Parameters p, char* scratch)");
  for (int i = 0; i < length(lowering.prologue); ++i) {
    const LoopStage& stage = lowering.prologue[i];
    Printer printer(stage.program, lowering, launch.parameters, Printer::coordinates_of(stage),
                    text_of("prologue", i, "_"));
    code.open("");
    open_lane_loops(code, printer, first_axes(stage.rank));
    emit_points(code, printer, stage);
    code.close_to(1);
  }
  code.close("\n");
  return fill_in("if (task == $) return prologue(*parameters, scratch);", kPrologueTask);
}

// Lanes run along the innermost axis. An item is one vector of points, or a few, and a task is a run of items.
Launch emit_loop(const lowering::Lowering& lowering, const LoopStage& stage, const Processor& processor) {
  const int lanes = processor.vector_bytes / bytes_of(DType::Float32);
  const int vectors = vectors_per_item(stage, lanes);
  const LoopStage unrolled = with_vectors(stage, vectors, lanes);
  const Program& program = unrolled.program;
  const std::optional<Axis> lane_axis = lane_axis_of(unrolled);
  const Size line = lane_axis ? program.extents[*lane_axis] : 1;
  const int item_points = vectors * lanes;
  const Size items = unrolled.point_count() / line * ceil_div(line, item_points);
  // One task must have all of the keys before it can sort them.
  const Size items_per_task = unrolled.key_index ? items : ceil_div(kTaskElements, unrolled.most_terms() * item_points);

  Launch launch;
  Printer printer(program, lowering, launch.parameters, Printer::coordinates_of(unrolled));
  printer.outline_if_long();
  Code body;
  body.open("extern \"C\" void run(const Parameters* parameters, i64 task, char* scratch, void*)");
  body.line("const Parameters p = *parameters;");
  body.line("const i64 line = $, step = $ * kLanes, steps = rounded_up(line, step) / step;",
            lane_axis ? printer.extent(*lane_axis) : "1", vectors);
  const std::string each = launch.parameters.add_integer("items_per_task", items_per_task);
  body.open("for (i64 item = task * $, end = least(item + $, $); item < end;)", each, each,
            launch.parameters.add_integer("items", items));
  printer.decompose(body, "i64", "item / steps", first_axes(std::max(unrolled.rank - 1, 0)));
  body.open("for (i64 first = item % steps * step; first < line && item < end; first += step, ++item)");
  if (lane_axis) {
    body.line("const i64 $ = first, count = $;", printer.coordinate(*lane_axis),
              vectors > 1 ? "kLanes" : "least(kLanes, line - first)");
  }
  emit_points(body, printer, unrolled);
  body.close_to(1);
  if (unrolled.key_index) emit_key_index(body, printer, unrolled, *unrolled.key_index);
  body.close();

  Code source = begin_source(DType::Float32, lanes);
  if (unrolled.key_index) source.include("targets/cpu/kernel/index_keys.hpp");
  launch.source = finish_source(std::move(source), printer, body);
  launch.blocks = unrolled.key_index ? 1 : ceil_div(items, items_per_task);
  launch.local_bytes = ScratchLayout().used();
  return launch;
}

}  // namespace postlude::codegen::cpu
