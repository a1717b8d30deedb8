#include "targets/cuda/emit/top_k.hpp"

#include "codegen/selection.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

std::string ListEmitter::columns() { return is_ragged(kColumn) ? limit(kColumn) : "0"; }

void ListEmitter::emit_list(ValueId id) {
  const Instruction& list = program_[id];
  const std::string row = fill_in("resident$[r][g], tile, $", list.operands[0], columns());
  if (list.opcode == Opcode::TopK)
    code_.line("const auto $ = first_of_row<$, $>($);", Printer::name(id), order_of(list), list.count, row);
  for (const Store& store : program_.stores) {
    if (store.value != id || table_slots(program_, list) > 0) continue;
    const std::string values = printer_.address(store.buffer, store.address);
    code_.line("store_first_in_tile<$, $>($, $, $, $);", order_of(list), min(list.count, tiling_.width), row,
               join(inside({kRow, kGroup}), " && "), values, printer_.address(list.buffer, store.address));
  }
}

void ListEmitter::emit_offers(const EpiloguePass& pass) {
  for (const Store& store : pass.stores) {
    const Instruction& list = program_[store.value];
    const int slots = table_slots(program_, list);
    if (slots == 0) continue;
    code_.open("offer_to_tables<$, $, $>(resident$, tile, $, [&](int r, int g)", order_of(list), list.count, slots,
               list.operands[0], columns());
    declare_coordinates({kRow, kGroup});
    code_.line("return $ ? reinterpret_cast<u64*>($) : nullptr;", join(inside({kRow, kGroup}), " && "),
               printer_.address(store.buffer, store.address));
    code_.close(");");
  }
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
  body.open("extern \"C\" __global__ void __launch_bounds__($) postlude(const __grid_constant__ Parameters p)",
            SelectionSchedule::kMostThreads);
  body.line("wait_for_previous_kernel();\nlet_next_kernel_start();");
  body.line("const Selector<$, $> $($, $);", order_of(list), SelectionSchedule::kBatch, selector, memory,
            launch.parameters.add_count("capacity", schedule.capacity));
  body.open("for (i64 line = blockIdx.x; line < $; line += gridDim.x)",
            launch.parameters.add_integer("lines", parts.lines));
  printer.decompose(body, "i64", "line", parts.line_axes);
  body.open("$.select($, $, *reinterpret_cast<int*>(shared), [&](u32 candidate)", selector,
            launch.parameters.add_count("candidates", parts.candidates), k);
  printer.decompose(body, "u32", "candidate", parts.candidate_axes);
  for (const ValueId id : parts.before) {
    printer.define(body, id, [&](ValueId value) {
      return program[value].opcode == Opcode::Check ? check_element(printer, value, {}, false)
                                                    : access_element(printer, value);
    });
  }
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
