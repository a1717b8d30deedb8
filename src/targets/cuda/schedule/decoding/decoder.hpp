#pragma once

#include "targets/cuda/schedule/decoding/factor_table.hpp"
#include "targets/cuda/schedule/decoding/packed_boxes.hpp"

namespace postlude::codegen::cuda {

/// A table in shared memory from two codes to their two values (kernel/decoder/look_up.cuh).
struct LookUp {
  lowering::SharedDecoding decoding;
  bool has_floats;             // or else a pair in the product's dtype
  bool by_byte;                // each byte holds a pair's two codes, and so is its index
  bool high_first = false;     // in that byte
  bool is_normalised = false;  // to the range of float16, where the scales are applied later
  int shrinkage = 1;           // that its values are divided by
  int offset = 0;              // among the look-up tables

  int bytes() const { return kLineBytes << 2 * decoding->bits; }
};

/// How one part of B becomes an MMA's left operand. A thread decodes *pairs*: two values of K in one column.
struct DecodedPart {
  int boxes;         // which of the decoder's
  int first_column;  // among those that the boxes hold
  bool in_floats;    // its factors are applied in float32, since the product's dtype would round more than once
  int shrinkage;     // the power of two by which its values are too small, and its sums must be scaled back
  bool scales_sums;  // its scale multiplies the sums of each group, and not the weights
  std::optional<int> look_up{};
  std::optional<FactorTable> offset{};
  std::optional<FactorTable> scale{};
  std::optional<FactorTable> bias{};

  /// Those that it has.
  std::vector<const FactorTable*> factor_tables() const;
};

/// Which of each 32 values of K a thread decodes. mma.sync takes A from registers too, so there any order will do.
enum class KOrder : std::uint8_t {
  Mma,          // the MMA's own: two of every eight
  Words,        // eight neighbours, which share a word or two
  Interleaved,  // the same, but a pair's two are four apart, which leaves their fields in opposite halves of the word
};

/// The first (or else the `second`) value of K in a thread's pair number `pair`.
int k_of(KOrder order, int thread, int pair, int second);

/// Every choice that a kernel's `struct Decoder` is printed from.
struct Decoder {
  std::vector<PackedBoxes> boxes;
  std::vector<LookUp> look_ups;
  std::vector<DecodedPart> parts;
  KOrder k_order = KOrder::Mma;
  bool skips_padding = false;  // past the end of K, where the code 0 might stand for a NaN
  int packed_bytes = 0;        // that the boxes take in a stage
  int factor_bytes = 0;        // for each warp
  int look_up_bytes = 0;       // for the block

  bool scales_sums() const { return std::ranges::any_of(parts, &DecodedPart::scales_sums); }
};

/// Empty if a kernel with this tiling cannot decode the stage's B. It does not read the tiling's `packed_bytes`.
std::optional<Decoder> plan_decoder(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                    const Tiling& tiling, const Switches& switches);

/// Every tiling that can decode the stage's B, and finish the reductions over `stage.whole` within a tile.
std::vector<Tiling> decoding_tilings(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                     const Architecture& architecture, const Switches& switches);

}  // namespace postlude::codegen::cuda
