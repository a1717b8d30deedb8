#include "targets/cuda/schedule/decoding/decoder.hpp"

#include <cmath>

#include "targets/cuda/schedule/decoding/arithmetic.hpp"
#include "targets/cuda/schedule/decoding/staged_loads.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;
using Form = FactorTable::Form;

constexpr double kLargestHalf = 65504;

// Whether eight neighbours along K share their words and their factors, and no other thread needs those words.
bool suits_words(const DecodedPart& part, const PackedBoxes& boxes) {
  const Packing& packing = boxes.decoding->along(Coordinate::K);
  const auto is_shared = [](const FactorTable* table) { return table->k_run % 32 == 0; };
  return boxes.k_major && boxes.decoding->bits >= 4 && packing.period() <= 8 && boxes.lead_bits == 0 &&
         boxes.misalignment % 4 == 0 && packing.stride == packing.period() * boxes.decoding->bits &&
         std::ranges::all_of(part.factor_tables(), is_shared);
}

// A stage is filled up with zeros, which A's zeros cancel only if that code stands for a finite number.
bool may_pad_with_nan(const Decoding& decoding) {
  if (decoding.encoding != Encoding::Table) return false;
  const Instruction& first = decoding.table[decoding.table.stores[0].value];
  return first.opcode != Opcode::Constant || !(std::abs(first.value.real()) < kLargestHalf);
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
    if (may_pad_with_nan(decoding) && decoding.extent(Coordinate::K) % tiling_.depth() != 0) {
      // Only whole runs of 32 can be skipped, since within those each thread may have its own order.
      if (decoding.extent(Coordinate::K) % 32 != 0) return false;
      decoder.skips_padding = true;
    }
    const bool scales_sums = may_scale_sums(decoding, dtype_, tiling_);
    const bool in_floats = needs_floats(decoding, dtype_, scales_sums);
    DecodedPart part{place(*boxes), static_cast<int>((operand.address.constant - boxes->address.constant).value()),
                     in_floats, shrinkage_of(decoding, dtype_, tiling_), scales_sums};
    if (decoding.encoding == Encoding::Table) part.look_up = place_look_up(*boxes, part);
    if (!add_factors(part, decoder.boxes[part.boxes])) return false;
    decoder.parts.push_back(part);
    return true;
  }

  void choose_k_order() {
    const auto all_parts = [&](auto test) {
      return std::ranges::all_of(decoder.parts,
                                 [&](const DecodedPart& part) { return test(part, decoder.boxes[part.boxes]); });
    };
    if (tiling_.multiplies_sync() && all_parts(suits_words)) {
      const bool interleaves = all_parts(
          [](const DecodedPart& part, const PackedBoxes& boxes) { return !part.look_up && boxes.decoding->bits == 4; });
      decoder.k_order = interleaves ? KOrder::Interleaved : KOrder::Words;
    }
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
    wanted.shrinkage = part.in_floats ? 1 : part.shrinkage;
    wanted.high_first = wanted.by_byte && first != 0;
    for (int i = 0; i < length(decoder.look_ups); ++i) {
      const LookUp& known = decoder.look_ups[i];
      if (have_same_table(*known.decoding, decoding) && known.has_floats == wanted.has_floats &&
          known.is_normalised == wanted.is_normalised && known.by_byte == wanted.by_byte &&
          known.high_first == wanted.high_first && known.shrinkage == wanted.shrinkage)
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
      if (!part.in_floats && table != &part.scale) (*table)->multiplier = 1.0 / part.shrinkage;
    }
    if (part.offset && !part.in_floats) part.offset->addend = -excess_of(decoding);
    return true;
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
  planner.choose_k_order();
  return std::move(planner.decoder);
}

}  // namespace postlude::codegen::cuda
