#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

void emit_operand_reduction(Code& code, Printer& stage_printer, const Lowering& lowering,
                            const MainloopReduction& folded) {
  const Program& program = folded.reduction.terms;
  const ValueId total = folded.reduction.total();
  Printer printer(program, lowering, stage_printer.parameters(), {"line", "k"}, "reduction_");
  printer.parameters().add_count("reduction_turns", folded.turns);

  code.open("struct OperandTerms");
  code.line("static constexpr bool kOfA = $;", folded.reduction.lines == kRow ? "true" : "false");
  code.line("FN static f32 identity() { return $; }", printer.identity(total));
  code.line("FN static f32 combine(f32 x, f32 y) { return $; }", printer.combine(total, "x", "y"));
  code.line("FN static f32* partials(const Parameters& p) { return $; }", printer.address(folded.partials, {}));
  code.open("FN static f32 term(f32 element)");
  for (ValueId id = 0; id < total; ++id) printer.define(code, id, [](ValueId) { return "element"; });
  code.line("return $;", Printer::name(program[total].operands[0]));
  code.close();
  code.close(";");
}

}  // namespace postlude::codegen::cuda
