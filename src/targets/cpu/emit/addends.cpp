#include "targets/cpu/emit/addends.hpp"

namespace postlude::codegen::cpu {

using namespace lowering;

// Where a tile's K is split, its slices share out each addend's K too, in multiples of this.
constexpr int64_t kSliceUnit = 256;

void emit_addends(Code& code, Printer& printer, const ProductStage& stage, const Blocking& blocking,
                  ScratchLayout& scratch) {
  const DType dtype = stage.operand_dtype;
  const int unit = blocking.method.lanes * blocking.method.k_per_word(dtype);
  code.line("tile.adds = $;", !stage.addends.empty() && !stage.starts_accumulator(0) ? "true" : "false");
  for (int i = 0; i < length(stage.addends); ++i) {
    const Addend& addend = stage.addends[i];
    const auto number = [&](const std::string& name, const Size& value) {
      return printer.parameters().add_integer(text_of("addend", i, "_", name), value);
    };
    const bool is_sliced = blocking.slices > 1;
    Blocking own = blocking;
    own.slice_k = is_sliced ? round_up(ceil_div(addend.k_extent, blocking.slices), kSliceUnit) : addend.k_extent;
    own.block_k =
        min(own.slice_k,
            round_up(blocking.is_steady ? steady_block_k(own.slice_k, blocking.method) : blocking.block_k, unit));

    code.open("");
    const std::string slice_k = number("slice_k", own.slice_k);
    code.line("const i64 first_k = $ * $;", is_sliced ? "tile.slices.own" : "0", slice_k);
    code.line("Task addend = addend_of(tile, $, clamped($ - first_k, $), reinterpret_cast<PackedBlock*>(scratch + $));",
              addend.accumulator, number("k", addend.k_extent), slice_k,
              number("last_packed", scratch.take(kScratchHeaderBytes)));
    code.line("addend.adds = $;", i > 0 && !stage.starts_accumulator(i) ? "true" : "false");
    for (const auto& [field, value] : stride_fields(addend.a, addend.b[0]))
      code.line("addend.$ = $;", field, number(field, value));
    code.line("addend.a = $ + first_k * addend.a_k_stride;", printer.address(addend.a.buffer, addend.a.address));
    for (int part = 0; part < stage.parts(); ++part)
      code.line("addend.b[$] = $ + first_k * addend.b_k_stride;", part,
                printer.address(addend.b[part].buffer, addend.b[part].address));
    code.line("addend.block_k = $;", number("block_k", own.block_k));
    code.line("addend.packed_a = scratch + $, addend.packed_b = scratch + $;",
              number("packed_a", scratch.take(own.packed_a_bytes(dtype))),
              number("packed_b", scratch.take(own.packed_bytes(dtype))));
    code.line("run_addend(addend, mainloop);");
    code.close();
  }
}

}  // namespace postlude::codegen::cpu
