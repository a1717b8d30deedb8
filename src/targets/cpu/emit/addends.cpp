#include "targets/cpu/emit/addends.hpp"

namespace postlude::codegen::cpu {

using namespace lowering;

void emit_addends(Code& code, Printer& printer, const ProductStage& stage, const Blocking& blocking,
                  ScratchLayout& scratch) {
  const DType dtype = stage.operand_dtype;
  const int unit = blocking.method.lanes * blocking.method.k_per_word(dtype);
  code.line("tile.adds = false;");
  for (int i = 0; i < length(stage.addends); ++i) {
    const Addend& addend = stage.addends[i];
    const auto number = [&](const std::string& name, const Size& value) {
      return printer.parameters().add_integer(text_of("addend", i, "_", name), value);
    };
    Blocking own = blocking;
    own.slice_k = addend.k_extent;
    own.block_k = min(own.slice_k, round_up(blocking.block_k, unit));

    // Where the tile's own K is split, the first slice takes the addends whole.
    code.open("if (tile.first_k == 0)");
    code.line("Task addend = addend_of(tile, $, reinterpret_cast<PackedBlock*>(scratch + $));",
              number("k", addend.k_extent), number("last_packed", scratch.take(kScratchHeaderBytes)));
    code.line("addend.a = $;", printer.address(addend.a.buffer, addend.a.address));
    for (int part = 0; part < stage.parts(); ++part)
      code.line("addend.b[$] = $;", part, printer.address(addend.b[part].buffer, addend.b[part].address));
    for (const auto& [field, value] : stride_fields(addend.a, addend.b[0]))
      code.line("addend.$ = $;", field, number(field, value));
    code.line("addend.block_k = $;", number("block_k", own.block_k));
    code.line("addend.packed_a = scratch + $, addend.packed_b = scratch + $;",
              number("packed_a", scratch.take(own.packed_a_bytes(dtype))),
              number("packed_b", scratch.take(own.packed_bytes(dtype))));
    code.line("mainloop(addend);\ntile.adds = true;");
    code.close();
  }
}

}  // namespace postlude::codegen::cpu
