#include "targets/cuda/emit/top_k.hpp"

#include "codegen/selection.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

std::string ListEmitter::terms_of(const Instruction& list) {
  return fill_in("resident$, tile, $", list.operands[0], is_ragged(kColumn) ? limit(kColumn) : "0");
}

void ListEmitter::emit_partial_list(const Store& store) {
  const Instruction& list = program_[store.value];
  const int slots = table_slots(program_, list);
  if (slots > 0) {
    code_.open("offer_to_tables<$, $, $>($, [&](int r, int g)", order_of(list), list.count, slots, terms_of(list));
  } else {
    code_.open("store_first_in_tile<$, $>($, [&](int r, int g, int nth, auto entry)", order_of(list),
               min(list.count, tiling_.width), terms_of(list));
  }
  declare_coordinates({kRow, kGroup});
  const std::string is_inside = join(inside({kRow, kGroup}), " && ");
  const std::string values = printer_.address(store.buffer, store.address);
  if (slots > 0) {
    code_.line("return RowTable{$, $};", values, is_inside);
  } else {
    code_.line("if ($) ($)[nth] = entry.value, ($)[nth] = entry.position;", is_inside, values,
               printer_.address(list.buffer, store.address));
  }
  code_.close(");");
}

void ListEmitter::emit_lists(const EpiloguePass& pass) {
  for (const ValueId id : pass.values) {
    const Instruction& list = program_[id];
    if (list.opcode != Opcode::TopK) continue;
    code_.open("");  // a scope for this pass, since a later pass may declare the same list
    code_.line("List<$, $> lists$[kRows][Config::kGroups] = {};", type_name(list.type), list.count, id);
    code_.line("list_rows<$>($, lists$);", order_of(list), terms_of(list), id);
  }
  for (const Store& store : pass.stores) {
    if (program_[store.value].is_list()) emit_partial_list(store);
  }
}

void ListEmitter::declare_list(ValueId id) {
  if (program_[id].opcode == Opcode::TopK) code_.line("const auto& $ = lists$[r][g];", Printer::name(id), id);
}

Launch emit_selection(const Lowering& lowering, const LoopStage& stage, const SelectionSchedule& schedule,
                      const Settings& settings) {
  constexpr int kCounterBytes = 16;  // at the start of shared memory
  const Program& program = stage.program;
  const SelectionParts parts(stage);
  const Instruction& list = program[parts.list];
  const std::string selector = Printer::name(parts.list);
  Launch launch;
  Printer printer(program, lowering, launch.parameters, Printer::coordinates_of(stage));
  std::string memory = text_of("shared + ", kCounterBytes);
  if (schedule.memory) {
    const std::string bytes = launch.parameters.add_integer("buffer_bytes", schedule.buffer_bytes);
    memory = fill_in("$ + blockIdx.x * $", printer.address(*schedule.memory, {}), bytes);
  }
  const std::string k = fill_in("int($)", printer.extent(parts.nth));

  Code body;
  open_loop_kernel(body, SelectionSchedule::kMostThreads);
  body.line("const Selector<$, $> $($, $);", order_of(list), SelectionSchedule::kBatch, selector, memory,
            launch.parameters.add_count("capacity", schedule.capacity));
  body.open("for (i64 line = blockIdx.x; line < $; line += gridDim.x)",
            launch.parameters.add_integer("lines", parts.lines));
  printer.decompose(body, "i64", "line", parts.line_axes);
  body.open("$.select($, $, *reinterpret_cast<int*>(shared), [&](u32 candidate)", selector,
            launch.parameters.add_count("candidates", parts.candidates), k);
  printer.decompose(body, "u32", "candidate", parts.candidate_axes);
  for (const ValueId id : parts.before)
    printer.define(body, id, [&](ValueId value) { return access_or_check(printer, value, false); });
  body.line("return Entry<$>{$};", type_name(list.type), join(list.operands, ", ", Printer::name));
  body.close(");");
  const std::string& nth = printer.coordinate(parts.nth);
  body.open("for (int $ = threadIdx.x; $ < $; $ += blockDim.x)", nth, nth, k, nth);
  for (const ValueId id : parts.after) printer.define(body, id, {});
  for (const Store& store : program.stores) {
    body.line("*($) = narrow<$>($);", address_of(printer, store), printer.stored_type(store.buffer),
              Printer::name(store.value));
  }
  body.close_to(0);

  Code source;
  source.include("targets/cuda/kernel/select.cuh");
  append_kernel(source, lowering, settings, printer, body);
  launch.source = source.text();
  launch.blocks = schedule.blocks;
  launch.threads = schedule.threads;
  launch.local_bytes = kCounterBytes + (schedule.memory ? 0 : schedule.buffer_bytes);
  return launch;
}

}  // namespace postlude::codegen::cuda
