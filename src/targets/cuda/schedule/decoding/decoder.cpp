#include "targets/cuda/schedule/decoding/decoder.hpp"

#include <numeric>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;
using Form = FactorTable::Form;

constexpr int kLargestExactInteger = 256;  // in bfloat16
constexpr int kMostScaledRows = 32;        // whose sums a thread has the registers to keep twice
constexpr int kEntryInstructions = 8;      // to find a factor's address and to store it

bool is_integer(const Decoding& decoding) {
  return decoding.encoding == Encoding::Unsigned || decoding.encoding == Encoding::Signed;
}

// A signed field's top bit is flipped, which adds this to it.
int excess_of(const Decoding& decoding) { return decoding.encoding == Encoding::Signed ? 1 << (decoding.bits - 1) : 0; }

// Whether pairs of the product's dtype hold each number, plus its offset. A table's values may be rounded if nothing
// else is.
bool has_narrow_numbers(const Decoding& decoding, DType dtype, bool may_round) {
  if (decoding.encoding == Encoding::Table) return (decoding.is_table_exact || may_round) && !decoding.offset;
  if (decoding.is_float8()) return dtype == DType::Float16 && !decoding.offset;
  if (!decoding.offset) return true;
  const std::optional<IntegerRange>& offset = decoding.offset->range;
  const int least = -excess_of(decoding);
  return offset && offset->low + least >= -kLargestExactInteger &&
         offset->high + least + (1 << decoding.bits) - 1 <= kLargestExactInteger;
}

// A bfloat16 has the range to hold what rounding a scale lost, and float16 has not.
bool needs_floats(const Decoding& decoding, DType dtype, bool scales_sums) {
  if (!has_narrow_numbers(decoding, dtype, scales_sums || !decoding.scale)) return true;
  if (decoding.bias) return !decoding.bias->is_exact || !decoding.scale->is_exact;
  return decoding.scale && !scales_sums && !decoding.scale->is_exact && dtype != DType::BFloat16;
}

// That takes an FMA for each of a group's sums, which must be no more than scaling its weights would take.
bool may_scale_sums(const Decoding& decoding, DType dtype, const Tiling& tiling) {
  if (!tiling.multiplies_sync() || tiling.loaded_rows > kMostScaledRows || !decoding.scale || decoding.bias)
    return false;
  // A float16 may not have the range for an unscaled value, unless it is a small number or comes from a table.
  if (dtype == DType::Float16 && !has_narrow_numbers(decoding, dtype, true)) return false;
  const int64_t run = std::gcd(decoding.scale->k_run, tiling.depth());
  const int each_pair = needs_floats(decoding, dtype, false) ? 4 : decoding.scale->is_exact ? 1 : 2;
  return run >= 16 && 2 * tiling.loaded_rows < each_pair * run;
}

// Whether a factor is finite where all that it loads is zero.
bool is_finite_at_zero(const Program& program, ValueId factor) {
  constexpr std::array kHarmless = {Op::Add, Op::Sub, Op::Mul, Op::Neg, Op::Exp2, Op::Where};
  return std::ranges::all_of(cone_of(program, factor), [&](ValueId id) {
    return program[id].opcode != Opcode::Apply || !is_floating(program[id].type) || contains(kHarmless, program[id].op);
  });
}

// Where the scales sit inside the blocks, they arrive with the fields.
std::map<ValueId, int> find_staged_loads(const PackedBoxes& boxes, const Factor& factor, int depth) {
  const Decoding& decoding = *boxes.decoding;
  std::map<ValueId, int> found;
  if (boxes.is_swizzled() || boxes.group_step > 0 || boxes.boxes_across > 1 || boxes.across_lines().period() > 1 ||
      factor.k_run == Factor::kEndless)
    return found;
  // Blocks past the end of K arrive as zeros, and an infinite factor from one would turn the sums into NaN.
  if (!is_finite_at_zero(decoding.factors, factor.value) && decoding.extent(Coordinate::K) % depth != 0) return found;
  for (const ValueId id : cone_of(decoding.factors, factor.value)) {
    const Instruction& load = decoding.factors[id];
    if (load.opcode != Opcode::Load || load.buffer != decoding.buffer || !load.operands.empty()) continue;
    const int size = bytes_of(decoding.stored_dtype);
    // It must be the same byte of every block, so its address has one term for each coordinate that has several blocks.
    int coordinates = 0;
    for (const Coordinate coordinate : {Coordinate::K, Coordinate::Line, Coordinate::Matrix})
      coordinates += decoding.extent(coordinate) > decoding.along(coordinate).period() ? 1 : 0;
    const bool follows_blocks = std::ranges::all_of(load.index.terms, [&](const auto& term) {
      const CoordinateDigit& digit = decoding.digits.at(term.first);
      const Packing& packing = decoding.along(digit.coordinate);
      return !digit.wraps && digit.step == packing.period() && 8 * size * term.second == packing.stride;
    });
    const int64_t byte = (size * load.index.constant - (decoding.origin - boxes.lead_bits) / 8).value();
    if (!follows_blocks || length(load.index.terms) != coordinates || byte < 0 || 8 * (byte + size) > boxes.lead_bits)
      continue;
    found[id] = static_cast<int>(byte);
  }
  return found;
}

// Whether eight neighbours along K share their words and their factors, and no other thread needs those words.
bool suits_words(const DecodedPart& part, const PackedBoxes& boxes) {
  const Packing& packing = boxes.decoding->along(Coordinate::K);
  const auto is_shared = [](const FactorTable* table) { return table->k_run % 32 == 0; };
  return boxes.k_major && boxes.decoding->bits >= 4 && packing.period() <= 8 && boxes.lead_bits == 0 &&
         boxes.misalignment % 4 == 0 && packing.stride == packing.period() * boxes.decoding->bits &&
         std::ranges::all_of(part.factor_tables(), is_shared);
}

bool have_same_table(const Decoding& x, const Decoding& y) {
  if (x.table.value_count() != y.table.value_count()) return false;
  for (ValueId id = 0; id < x.table.value_count(); ++id) {
    if (x.table[id] != y.table[id]) return false;
  }
  return std::ranges::equal(x.table.stores, y.table.stores, {}, &Store::value, &Store::value);
}

class Planner {
 public:
  Planner(const Lowering& lowering, const ProductStage& stage, const Tiling& tiling, const Switches& switches)
      : lowering_(lowering), dtype_(stage.operand_dtype), tiling_(tiling), switches_(switches) {}

  bool add(const Operand& operand) {
    const std::optional<PackedBoxes> boxes = plan_packed_boxes(lowering_, operand, tiling_, switches_);
    if (!boxes) return false;
    const Decoding& decoding = *operand.decoding;
    const bool scales_sums = may_scale_sums(decoding, dtype_, tiling_);
    const bool in_floats = needs_floats(decoding, dtype_, scales_sums);
    decoder.scales_sums = decoder.scales_sums || scales_sums;
    DecodedPart part{place(*boxes), static_cast<int>((operand.address.constant - boxes->address.constant).value()),
                     in_floats, is_integer(decoding) && !in_floats && dtype_ == DType::BFloat16, scales_sums};
    if (decoding.encoding == Encoding::Table) part.look_up = place_look_up(*boxes, part);
    if (!add_factors(part, decoder.boxes[part.boxes])) return false;
    decoder.parts.push_back(part);
    return true;
  }

  void finish() {
    const auto all_parts = [&](auto test) {
      return std::ranges::all_of(decoder.parts,
                                 [&](const DecodedPart& part) { return test(part, decoder.boxes[part.boxes]); });
    };
    if (tiling_.multiplies_sync() && all_parts(suits_words)) {
      const bool interleaves = all_parts(
          [](const DecodedPart& part, const PackedBoxes& boxes) { return !part.look_up && boxes.decoding->bits == 4; });
      decoder.k_order = interleaves ? KOrder::Interleaved : KOrder::Words;
    }
    if (!decoder.boxes[0].k_major)
      decoder.cost.short_line_bytes = decoder.boxes[0].line_bytes * decoder.boxes[0].boxes_across;
    for (const DecodedPart& part : decoder.parts) count_instructions(part, *decoder.boxes[part.boxes].decoding);
  }

  Decoder decoder;

 private:
  // Parts that interleave share their boxes.
  int place(PackedBoxes boxes) {
    for (int i = 0; i < length(decoder.boxes); ++i) {
      if (decoder.boxes[i].decoding == boxes.decoding && decoder.boxes[i].address == boxes.address) return i;
    }
    boxes.offset = tiling_.k_blocks * tiling_.k_block_bytes() + decoder.packed_bytes;
    decoder.packed_bytes +=
        static_cast<int>(round_up(int64_t{boxes.count()} * boxes.box_bytes(), int64_t{8} * kLineBytes));
    decoder.boxes.push_back(std::move(boxes));
    return length(decoder.boxes) - 1;
  }

  int place_look_up(const PackedBoxes& boxes, const DecodedPart& part) {
    const Decoding& decoding = *boxes.decoding;
    const int first = boxes.bit_of(0, 0, 0) % 8;
    LookUp wanted{boxes.decoding, part.in_floats && !decoding.is_table_exact, decoding.bits == 4};
    for (int column = 0; column < decoding.along(Coordinate::Line).period(); ++column) {
      for (int k = 0; k < decoding.along(Coordinate::K).period(); k += 2) {
        const int bit = boxes.bit_of(k, 0, column);
        wanted.by_byte = wanted.by_byte && bit % 8 == first && boxes.bit_of(k + 1, 0, column) == (bit ^ 4);
      }
    }
    wanted.is_normalised = part.scales_sums && dtype_ == DType::Float16 && !decoding.is_table_exact;
    wanted.high_first = wanted.by_byte && first != 0;
    for (int i = 0; i < length(decoder.look_ups); ++i) {
      const LookUp& known = decoder.look_ups[i];
      if (have_same_table(*known.decoding, decoding) && known.has_floats == wanted.has_floats &&
          known.is_normalised == wanted.is_normalised && known.by_byte == wanted.by_byte &&
          known.high_first == wanted.high_first)
        return i;
    }
    wanted.offset = decoder.look_up_bytes;
    decoder.look_up_bytes += wanted.bytes();
    decoder.look_ups.push_back(wanted);
    return length(decoder.look_ups) - 1;
  }

  bool add_factors(DecodedPart& part, const PackedBoxes& boxes) {
    const Decoding& decoding = *boxes.decoding;
    const WarpLines lines{tiling_.warp_columns(), boxes.column_step,
                          column_alignment(decoding, boxes.address, tiling_)};
    for (const auto& [factor, table] :
         {std::pair{&decoding.offset, &part.offset}, std::pair{&decoding.scale, &part.scale},
          std::pair{&decoding.bias, &part.bias}}) {
      if (!*factor) continue;
      const Form form = part.in_floats || (part.scales_sums && table == &part.scale) ? Form::Float
                        : (*factor)->is_exact || table == &part.offset               ? Form::Narrow
                                                                                     : Form::Split;
      *table = plan_factor_table(decoding, **factor, form, lines, tiling_.depth());
      if (!*table) return false;
      (*table)->staged_loads = find_staged_loads(boxes, **factor, tiling_.depth());
      (*table)->has_vectors = may_load_vectors(decoding, **table, lowering_.buffers);
      (*table)->offset = decoder.factor_bytes;
      decoder.factor_bytes += (*table)->bytes();
      if (part.is_shrunk && table != &part.scale) (*table)->multiplier = 1.0 / kShrinkage;
    }
    if (part.offset && !part.in_floats) part.offset->addend = -excess_of(decoding);
    return true;
  }

  void count_instructions(const DecodedPart& part, const Decoding& decoding) {
    const LookUp* const look_up = part.look_up ? &decoder.look_ups[*part.look_up] : nullptr;
    const bool has_floats = look_up != nullptr && look_up->has_floats;
    double count = decoding.is_float8() || (look_up != nullptr && look_up->by_byte) ? 2.5
                   : look_up != nullptr                                             ? 4.5
                                                                                    : 3.5;
    if (part.in_floats)
      count += (has_floats ? 1 : 3) + (part.offset ? 2 : 0) + (part.scale && !part.scales_sums ? 2 : 0);
    if (part.scales_sums) count += 2.0 * tiling_.loaded_rows / part.scale->k_run;
    if (!part.in_floats && part.scale && !part.scales_sums) count += part.scale->form == Form::Split ? 2 : 1;
    // Each warp reads all of A's rows for mma.sync, and issues one for each eight of them.
    const double eights = tiling_.multiplies_sync() ? tiling_.loaded_rows / 8.0 : 0;
    const double reads_of_a = eights * tiling_.warps / tiling_.columns() * 2;
    count += eights / 2 + reads_of_a * (decoder.k_order == KOrder::Interleaved ? 5 : 1);
    if (decoder.k_order == KOrder::Interleaved) count -= 0.75;
    const int pairs = tiling_.warp_columns() * tiling_.depth() / 64;
    for (const FactorTable* table : part.factor_tables()) {
      const int each =
          (table->has_vectors ? 1 : kEntryInstructions) + length(cone_of(decoding.factors, table->factor.value));
      if (table->varies_along_k()) count += 1.0 * table->entries_per_lane() * each / pairs;
      // Each lane then reads from a different line of the cache.
      if (table->k_run == 1 && !table->k_first && table->staged_loads.empty())
        decoder.cost.shared_cycles += 64.0 * table->entries_per_lane() / pairs / tiling_.parts;
    }
    decoder.cost.instructions += count / tiling_.parts;
    decoder.cost.shared_cycles +=
        (4 * reads_of_a + (decoding.bits == 8 ? 1 : 0.5) / (decoder.k_order == KOrder::Mma ? 1 : 2) +
         (has_floats           ? 2
          : look_up != nullptr ? 1
                               : 0)) /
        tiling_.parts;
  }

  const Lowering& lowering_;
  DType dtype_;
  const Tiling& tiling_;
  const Switches& switches_;
};

}  // namespace

int k_of(KOrder order, int thread, int pair, int second) {
  if (order == KOrder::Mma) return 8 * pair + thread % 4 * 2 + second;
  return pair / 4 * 32 + thread % 4 * 8 + (order == KOrder::Words ? pair % 4 * 2 + second : pair % 4 + 4 * second);
}

std::vector<const FactorTable*> DecodedPart::factor_tables() const {
  std::vector<const FactorTable*> tables;
  for (const auto* table : {&offset, &scale, &bias}) {
    if (*table) tables.push_back(&**table);
  }
  return tables;
}

std::optional<Decoder> plan_decoder(const Lowering& lowering, const ProductStage& stage, const Tiling& tiling,
                                    const Switches& switches) {
  Planner planner(lowering, stage, tiling, switches);
  for (const Operand& part : stage.b) {
    if (!planner.add(part)) return std::nullopt;
  }
  planner.finish();
  return std::move(planner.decoder);
}

}  // namespace postlude::codegen::cuda
