#include <array>

#include "targets/cuda/emit/decoding/packed_loads.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

// wgmma names each register of its result, so its text depends on the tile's width.
void emit_wgmma(Code& code, const Printer& printer, const ProductStage& stage, const Tiling& tiling,
                const OperandForm& form) {
  const int count = tiling.wgmma_columns(stage.operand_dtype) / 2;
  const bool integer = stage.operand_dtype == DType::Int8;
  std::vector<std::string> places;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    places.push_back(text_of("%", i));
    operands.push_back(fill_in("\"+$\"(d[$])", integer ? "r" : "f", i));
  }
  const std::string_view type = integer                                 ? "s8"
                                : stage.operand_dtype == DType::Float32 ? "tf32"
                                                                        : type_name(stage.operand_dtype);
  if (tiling.decodes()) {
    code.open("FN void wgmma(Sum (&d)[$], const u32 (&a)[4], u64 b)", count);
    code.line(R"(asm volatile("wgmma.mma_async.sync.aligned.m64n$k16.f32.$.$ ")", 2 * count, type, type);
    code.line(R"(             "{$}, {%$,%$,%$,%$}, %$, 1, 1, 1, 0;")", join(places, ","), count, count + 1, count + 2,
              count + 3, count + 4);
    code.line(R"(             : $ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));)", join(operands, ","));
    return code.close();
  }
  std::string flags = integer ? "" : ", 1, 1";
  std::array transposed = {!form.k_major_a, !form.k_major_b};
  std::array types = {type, is_float8(stage.operand_dtype) ? printer.stored_type(stage.b[0].buffer) : type};
  if (tiling.swapped) std::ranges::reverse(transposed), std::ranges::reverse(types);
  if (bytes_of(stage.operand_dtype) == 2) flags += fill_in(", $, $", transposed[0], transposed[1]);
  code.open("FN void wgmma(Sum (&d)[$], u64 a, u64 b, int add)", count);
  code.line(R"(asm volatile("{.reg .pred p; setp.ne.b32 p, %$, 0; wgmma.mma_async.sync.aligned.m64n$k$.$.$.$ ")",
            count + 2, 2 * count, 32 / bytes_of(stage.operand_dtype), integer ? "s32" : "f32", types[0], types[1]);
  code.line(R"(             "{$}, %$, %$, p$;}")", join(places, ","), count, count + 1, flags);
  code.line(R"(             : $ : "l"(a), "l"(b), "r"(add));)", join(operands, ","));
  code.close();
}

// Prints the step at which each accumulator's range of K ends. It must follow the addends' loads, since they add the
// parameters that it reads.
void emit_accumulator_steps(Code& code, const ProductStage& stage) {
  code.open("FN int end_step_of(const Parameters& p, int accumulator)");
  for (int i = 0; i < length(stage.addends); ++i) {
    if (stage.starts_accumulator(i))
      code.line("if (accumulator < $) return p.addend$_start / Config::kKBlocks;", stage.addends[i].accumulator, i);
  }
  code.line("return p.steps;");
  code.close();
}

// Prints the function that fills one K block of a stage: A, then B as [tile][part][group][column].
class OperandEmitter {
 public:
  OperandEmitter(Code& code, Printer& printer, const ProductStage& stage, const ProductSchedule& chosen)
      : code_(code),
        printer_(printer),
        stage_(stage),
        tiling_(chosen.schedule.tiling),
        addend_loads_(chosen.addend_loads) {}

  void emit_tma_loads(const std::vector<OperandLoad>& loads, const std::vector<PackedBoxes>& packed) {
    code_.open(
        "template <class Copier> FN void for_each_packed_box(const Parameters& p, const Tile& tile, int step, const "
        "Copier& copier)");
    for (const PackedBoxes& boxes : packed) {
      std::vector<std::string> maps(boxes.phases);
      std::ranges::transform(boxes.descriptors, maps.begin(),
                             [&](const CopyDescriptor& each) { return add_map(each); });
      emit_packed_tma_loads(code_, printer_, boxes, tiling_, maps);
    }
    code_.close();
    open_function("template <class Copier> FN void for_each_box", "const Copier& copier");
    emit_addends([&](const OperandLoad& load) { emit_tma_load(load); });
    begin_block(stage_.k_groups.has_value());
    for (const OperandLoad& load : loads) load.operand.gather ? skip(load) : emit_tma_load(load);
    code_.close();
    code_.line("FN int lines_loaded(const Parameters& p, const Tile& tile) { return $; }",
               join(loads, " + ",
                    [&](const OperandLoad& load) { return text_of(groups_of(load), " * ", lines_loaded(load)); }));
    code_.open("FN void prefetch_maps(const Parameters& p)");
    const bool has_ranges = printer_.parameters().is_nested();
    if (has_ranges)
      code_.open("UNROLL for (Tile tile; tile.range < sizeof p.operands / sizeof p.operands[0]; ++tile.range)");
    for (const std::string& map : maps_) code_.line("prefetch_map($);", map);
    if (has_ranges) code_.close();
    code_.close();
  }

  void emit_block_copies(const std::vector<OperandLoad>& loads, const std::vector<PackedBoxes>& packed) {
    open_function("FN void load_k_block", "u32 stage");
    emit_addends([&](const OperandLoad& load) { for_each_box(load, [&] { emit_block_copy(load); }); });
    begin_block();
    for (const OperandLoad& load : loads)
      load.operand.gather ? skip(load) : for_each_box(load, [&] { emit_block_copy(load); });
    code_.close();
    code_.open("FN void load_packed(const Parameters& p, const Tile& tile, int step, u32 stage)");
    for (int i = 0; i < length(packed); ++i)
      emit_packed_copies(code_, printer_, packed[i], tiling_, text_of("packed", i));
    code_.close();
  }

  // Prints `struct Gathers`, which copies the operands that the functions above leave out.
  void emit_gathers(const Lowering& lowering, const std::vector<OperandLoad>& loads) {
    std::vector<std::string> members;
    std::string declarations;
    for (const auto& [operand, name] : {std::pair{&stage_.a, "a"}, {stage_.b.data(), "b"}}) {
      if (!operand->gather) continue;
      emit_row_index(code_, printer_, lowering, *operand, tiling_, text_of("index_of_", name));
      declarations += fill_in("$<index_of_$> $;\n", operand->gather->is_along_k ? "GatheredAlongK" : "GatheredLines",
                              name, members.emplace_back(name));
    }
    code_.open("struct Gathers");
    code_.line("$", declarations);
    for (const char* function : {"start", "advance"}) {
      code_.open("FN void $(const Parameters& p, const Tile& tile, int block)", function);
      for (const std::string& member : members) code_.line("$.$(p, tile, block);", member, function);
      code_.close();
    }
    open_function("FN void copy", "u32 stage");
    begin_block();
    for (const OperandLoad& load : loads)
      load.operand.gather ? for_each_box(load, [&] { emit_gather(load); }) : skip(load);
    code_.close();
    code_.close(";");
  }

 private:
  void open_function(std::string_view head, std::string_view last_parameter) {
    code_.open("$(const Parameters& p, const Tile& tile, int block, $)", head, last_parameter);
  }

  // In a sum of products, the later products' K blocks follow the first one's, and fill the same places in a stage.
  void emit_addends(const std::function<void(const OperandLoad&)>& emit_load) {
    const Sizes starts = addend_starts(stage_, tiling_.k_blocks);
    ParameterBlock& parameters = printer_.parameters();
    for (int i = length(starts) - 1; i >= 0; --i) {
      const std::string start = parameters.add_count(text_of("addend", i, "_start"), starts[i]);
      k_extent_ = parameters.add_count(text_of("addend", i, "_k"), stage_.addends[i].k_extent);
      code_.open("if (block >= $)", start);
      code_.line("block -= $;", start);
      begin_block();
      std::ranges::for_each(addend_loads_[i], emit_load);
      code_.line("return;");
      code_.close();
    }
    k_extent_ = "p.k";
  }

  void begin_block(bool has_k_start = false) {
    code_.line(has_k_start
                   ? "const int k_start = max(k_of(tile, block), tile.first_k), k = k_of(tile, block) - k_start;"
                   : "const int k = k_of(tile, block);");
    offset_ = 0;
  }

  int groups_of(const OperandLoad& load) const { return load.axis == kRow ? 1 : tiling_.groups; }
  void skip(const OperandLoad& load) { offset_ += groups_of(load) * load.lines * kLineBytes; }

  // Calls `emit_copy` in a scope that has each box's coordinates, with `offset_` at the box's place in the K block.
  void for_each_box(const OperandLoad& load, const std::function<void()>& emit_copy) {
    const std::string& coordinate = printer_.coordinate(load.axis);
    for (int group = 0; group < groups_of(load); ++group) {
      for (int first = 0; first < load.lines; first += load.box_lines, offset_ += load.box_lines * kLineBytes) {
        code_.open("");
        code_.line("const int $ = $ * tile.$ + $, group = tile.group + $;", coordinate, load.parts, coordinate,
                   load.parts * load.first_line + first, group);
        emit_copy();
        code_.close();
      }
    }
  }

  // How many of the stage's rows or columns there are from a box's corner on.
  std::string lines_left(const OperandLoad& load) {
    return fill_in("$ * int($) - $", load.parts, printer_.extent(load.axis), printer_.coordinate(load.axis));
  }

  std::string lines_loaded(const OperandLoad& load) {
    if (!load.skips_boxes) return text_of(load.operand.gather ? 0 : load.lines);
    const std::string inside = fill_in("max(0, min($ * (int($) - tile.$), $))", load.parts, printer_.extent(load.axis),
                                       printer_.coordinate(load.axis), load.lines);
    return load.last_box ? inside : fill_in("(($ + $) & -$)", inside, load.box_lines - 1, load.box_lines);
  }

  // All ranges of columns have the same A, so they share its tensor maps. Each has its own for B.
  std::string add_map(const CopyDescriptor& descriptor, Axis axis = kColumn) {
    ParameterBlock& parameters = printer_.parameters();
    const std::string name = text_of("operand", maps_.size());
    return maps_.emplace_back(axis == kRow ? parameters.add_shared_tensor_map(name, descriptor)
                                           : parameters.add_tensor_map(name, descriptor));
  }

  void emit_tma_load(const OperandLoad& load) {
    std::string map = add_map(load.descriptor, load.axis);
    const std::string left = load.skips_boxes ? lines_left(load) : "";
    if (load.last_box) map = fill_in("$ < $ ? $ : $", left, load.box_lines, add_map(*load.last_box, load.axis), map);
    for_each_box(load, [&] {
      code_.line("$copier.copy($, block + $, $, $, $);", load.skips_boxes ? fill_in("if ($ > 0) ", left) : "",
                 load.axis == kColumn ? "true" : "false", box_count_++, offset_, map,
                 corner_of(printer_, load.descriptor));
    });
  }

  // How many elements a block's own copy may read along an axis, from a box's corner on. It writes zeros after them.
  std::string readable(const OperandLoad& load, Axis axis) {
    const Operand& operand = load.operand;
    const auto stored = operand.stored_extents.find(axis);
    if (stored == operand.stored_extents.end())
      return axis != kAxisK ? lines_left(load) : stage_.k_groups ? "tile.end_k - k" : k_extent_ + " - k";
    return fill_in("$ - $", printer_.parameters().add_count(text_of("stored", stored_count_++), stored->second),
                   axis == kAxisK ? "k" : printer_.coordinate(axis));
  }

  Affine address_of(const OperandLoad& load) const {
    return operand_copy(load.operand, {}, stage_.operand_dtype).address;
  }

  std::string corner_address(const OperandLoad& load) {
    const std::string at_zero = printer_.address(load.operand.buffer, address_of(load), {kAxisK});
    return fill_in("$ + k * i64($)", at_zero, printer_.stride(load.operand.buffer, address_of(load), kAxisK));
  }

  void emit_gather(const OperandLoad& load) {
    const std::string corner = corner_address(load);
    code_.line("$.copy(stage + $, $, group < $ ? $ : 0);", load.axis == kRow ? "a" : "b", offset_, corner,
               printer_.extent(kGroup), readable(load, load.descriptor.dimensions[0].axis));
  }

  void emit_block_copy(const OperandLoad& load) {
    const CopyDescriptor::Dimension& lines = load.descriptor.dimensions[1];
    const std::string corner = corner_address(load);
    code_.line("$<$>(stage + $, $, $, group < $ ? $ : 0, $);",
               load.intrinsic == Intrinsic::AsyncCopy ? "copy_async" : "copy_elements", lines.box, offset_, corner,
               printer_.stride(load.operand.buffer, address_of(load), lines.axis), printer_.extent(kGroup),
               readable(load, lines.axis), readable(load, load.descriptor.dimensions[0].axis));
  }

  Code& code_;
  Printer& printer_;
  const ProductStage& stage_;
  const Tiling& tiling_;
  const std::vector<std::vector<OperandLoad>>& addend_loads_;
  std::string k_extent_ = "p.k";  // of the operands whose loads are being printed
  std::vector<std::string> maps_;
  int offset_ = 0;
  int stored_count_ = 0;
  int box_count_ = 0;
};

}  // namespace

void emit_operands(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                   const ProductSchedule& chosen) {
  const Tiling& tiling = chosen.schedule.tiling;
  if (tiling.architecture->mma == Mma::Wgmma) emit_wgmma(code, printer, stage, tiling, chosen.form);
  OperandEmitter emitter(code, printer, stage, chosen);
  const std::vector<PackedBoxes> packed = chosen.schedule.decoder.value_or(Decoder{}).boxes;
  if (tiling.architecture->has_tma) {
    emitter.emit_tma_loads(chosen.operand_loads, packed);
  } else {
    emitter.emit_block_copies(chosen.operand_loads, packed);
  }
  emitter.emit_gathers(lowering, chosen.operand_loads);
  emit_accumulator_steps(code, stage);
}

}  // namespace postlude::codegen::cuda
