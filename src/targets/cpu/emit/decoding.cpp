#include "targets/cpu/emit/decoding.hpp"

#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kTableSize = 16;  // of `Weight::table`

std::string_view truth(bool value) { return value ? "true" : "false"; }

std::string_view name_of(Encoding encoding) {
  return std::array{"unsigned_integer", "signed_integer", "e4m3", "e5m2", "table"}.at(static_cast<int>(encoding));
}

}  // namespace

void emit_decoder(Code& source, const Decoder& decoder) {
  const UnitLayout& unit = decoder.unit;
  source.include("targets/cpu/kernel/decoding/encoding.hpp");
  source.line("constexpr Encoding kEncoding = Encoding::$;", name_of(decoder.encoding));
  source.line("constexpr bool kLanesAlongK = $, kTableHasSignBit = $;", truth(decoder.is_along_k()),
              truth(decoder.table_has_sign_bit));
  source.line("constexpr int kFieldBits = $, kWordBytes = $, kWindowWords = $, kUnitBytes = $;", decoder.bits,
              unit.word_bytes, unit.window_words, unit.bytes);
  source.line("constexpr i64 kOffsets[] = {$}, kRowOffsets[] = {$};", join(decoder.offsets), join(decoder.row_offsets));
  source.line("constexpr i32 kOrder[] = {$};", join(unit.order));
  source.line("constexpr i64 kWindowStarts[] = {$};", join(unit.window_starts));
  source.line("constexpr int kFieldStarts[] = {$};", join(unit.field_starts));
  source.line("constexpr i64 kRun = $, kRowRun = $;", decoder.run, decoder.row_run);
  source.line("constexpr bool kHasOffset = $, kHasScale = $, kHasBias = $, kHasWholeOffset = $;",
              truth(decoder.has_offset), truth(decoder.has_scale), truth(decoder.has_bias),
              truth(decoder.has_whole_offset));
  source.line("constexpr f32 kConstantOffset = $;",
              decoder.constant_offset ? text_of(*decoder.constant_offset) : "-0.0F");
  const InlineScale scale = decoder.inline_scale.value_or(InlineScale{DType::Float32});
  source.line("constexpr bool kHasInlineScale = $;", truth(decoder.inline_scale.has_value()));
  source.line("using InlineScale = $;\nconstexpr i64 kInlineScaleByte = $;", type_name(scale.dtype), scale.byte);
}

int WeightEmitter::first_reader(int part) const {
  return static_cast<int>(std::ranges::find(stage_.b, stage_.b[part].decoding, &Operand::decoding) - stage_.b.begin());
}

void WeightEmitter::emit_functions(Code& code) {
  for (int part = 0; part < stage_.parts(); ++part) {
    if (first_reader(part) != part) continue;
    if (const Decoder& decoder = choice_.parts[part].decoder; decoder.has_factors())
      emit_factors(code, text_of("factors", part), lowering_, *stage_.b[part].decoding, decoder, parameters_);
    emit_description(code, part);
  }
}

// `line` counts the columns of all of the weight's matrices.
void WeightEmitter::emit_description(Code& code, int part) {
  const Decoding& decoding = *stage_.b[part].decoding;
  const Decoder& decoder = choice_.parts[part].decoder;
  const std::string name = text_of("weight", part);
  const auto number = [&](std::string_view field, const Size& value) {
    return parameters_.add_integer(text_of(name, "_", field), value);
  };
  code.open("static void describe_$(Weight& weight, const Parameters& p, char* scratch, i64 line)", name);
  code.line("weight.first_column = take_digit(line, $);", number("columns", decoding.extent(Coordinate::Line)));
  code.line("weight.matrix = line;");
  code.line("weight.fields = $ + weight.matrix * $;",
            parameters_.add_argument(name, "const u8*", decoding.buffer, floor_div(decoding.origin, 8)),
            number("matrix_bytes", decoding.along(Coordinate::Matrix).stride / 8));
  code.line("weight.period_bytes = $;", number("period_bytes", decoding.along(decoder.lane_coordinate).stride / 8));
  code.line("weight.row_period_bytes = $;",
            number("row_period_bytes", decoding.along(decoder.row_coordinate()).stride / 8));
  code.line("weight.positions = $;", number("positions", decoding.extent(decoder.lane_coordinate)));
  if (decoder.has_factors()) code.line("weight.compute_factors = factors$;", part);
  if (const Program& table = decoding.table; decoding.encoding == Encoding::Table) {
    Printer printer(table, lowering_, parameters_, {}, name + "_table_");
    for (ValueId id = 0; id < table.value_count(); ++id)
      printer.define(code, id, [&](ValueId value) { return access_lanes(printer, value, std::nullopt); });
    for (int i = 0; i < kTableSize; ++i)
      code.line("weight.table[$] = $[0];", i, Printer::name(table.stores[i % length(table.stores)].value));
  }
  code.close("\n");
}

void WeightEmitter::emit_weights(Code& code, Printer& printer) const {
  for (int part = 0; part < stage_.parts(); ++part) {
    code.line("describe_weight$(tile.weights[$], p, scratch, $);", first_reader(part), part,
              printer.position(stage_.b[part].address));
  }
}

}  // namespace postlude::codegen::cpu
