#include "targets/cuda/emit/decoding/factors.hpp"

namespace postlude::codegen::cuda {

using namespace lowering;

void emit_block_scales(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                       const Schedule& schedule) {
  const BlockScales& scales = schedule.block_scales;
  FactorEmitters tables;
  if (scales.rows) {
    const std::string locate =
        fill_in("const int row = min(tile.row + int(place / 16 * Config::kMmaRows + place % 16), int($) - 1);",
                printer.extent(kRow));
    tables.add({code, printer, lowering, stage.block_scales[0], schedule.tiling, "a", locate}, {&*scales.rows});
  }
  for (int part = 0; part < length(scales.parts); ++part) {
    tables.add({code, printer, lowering, stage.block_scales[1 + part], schedule.tiling, text_of("part", part),
                locate_column(printer, "place")},
               {&scales.parts[part]});
  }
  code.open("struct Scales");
  tables.emit(code, [] {});
  code.close(";");
}

}  // namespace postlude::codegen::cuda
