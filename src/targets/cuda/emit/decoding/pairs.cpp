#include "targets/cuda/emit/decoding/pairs.hpp"

#include <array>
#include <cmath>

#include "targets/cuda/schedule/decoding/arithmetic.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;
using Word = std::uint32_t;

constexpr Word kHalves1024 = 0x64006400;  // as float16s

class PairEmitter {
 public:
  PairEmitter(Code& reads, ThreadValues& values, const Schedule& schedule, DType dtype, int r, int chunk)
      : reads_(reads),
        values_(values),
        schedule_(schedule),
        tiling_(schedule.tiling),
        dtype_(dtype),
        part_(schedule.decoder->parts[r / (tiling_.warp_columns() / 8)]),
        boxes_(schedule.decoder->boxes[part_.boxes]),
        decoding_(*boxes_.decoding),
        r_(r % (tiling_.warp_columns() / 8)),
        chunk_(chunk) {
    for (int thread = 0; thread < 32 * tiling_.warps; ++thread) {
      const int column = column_of(thread);
      const int line = part_.first_column + column % tiling_.width * boxes_.column_step;
      for (const int second : {0, 1})
        bits_.at(second).push_back(boxes_.bit_of(k_of(thread, second), column / tiling_.width, line));
    }
    for (const int second : {0, 1})
      words_.at(second) = values_.word(reads_, "packed", [&](int thread) { return bits_.at(second)[thread] / 8; });
  }

  std::string emit() {
    if (part_.in_floats) {
      const bool is_shrunk = is_integer() && dtype_ == DType::BFloat16;
      std::string pair = floats();
      if (is_shrunk || part_.offset) {
        pair = fill_in("multiply_add($, both($), $)", pair, is_shrunk ? kLeastShrinkage : 1,
                       part_.offset ? factor(*part_.offset) : "both(0)");
      }
      pair = fill_in("pack($)", scaled(pair));
      return part_.shrinkage == 1 ? pair : fill_in("multiply($, $)", pair, bits_of(1.0 / part_.shrinkage) * 0x10001);
    }
    const std::string pair = is_integer() ? integers(part_.offset) : decoding_.is_float8() ? halves() : looked_up();
    if (!part_.scale || part_.scale->form != FactorTable::Form::Split) return scaled(pair);
    const std::string rest = factor(*part_.scale, part_.scale->table_bytes());
    return fill_in("multiply_split($, $, $)", pair, factor(*part_.scale), rest);
  }

  // If scales multiply sums, and this pair is the last of its group of K, the scale for that group's sums.
  std::optional<std::string> scale_of_sums() {
    if (8 * (chunk_ + 1) % (part_.scales_sums ? part_.scale->k_run : tiling_.depth()) != 0) return std::nullopt;
    return part_.scales_sums ? factor(*part_.scale) + ".low" : "1";
  }

 private:
  bool is_integer() const { return has_integers(decoding_); }
  int column_of(int thread) const { return tiling_.decoded_column(thread, r_, !boxes_.k_major); }
  int k_of(int thread, int second) const { return cuda::k_of(schedule_.decoder->k_order, thread, chunk_, second); }
  Word byte_of(int thread, int second) const { return bits_.at(second)[thread] / 8 % 4; }
  Word shift_of(int thread, int second) const { return bits_.at(second)[thread] % 8; }

  // A number whose two fields, `width` bits apart, each come from one of the pair's shifts.
  template <class Field>
  std::string by_shifts(int width, Field field) {
    return values_.number(
        [&](int thread) { return field(shift_of(thread, 0), 0) | field(shift_of(thread, 1), 1) << width; });
  }

  Word bits_of(double value) const {
    std::uint16_t bits = 0;
    write_scalar(&bits, dtype_, Scalar::of_real(value));
    return bits;
  }

  // The pair's two bytes, as bytes `first` and `second` of a word. The others may be anything.
  std::string bytes(int first, int second) {
    const Word others = 0x4444 & ~(0xFU << 4 * first | 0xFU << 4 * second);
    const bool is_one_word = words_[0] == words_[1];
    const std::string selector = values_.number([&](int thread) {
      return others | byte_of(thread, 0) << 4 * first | (byte_of(thread, 1) + (is_one_word ? 0 : 4)) << 4 * second;
    });
    if (is_one_word && selector == text_of("0x", std::hex, others | first << 4 * first | second << 4 * second))
      return words_[0];
    return fill_in("permute($, $, $)", words_[0], is_one_word ? "0" : words_[1], selector);
  }

  Word field_mask() const { return (1U << decoding_.bits) - 1; }

  // The exact numbers, plus an offset if there is one.
  std::string integers(const std::optional<FactorTable>& offset) {
    const bool is_bfloat = dtype_ == DType::BFloat16;
    const Word excess = excess_of(decoding_);
    const std::string mask = by_shifts(16, [&](Word shift, int) { return field_mask() << shift; });
    const std::string flips =
        by_shifts(16, [&](Word shift, int) { return excess << shift | (is_bfloat ? 0 : kHalves1024 >> 16); });
    const int shrinkage = part_.in_floats ? kLeastShrinkage : part_.shrinkage;
    // The least subnormal bfloat16 is 2 to the power of -133.
    const double unit = is_bfloat ? std::ldexp(1, 133) / shrinkage : 1;
    const std::string multiplier = by_shifts(16, [&](Word shift, int) { return bits_of(unit / (1 << shift)); });
    std::string addend;
    if (offset) {
      addend = factor(*offset);
      if (!is_bfloat) addend = fill_in("multiply_add($, $, $)", kHalves1024 | 0x80008000, multiplier, addend);
    } else {
      addend = by_shifts(16, [&](Word shift, int) {
        return bits_of(is_bfloat ? -1.0 * excess / shrinkage : -1.0 * excess - (1024 >> shift));
      });
    }
    return fill_in("multiply_add(mask_and_flip($, $, $), $, $)", bytes(0, 2), mask, flips, multiplier, addend);
  }

  // Either kind of fp8, as float16s. An e5m2 is a float16's high byte.
  std::string halves() {
    if (decoding_.encoding == Encoding::E5M2) return fill_in("($ & 0xFF00FF00)", bytes(1, 3));
    return fill_in("e4m3_to_halves($)", bytes(0, 1));
  }

  std::string looked_up() {
    const LookUp& table = schedule_.decoder->look_ups[*part_.look_up];
    const std::string own = values_.number([&](int thread) {
      return schedule_.look_ups_at() + table.offset + (table.has_floats ? thread % 16 * 8 : thread % 32 * 4);
    });
    const char* const type = table.has_floats ? "Floats" : "u32";
    if (table.by_byte) {
      const std::string weights =
          values_.number([&](int thread) { return Word{kLineBytes} << 8 * byte_of(thread, 0); });
      return fill_in("look_up_byte<$>($, $, $)", type, words_[0], weights, own);
    }
    const std::string mask = by_shifts(8, [&](Word shift, int) { return field_mask() << shift; });
    const std::string weights =
        by_shifts(16, [&](Word shift, int second) { return Word{kLineBytes} << second * decoding_.bits >> shift; });
    return fill_in("look_up_fields<$>($ & $, $, $)", type, bytes(0, 1), mask, weights, own);
  }

  std::string floats() {
    if (decoding_.is_float8()) return fill_in("unpack<f16>($)", halves());
    if (part_.look_up && schedule_.decoder->look_ups[*part_.look_up].has_floats) return looked_up();
    return fill_in("unpack<Config::Operand>($)", is_integer() ? integers(std::nullopt) : looked_up());
  }

  std::string scaled(const std::string& pair) {
    if (!part_.scale || part_.scales_sums) return pair;
    const std::string scale = factor(*part_.scale);
    return part_.bias ? fill_in("multiply_add($, $, $)", pair, scale, factor(*part_.bias))
                      : fill_in("multiply($, $)", pair, scale);
  }

  // The pair's two entries of a table, or of the table that lies `further` on.
  std::string factor(const FactorTable& table, int further = 0) {
    const auto word = [&](int second) {
      return values_.word(reads_, "factors", [&](int thread) {
        const int line = column_of(thread) % tiling_.warp_columns() / table.line_run;
        return table.offset + further + line * table.pitch() + k_of(thread, second) / table.k_run * table.entry_bytes();
      });
    };
    const std::string first = word(0);
    if (table.form == FactorTable::Form::Float) return fill_in("floats_of($, $)", first, word(1));
    return table.k_run == 1 ? first : fill_in("twice<$>($)", k_of(0, 0) / table.k_run % 2, first);
  }

  Code& reads_;
  ThreadValues& values_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  DType dtype_;
  const DecodedPart& part_;
  const PackedBoxes& boxes_;
  const Decoding& decoding_;
  int r_;  // within the part
  int chunk_;
  std::array<std::vector<int>, 2> bits_;  // where each thread's two fields are in the stage
  std::array<std::string, 2> words_;      // that hold them
};

}  // namespace

DecodedPair decode_pair(Code& reads, ThreadValues& values, const Schedule& schedule, DType dtype, int r, int chunk) {
  PairEmitter emitter(reads, values, schedule, dtype, r, chunk);
  return {emitter.emit(), schedule.decoder->scales_sums() ? emitter.scale_of_sums() : std::nullopt};
}

}  // namespace postlude::codegen::cuda
