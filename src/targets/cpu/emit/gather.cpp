#include "targets/cpu/emit/gather.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

class GatherEmitter {
 public:
  GatherEmitter(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                const Blocking& blocking, ScratchLayout& scratch)
      : code_(code), printer_(printer), lowering_(lowering), stage_(stage), blocking_(blocking), scratch_(scratch) {}

  void emit(const Operand& operand, const std::string& name) {
    if (!operand.gather) return;
    if (operand.gather->is_along_k) {
      emit_along_k(operand, name);
    } else {
      emit_rows(operand, name);
    }
    code_.line("tile.$ = $;", name, name);
  }

 private:
  int element_bytes(const Operand& operand) const { return bytes_of(lowering_.buffers[operand.buffer].dtype); }

  std::string carve(const std::string& name, const Size& bytes) {
    return "scratch + " + printer_.parameters().add_integer(name, scratch_.take(bytes));
  }

  void declare_table(const std::string& name, const Size& count) {
    code_.line("i64* const $ = reinterpret_cast<i64*>($);", name,
               carve(name, round_up(count, blocking_.method.lanes) * bytes_of(DType::Int64)));
  }

  // The lanes of a vector are consecutive entries. `axis` is `first` at the first entry.
  void fill_table(const Operand& operand, Printer printer, Axis axis, std::string_view first, std::string_view count,
                  const std::string& name) {
    const Program& program = printer.program();
    code_.open("for_each_vector(0, $, [&](i64 entry, int count) ALWAYS_INLINE", count);
    code_.line("const i64 $ = $ + entry;", printer.coordinate(axis), first);
    for (ValueId id = 0; id < program.value_count(); ++id)
      printer.define(code_, id, [&](ValueId value) { return access_lanes(printer, value, axis); });
    const Store& store = program.stores[0];
    code_.line("store_offsets($ + entry, $, $, $);", name, Printer::name(store.value),
               Printer::name(store.when.value()), element_bytes(operand));
    code_.close(");");
  }

  void emit_rows(const Operand& a, const std::string& name) {
    const Program program = a.gather->offsets.substituted(stage_.program.extents, [&](Axis) { return a.gathered_row; });
    declare_table(name, blocking_.rows);
    fill_table(a, Printer(program, lowering_, printer_.parameters(), Printer::coordinates_of(stage_), name + "_"), kRow,
               "tile.row", "tile.rows", name);
    code_.line("redirect_masked_rows($, tile.rows, tile.a, $, tile.k_extent * $);", name,
               carve("zeros", blocking_.slice_k * element_bytes(a)), element_bytes(a));
    code_.line("tile.first_gathered_row = $;", printer_.position(a.gathered_row));
  }

  void emit_along_k(const Operand& operand, const std::string& name) {
    std::string count = "tile.k_extent";
    if (stage_.k_groups) {
      // Nothing reads the rows past the last end, but plain code would refuse a bad index among them.
      count = fill_in("k_group == $ ? p.whole_k - tile.first_k : $",
                      printer_.parameters().add_integer(name + "_last_group", stage_.k_groups->count - 1), count);
    }
    declare_table(name, stage_.k_groups ? stage_.k_extent : blocking_.slice_k);
    fill_table(operand, Printer(operand.gather->offsets, lowering_, printer_.parameters(), {"k"}, name + "_"), 0,
               "tile.first_k", count, name);
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const ProductStage& stage_;
  const Blocking& blocking_;
  ScratchLayout& scratch_;
};

}  // namespace

void emit_gathers(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                  const Blocking& blocking, ScratchLayout& scratch) {
  GatherEmitter emitter(code, printer, lowering, stage, blocking, scratch);
  emitter.emit(stage.a, "a_offsets");
  emitter.emit(stage.b[0], "b_offsets");
}

}  // namespace postlude::codegen::cpu
