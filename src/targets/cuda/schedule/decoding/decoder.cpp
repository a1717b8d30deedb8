#include "targets/cuda/schedule/decoding/decoder.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;
using Form = FactorTable::Form;

constexpr int kLargestExactInteger = 256;  // in bfloat16
constexpr int kEntryInstructions = 8;      // to find a factor's address and to store it

bool is_integer(const Decoding& decoding) {
  return decoding.encoding == Encoding::Unsigned || decoding.encoding == Encoding::Signed;
}

// A signed field's top bit is flipped, which adds this to it.
int excess_of(const Decoding& decoding) { return decoding.encoding == Encoding::Signed ? 1 << (decoding.bits - 1) : 0; }

// Whether pairs of the product's dtype hold each number, plus its offset, exactly.
bool has_exact_numbers(const Decoding& decoding, DType dtype) {
  if (decoding.encoding == Encoding::Table) return decoding.is_table_exact && !decoding.offset;
  if (decoding.is_float8()) return dtype == DType::Float16 && !decoding.offset;
  if (!decoding.offset) return true;
  const std::optional<IntegerRange>& offset = decoding.offset->range;
  const int least = -excess_of(decoding);
  return offset && offset->low + least >= -kLargestExactInteger &&
         offset->high + least + (1 << decoding.bits) - 1 <= kLargestExactInteger;
}

// A bfloat16 has the range to hold what rounding a scale lost, and float16 has not.
bool needs_floats(const Decoding& decoding, DType dtype) {
  if (!has_exact_numbers(decoding, dtype)) return true;
  if (decoding.bias) return !decoding.bias->is_exact || !decoding.scale->is_exact;
  return decoding.scale && !decoding.scale->is_exact && dtype != DType::BFloat16;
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
    const bool in_floats = needs_floats(decoding, dtype_);
    DecodedPart part{place(*boxes), static_cast<int>((operand.address.constant - boxes->address.constant).value()),
                     in_floats, is_integer(decoding) && !in_floats && dtype_ == DType::BFloat16};
    if (decoding.encoding == Encoding::Table) part.look_up = place_look_up(*boxes);
    if (!add_factors(part, *boxes)) return false;
    count_instructions(part, decoding);
    decoder.parts.push_back(part);
    return true;
  }

  Decoder decoder;

 private:
  // Parts that interleave share their boxes.
  int place(PackedBoxes boxes) {
    for (int i = 0; i < length(decoder.boxes); ++i) {
      if (decoder.boxes[i].decoding == boxes.decoding && decoder.boxes[i].address == boxes.address) return i;
    }
    boxes.offset = tiling_.k_blocks * tiling_.k_block_bytes() + decoder.packed_bytes;
    decoder.packed_bytes += tiling_.groups * boxes.boxes_across * boxes.box_bytes();
    decoder.boxes.push_back(std::move(boxes));
    return length(decoder.boxes) - 1;
  }

  int place_look_up(const PackedBoxes& boxes) {
    const Decoding& decoding = *boxes.decoding;
    const int first = boxes.bit_of(0, 0, 0) % 8;
    LookUp wanted{boxes.decoding, !decoding.is_table_exact, decoding.bits == 4};
    for (int column = 0; column < decoding.along(Coordinate::Line).period(); ++column) {
      for (int k = 0; k < decoding.along(Coordinate::K).period(); k += 2) {
        const int bit = boxes.bit_of(k, 0, column);
        wanted.by_byte = wanted.by_byte && bit % 8 == first && boxes.bit_of(k + 1, 0, column) == (bit ^ 4);
      }
    }
    wanted.high_first = wanted.by_byte && first != 0;
    for (int i = 0; i < length(decoder.look_ups); ++i) {
      const LookUp& known = decoder.look_ups[i];
      if (have_same_table(*known.decoding, decoding) && known.by_byte == wanted.by_byte &&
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
      const Form form = part.in_floats                                 ? Form::Float
                        : (*factor)->is_exact || table == &part.offset ? Form::Narrow
                                                                       : Form::Split;
      *table = plan_factor_table(decoding, **factor, form, lines, tiling_.depth());
      if (!*table) return false;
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
    if (part.in_floats) count += (has_floats ? 1 : 3) + (part.offset ? 2 : 0) + (part.scale ? 2 : 0);
    if (!part.in_floats && part.scale) count += part.scale->form == Form::Split ? 2 : 1;
    const int pairs = tiling_.warp_columns() * tiling_.depth() / 64;
    for (const FactorTable* table : part.factor_tables()) {
      const int each = kEntryInstructions + length(cone_of(decoding.factors, table->factor.value));
      if (table->varies_along_k()) count += 1.0 * table->entries_per_lane() * each / pairs;
    }
    decoder.instructions += count / tiling_.parts;
    decoder.shared_cycles += ((decoding.bits == 8 ? 1 : 0.5) + (has_floats           ? 2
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
  return std::move(planner.decoder);
}

}  // namespace postlude::codegen::cuda
