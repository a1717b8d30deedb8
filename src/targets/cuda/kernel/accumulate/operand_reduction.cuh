#pragma once

// Folds each of A's rows or B's columns along K, from the stages that are loaded for the product. The generated
// `OperandTerms` says how. The tiles that load the same lines take turns with the steps, so that none is much slower
// than the others, and each leaves partial results for a later kernel to merge.

#include "targets/cuda/kernel/epilogue/warp_reduction.cuh"
#include "targets/cuda/kernel/multiplier/load_operand.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

struct OperandReduction {
  static constexpr bool kOfA = OperandTerms::kOfA;
  static constexpr int kLines = kOfA ? (Config::kLoadedRows + 15) / 16 * 16 : kTileColumns;
  static constexpr int kLinesAtOnce = 16 * Config::kTileWarps;
  static constexpr int kRounds = (kLines + kLinesAtOnce - 1) / kLinesAtOnce;

  int next_step;   // the next one that this tile folds, or -1 if it folds none
  int first_line;  // of this warp's, within the tile
  u32 operand_at;  // within a K block
  f32 totals[kRounds][2];

  /// The tile's place among those that take turns. It is `p.reduction_turns` or more if the tile folds nothing.
  FN static int turn_of(const Parameters& p, const Tile& tile) {
    return !kOfA ? tile.row_slot / kStrips : tile.group_slot == 0 ? tile.column_slot : p.reduction_turns;
  }

  /// `warp` is numbered among the warps that share the tile.
  FN OperandReduction(const Parameters& p, const Tile& tile, int first_step, int warp, u32 b_at)
      : first_line(16 * warp), operand_at(kOfA ? 0 : b_at) {
    const int turn = turn_of(p, tile), turns = p.reduction_turns;
    next_step = turn < turns ? first_step + (turn + turns - first_step % turns) % turns : -1;
    UNROLL for (int i = 0; i < 2 * kRounds; ++i) totals[i / 2][i % 2] = OperandTerms::identity();
  }

  FN void add(const Parameters& p, int step, u32 stage) {
    if (step != next_step) return;
    next_step += p.reduction_turns;
    ROLLED for (int block = 0; block < Config::kKBlocks; ++block) {
      const int k_left = p.k - (step * Config::kKBlocks + block) * kBlockDepth - lane() % 4 * 2;
      UNROLL for (int round = 0; round < kRounds; ++round) {
        const int line = first_line + round * kLinesAtOnce;
        if (line < kLines) add_lines(totals[round], stage + block * Config::kKBlockBytes + operand_at, line, k_left);
      }
    }
  }

  /// Adds one K block of 16 lines. A thread has two of the lines, and two neighbours in each eight of K.
  FN static void add_lines(f32 (&totals)[2], u32 at, int line, int k_left) {
    UNROLL for (int slice = 0; slice < 4; ++slice) {
      u32 pairs[4];
      load_operand<kOfA ? Config::kKMajorA : Config::kKMajorB, true>(pairs, at, line, slice);
      UNROLL for (int i = 0; i < 8; ++i) {
        const f32 term = OperandTerms::term(decode<Config::Operand>(pairs[i / 2] >> i % 2 * 16 & 0xFFFF));
        f32& total = totals[i / 2 % 2];
        if (16 * slice + i / 4 * 8 + i % 2 < k_left) total = OperandTerms::combine(total, term);
      }
    }
    // The reads must have ended before the stage is released, and using their values ensures that.
    asm volatile("" : "+f"(totals[0]), "+f"(totals[1])::"memory");
  }

  /// This block is number `part` of the `splits` that share the tile's K. A tile that is not split fills all slots.
  FN void store(const Parameters& p, const Tile& tile, int part, int splits) const {
    if (next_step < 0) return;
    const int lines = kOfA ? p.rows : p.columns;
    const int first = kOfA ? tile.row_slot / kStrips * kTileRows : tile.column;
    UNROLL for (int i = 0; i < 2 * kRounds; ++i) {
      const int line = first_line + i / 2 * kLinesAtOnce + i % 2 * 8 + lane() / 4;
      const f32 total =
          across_lanes<kColumnLanes>(totals[i / 2][i % 2], [](f32 x, f32 y) { return OperandTerms::combine(x, y); });
      if (lane() % 4 != 0 || line >= kLines || first + line >= lines) continue;
      ROLLED for (int slot = part; slot < p.k_splits; slot += splits) {
        OperandTerms::partials(p)[i64(slot * p.reduction_turns + turn_of(p, tile)) * lines + first + line] =
            slot == part ? total : OperandTerms::identity();
      }
    }
  }
};

}  // namespace kernel
