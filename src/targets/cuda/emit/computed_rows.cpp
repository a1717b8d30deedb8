#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

using namespace ir;
using namespace lowering;

void emit_computed_rows(Code& code, Printer& stage_printer, const Lowering& lowering, const ComputedRows& rows) {
  const Program& program = rows.program;
  Printer printer(program, lowering, stage_printer.parameters(), {"k"}, "computed_");
  std::vector<ValueId> vectors;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::Load && !program[id].index.is_constant() && id != rows.element)
      vectors.push_back(id);
  }

  code.open("struct RowProgram");
  for (const ValueId id : vectors) code.line("Vector<Stored<Config::Operand>, 8> vector$;", id);
  code.open("template <class Visit> FN void for_each_vector(const Parameters& p, int k, Visit visit)");
  for (const ValueId id : vectors) code.line("visit(vector$, $);", id, address_of(printer, id));
  code.close();
  code.open("FN f32 compute(const Parameters& p, f32 element, int lane, f32& sum) const");
  for (ValueId id = 0; id < program.value_count(); ++id) {
    printer.define(code, id, [&](ValueId load) -> std::string {
      if (load == rows.element) return "element";
      return contains(vectors, load) ? fill_in("widen<Config::Operand>(vector$.at[lane])", load)
                                     : access_element(printer, load);
    });
  }
  if (rows.row_sums) code.line("sum += $;", Printer::name(program.stores[1].value));
  code.line("return $;", Printer::name(program.stores[0].value));
  code.close();
  code.close(";");
}

}  // namespace postlude::codegen::cuda
