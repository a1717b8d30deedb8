#include <array>

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kFewRows = 64;  // that one tile holds, so that each element of B is read once

// wgmma names each register of its result, so its text depends on the tile's width.
void emit_wgmma(Code& code, const ProductStage& stage, const Tiling& tiling, const OperandForm& form) {
  const int count = (tiling.swapped ? tiling.loaded_rows : tiling.columns()) / 2;
  const bool integer = stage.operand_dtype == DType::Int8;
  std::vector<std::string> places;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    places.push_back(text_of("%", i));
    operands.push_back(fill_in("\"+$\"(d[$])", integer ? "r" : "f", i));
  }
  const std::string_view type = integer ? "s8" : type_name(stage.operand_dtype);
  std::string flags = integer ? "" : ", 1, 1";
  std::array transposed = {!form.depth_major_a, !form.depth_major_b};
  if (tiling.swapped) std::ranges::reverse(transposed);
  if (bytes_of(stage.operand_dtype) == 2) flags += fill_in(", $, $", transposed[0], transposed[1]);
  code.open("FN void wgmma(Sum (&d)[$], u64 a, u64 b, int add)", count);
  code.line(R"(asm volatile("{.reg .pred p; setp.ne.b32 p, %$, 0; wgmma.mma_async.sync.aligned.m64n$k$.$.$.$ ")",
            count + 2, 2 * count, 32 / bytes_of(stage.operand_dtype), integer ? "s32" : "f32", type, type);
  code.line(R"(             "{$}, %$, %$, p$;}")", join(places, ","), count, count + 1, flags);
  code.line(R"(             : $ : "l"(a), "l"(b), "r"(add));)", join(operands, ","));
  code.close();
}

// Prints `load_operands`, which fills one block of a stage: A, then B as [tile][part][group][column].
class OperandEmitter {
 public:
  OperandEmitter(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                 const Tiling& tiling, const Settings& settings)
      : code_(code), printer_(printer), lowering_(lowering), stage_(stage), tiling_(tiling), settings_(settings) {}

  std::vector<Transfer> emit(const OperandForm& form) {
    code_.open("FN void load_operands(const Parameters& p, const Tile& tile, int block, u32 stage$)",
               tiling_.hopper() ? ", Barrier done, int rank" : "");
    code_.line("const int k = block * $;", kLineBytes / bytes_of(stage_.operand_dtype));
    emit_boxes(stage_.a, kRow, form.depth_major_a);
    for (int tile = 0; tile < tiling_.across; ++tile) {
      for (const Operand& part : stage_.b) emit_boxes(part, kColumn, form.depth_major_b, tile * tiling_.width);
    }
    code_.close();
    if (tiling_.hopper()) {
      code_.line("FN int lines_loaded(const Parameters& p, const Tile& tile) { return $ + kParts * kGroups * $; }",
                 lines_loaded(kRow, form.depth_major_a), lines_loaded(kColumn, form.depth_major_b));
      code_.open("FN void prefetch_maps(const Parameters& p)");
      for (const std::string& map : maps_) code_.line("prefetch_map($);", map);
      code_.close();
    }
    return transfers_;
  }

 private:
  bool is_shared(Axis axis) const { return tiling_.pairing == (axis == kRow ? Pairing::Abreast : Pairing::Stacked); }
  int span(Axis axis) const { return axis == kRow ? tiling_.loaded_rows : tiling_.width; }

  // TMA is several times slower at filling lines with zeros than at loading them, so an operand's last lines come in a
  // box of their own size. What the rest of the tile then holds reaches only sums that are never used.
  bool has_last_box(Axis axis, bool depth_major) const {
    return depth_major &&
           (axis == kRow ? !stage_.ends : stage_.extent(kColumn) % (tiling_.width * tiling_.abreast()) != 0);
  }

  std::string lines_loaded(Axis axis, bool depth_major) {
    if (!has_last_box(axis, depth_major)) return text_of(span(axis));
    return fill_in("max(0, min(int($) - tile.$, $))", printer_.extent(axis), printer_.coordinate(axis), span(axis));
  }

  std::string add_map(const CopyDescriptor& descriptor) {
    return maps_.emplace_back(printer_.parameters().add_tensor_map(text_of("operand", maps_.size()), descriptor));
  }

  void emit_boxes(const Operand& operand, Axis axis, bool depth_major, int start = 0) {
    // Each block of a pair fetches half of what they share, which then arrives sooner.
    const bool halved = is_shared(axis) && (axis == kRow || tiling_.parts * tiling_.groups % 2 == 1);
    const int lines = depth_major ? span(axis) / (halved ? 2 : 1) : 64;
    const CopyDescriptor descriptor = operand_descriptor(lowering_, stage_, operand, axis, lines, depth_major);
    const Intrinsic intrinsic =
        choose_intrinsic(descriptor, {tiling_.hopper() ? Intrinsic::TmaLoad : Intrinsic::AsyncCopy}, settings_);
    if (start == 0) transfers_.push_back({descriptor, name_of(intrinsic)});
    std::string map = tiling_.hopper() ? add_map(descriptor) : "";
    std::string guard;
    if (tiling_.hopper() && has_last_box(axis, depth_major)) {
      const int last_lines = static_cast<int>((stage_.extent(axis) - 1) % lines) + 1;
      const std::string left = fill_in("int($) - $", printer_.extent(axis), printer_.coordinate(axis));
      map = fill_in("$ < $ ? $ : $", left, lines,
                    add_map(operand_descriptor(lowering_, stage_, operand, axis, last_lines, true)), map);
      guard = fill_in("if ($ > 0) ", left);
    }
    for (int group = 0; group < (axis == kRow ? 1 : tiling_.groups); ++group) {
      for (int first = 0; first < span(axis); first += lines, offset_ += lines * kLineBytes) {
        code_.open("");
        code_.line("const int $ = tile.$ + $, group = tile.group + $;", printer_.coordinate(axis),
                   printer_.coordinate(axis), start + first, group);
        if (tiling_.hopper()) {
          code_.line("$$(stage + $, $, $, done);", guard, bulk_copy(axis), offset_, map,
                     corner_of(printer_, descriptor));
        } else {
          emit_block_copy(operand, descriptor, intrinsic);
        }
        code_.close();
      }
    }
  }

  std::string bulk_copy(Axis axis) {
    if (is_shared(axis)) return fill_in("if ((block + $) % 2 == rank) tma_multicast", shared_boxes_++);
    const bool once = axis == kColumn && stage_.extent(kRow) * stage_.batch_count() <= kFewRows;
    return once ? "tma_load_once" : "tma_load";
  }

  void emit_block_copy(const Operand& operand, const CopyDescriptor& descriptor, Intrinsic intrinsic) {
    const Affine address = operand_copy(operand, {}, stage_.operand_dtype).address;
    const auto remaining = [&](Axis axis) {
      return axis == kAxisK ? "p.depth - k" : fill_in("int($) - $", printer_.extent(axis), printer_.coordinate(axis));
    };
    const CopyDescriptor::Dimension& lines = descriptor.dimensions[1];
    const std::string corner = fill_in("$ + k * i64($)", printer_.address(operand.buffer, address, {kAxisK}),
                                       printer_.stride(operand.buffer, address, kAxisK));
    code_.line("$<$>(stage + $, $, $, group < $ ? $ : 0, $);",
               intrinsic == Intrinsic::AsyncCopy ? "copy_async" : "copy_elements", lines.box, offset_, corner,
               printer_.stride(operand.buffer, address, lines.axis), printer_.extent(kGroup), remaining(lines.axis),
               remaining(descriptor.dimensions[0].axis));
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const ProductStage& stage_;
  const Tiling& tiling_;
  const Settings& settings_;
  std::vector<Transfer> transfers_;
  std::vector<std::string> maps_;
  int offset_ = 0;
  int shared_boxes_ = 0;
};

}  // namespace

std::vector<Transfer> emit_operands(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                                    const Tiling& tiling, const OperandForm& form, const Settings& settings) {
  if (tiling.hopper()) emit_wgmma(code, stage, tiling, form);
  return OperandEmitter(code, printer, lowering, stage, tiling, settings).emit(form);
}

}  // namespace postlude::codegen::cuda
