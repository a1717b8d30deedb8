#include <utility>

#include "targets/cuda/emit/decoding/factors.hpp"
#include "targets/cuda/emit/decoding/packed_loads.hpp"
#include "targets/cuda/emit/decoding/pairs.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

class DecoderEmitter {
 public:
  DecoderEmitter(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                 const Schedule& schedule)
      : code_(code),
        printer_(printer),
        lowering_(lowering),
        stage_(stage),
        schedule_(schedule),
        tiling_(schedule.tiling),
        decoder_(*schedule.decoder),
        values_(32 * tiling_.warps) {
    const std::string column = fill_in("warp * $ + place", tiling_.warp_columns());
    const std::string locate = locate_column(printer, column);
    for (int index = 0; index < stage.parts(); ++index) {
      const DecodedPart& part = decoder_.parts[index];
      FactorEmitter emitter(code, printer, lowering, stage.b[index], tiling_, text_of("part", index), locate);
      emitter.block_address = [this, &part, column](const FactorTable& table) {
        return staged_block(
            decoder_.boxes[part.boxes], text_of("entry.k * ", table.k_run), fill_in("($) / Config::kWidth", column),
            fill_in("$ + ($) % Config::kWidth * $", part.first_column, column, decoder_.boxes[part.boxes].column_step));
      };
      factors_.add(std::move(emitter), part.factor_tables());
    }
  }

  void emit() {
    const Code decoding = decode_stage();
    code_.open("struct Decoder");
    values_.emit_members(code_, "Decoder");
    emit_units();
    factors_.emit(code_, [&] {
      for (const LookUp& table : decoder_.look_ups) emit_look_up(table);
    });
    code_.open("template <class Multiplier> FN void decode(u32 stage, int warp, Multiplier& multiplier) const");
    code_.line("const u32 packed = shared_address(stage), factors = shared_address(factor_tables_of(warp));\n$",
               decoding.text());
    code_.close();
    code_.close(";");
  }

 private:
  // A part may be decoded too small or too large by a power of two. Its unit is the factor that corrects its sums.
  void emit_units() {
    for (const LookUp& table : decoder_.look_ups) code_.line("f32 unit$ = 1;", table.offset);
    const auto unit = [&](const DecodedPart& part) {
      return text_of(part.shrinkage, part.look_up ? text_of(" * unit", decoder_.look_ups[*part.look_up].offset) : "");
    };
    code_.line("FN f32 unit_of(int part) const { const f32 units[] = {$}; return units[part]; }",
               join(decoder_.parts, ", ", unit));
  }

  void emit_look_up(const LookUp& table) {
    const Program& program = table.decoding->table;
    Printer printer(program, lowering_, printer_.parameters(), {}, text_of("table", table.offset, "_"));
    code_.open("");
    for (ValueId id = 0; id < program.value_count(); ++id)
      printer.define(code_, id, [&](ValueId value) { return access_element(printer, value); });
    code_.line("f32 value = 0;");
    for (int code = 0; code < length(program.stores); ++code)
      code_.line("if (lane() == $) value = $;", code, Printer::name(program.stores[code].value));
    if (table.is_normalised) code_.line("unit$ = normalise(value);", table.offset);
    if (table.shrinkage != 1) code_.line("value *= 1.0F / $;", table.shrinkage);
    code_.line("fill_look_up<$, $, $>($, warp, value);", table.decoding->bits, table.has_floats, table.high_first,
               schedule_.look_ups_at() + table.offset);
    code_.close();
  }

  // Each batch's reads of shared memory are printed before the previous batch's arithmetic, which hides their latency.
  Code decode_stage() {
    const int slices = tiling_.batch_slices();
    const int mma_tiles = tiling_.columns() / (16 * tiling_.warps);
    Code whole;
    Code waiting;
    for (int first = 0; first < tiling_.depth() / 16; first += slices) {
      Code batch;
      std::string scalings;
      batch.open("const Fragments batch$ =", first / slices);
      for (int i = 0; i < slices * mma_tiles * 4; ++i) {
        const int r = i / 4 % mma_tiles * 2 + i % 2;
        const int chunk = 2 * (first + i / 4 / mma_tiles) + i / 2 % 2;
        const DecodedPair pair = decode_pair(whole, values_, schedule_, stage_.operand_dtype, r, chunk);
        batch.line("$,", pair.value);
        if (pair.scale_of_sums) scalings += fill_in("\nmultiplier.add_scaled($, $);", r, *pair.scale_of_sums);
      }
      batch.close(";");
      batch.line("multiplier.multiply($, batch$);$", first, first / slices, scalings);
      whole.append(std::exchange(waiting, batch).text());
    }
    whole.append(waiting.text());
    return whole;
  }

  Code& code_;
  Printer& printer_;
  const Lowering& lowering_;
  const ProductStage& stage_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  const Decoder& decoder_;
  ThreadValues values_;
  FactorEmitters factors_;
};

}  // namespace

void emit_decoder(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                  const Schedule& schedule) {
  DecoderEmitter(code, printer, lowering, stage, schedule).emit();
}

}  // namespace postlude::codegen::cuda
