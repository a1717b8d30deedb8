#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

void emit_row_index(Code& code, Printer& stage_printer, const Lowering& lowering, const Operand& operand,
                    const Tiling& tiling, const std::string& name) {
  const RowGather& gather = *operand.gather;
  const Program& program = gather.offsets;
  Printer printer(program, lowering, stage_printer.parameters(), {"position"}, name + "_");
  const auto is_fetched = [&](ValueId id) {
    const Instruction& load = program[id];
    return load.opcode == Opcode::Load && load.operands.empty() && !lowering.buffers[load.buffer].by_value;
  };
  const auto open_function = [&](std::string_view head) {
    code.open("FN $(const Parameters& p, const Tile& tile, int row)", head);
    code.line("const i64 position = $;", gather.is_along_k ? "row" : stage_printer.position(operand.gathered_row));
  };

  code.open("struct $", name);
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (is_fetched(id)) code.line("Stored<$> fetched$;", printer.stored_type(program[id].buffer), id);
  }
  open_function("void fetch");
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (is_fetched(id)) code.line("fetched$ = *($);", id, address_of(printer, id));
  }
  code.close();

  open_function("i32 chunk");
  const auto access = [&](ValueId id) {
    if (is_fetched(id)) return fill_in("widen<$>(fetched$)", printer.stored_type(program[id].buffer), id);
    return access_or_check(printer, id, tiling.architecture->mma == Mma::Wgmma);
  };
  for (ValueId id = 0; id < program.value_count(); ++id) printer.define(code, id, access);
  code.line("return $ ? i32($ * $ >> 4) : kNoRow;", Printer::name(gather.is_read()), Printer::name(gather.offset()),
            bytes_of(lowering.buffers[operand.buffer].dtype));
  code.close();
  code.close(";");
}

}  // namespace postlude::codegen::cuda
