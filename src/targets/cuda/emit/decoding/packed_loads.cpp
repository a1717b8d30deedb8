#include "targets/cuda/emit/decoding/packed_loads.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

// Calls `emit_copy(offset)` in a scope that has the box's corner: `byte` of line `line` of matrix `matrix`.
void for_each_box(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                  const std::function<void(int)>& emit_copy) {
  const Decoding& decoding = *boxes.decoding;
  const std::string k_units = text_of("step * ", tiling.depth() / decoding.along(Coordinate::K).period());
  const std::string column_units =
      fill_in("int(u32($) / $)", printer.line_of(decoding.buffer, decoding.line_in(boxes.address)),
              decoding.along(Coordinate::Line).period());
  for (int box = 0; box < boxes.groups * boxes.boxes_across; ++box) {
    code.open("");
    // Groups past the last are clamped to it, since their addresses could be another part's, or overflow an int.
    code.line("const int column = tile.column, group = min(tile.group + $, int($) - 1);", box / boxes.boxes_across,
              printer.extent(kGroup));
    code.line("const int byte = $ * $ + $, line = $, matrix = $;", boxes.k_major ? k_units : column_units,
              boxes.along_lines().stride / 8, box % boxes.boxes_across * boxes.line_bytes,
              boxes.k_major ? column_units : k_units, printer.position(decoding.matrix_in(boxes.address)));
    emit_copy(boxes.offset + box * boxes.phases * boxes.box_bytes());
    code.close();
  }
}

}  // namespace

void emit_packed_tma_loads(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                           const std::vector<std::string>& maps) {
  for_each_box(code, printer, boxes, tiling, [&](int offset) {
    for (int phase = 0; phase < boxes.phases; ++phase) {
      const CopyDescriptor& descriptor = boxes.descriptors[phase];
      code.line("copier.copy(true, 0, $, $, {byte / $, line / $$});", offset + phase * boxes.box_bytes(), maps[phase],
                descriptor.element_bytes(), boxes.phases, descriptor.dimensions.size() > 2 ? ", matrix" : "");
    }
  });
}

void emit_packed_copies(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                        const std::string& name) {
  ParameterBlock& parameters = printer.parameters();
  const CopyDescriptor& descriptor = boxes.descriptors[0];
  const int64_t size = descriptor.element_bytes();
  const std::string origin = parameters.add_argument(name, "const u8*", descriptor.buffer, descriptor.offset * size);
  const std::string bytes = parameters.add_count(name + "_bytes", descriptor.dimensions[0].extent * size);
  const std::string lines = parameters.add_count(name + "_lines", descriptor.dimensions[1].extent);
  const std::string pitch = parameters.add_integer(name + "_pitch", descriptor.dimensions[1].stride * size);
  const std::string matrix_pitch =
      parameters.add_integer(name + "_matrix_pitch", boxes.decoding->along(Coordinate::Matrix).stride / 8);
  const bool is_async = boxes.intrinsic == Intrinsic::AsyncCopy || boxes.alignment < ir::kFullAlignment;
  for_each_box(code, printer, boxes, tiling, [&](int offset) {
    code.line("copy_packed<$, $, $, $, $, $>(stage + $, $ + matrix * $ + line * $ + byte, $, $ - line, $ - byte);",
              boxes.lines, boxes.line_bytes, boxes.pitch(), boxes.is_swizzled(), boxes.alignment, is_async, offset,
              origin, matrix_pitch, pitch, pitch, lines, bytes);
  });
}

std::string staged_block(const PackedBoxes& boxes, const std::string& k, const std::string& group,
                         const std::string& column) {
  const std::string line = text_of("(", boxes.k_major ? column : k, ")");
  const std::string phase = fill_in("$ % $", line, boxes.phases);
  return fill_in("stage + $ + ($ * $ + $) * $ + $ / $ * $ + $ * $ % 16 + ($) / $ * $", boxes.offset, group,
                 boxes.phases, phase, boxes.box_bytes(), line, boxes.phases, boxes.pitch(), phase, boxes.misalignment,
                 boxes.k_major ? k : column, boxes.along_lines().period(), boxes.along_lines().stride / 8);
}

}  // namespace postlude::codegen::cuda
