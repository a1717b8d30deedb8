#pragma once

// Multiplies one stage with ldmatrix and mma.sync, for 8-bit, 16-bit and tf32 operands.

#include "targets/cuda/kernel/multiplier/load_operand.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

template <class Operand>
struct MmaSyncMultiplier {
  int row;   // the warp's first, within the tile
  u32 b_at;  // the offset of the warp's columns of B within a stage
  // Operands are loaded into registers kAhead pieces early, even across the end of a stage, so that no mma waits for
  // shared memory. A piece is 16 columns of B by one of a stage's four 32-byte slices of K.
  static constexpr int kPieces = kTileColumns / 16;  // in each slice
  static constexpr int kAhead = kPieces < 4 ? kPieces : 4;
  u32 left[2][Config::kMmaTiles][4];
  u32 right[kAhead][4];

  FN void load_left(u32 stage, int slice) {
    UNROLL for (int mma_tile = 0; mma_tile < Config::kMmaTiles; ++mma_tile) {
      load_operand<Config::kKMajorA, true>(left[slice % 2][mma_tile], stage, row + 16 * mma_tile, slice);
    }
  }

  FN void load_right(u32 stage, int piece) {
    load_operand<Config::kKMajorB, false>(right[piece % kAhead], stage + b_at, piece % kPieces * 16, piece / kPieces);
  }

  /// Call this once the first stage has arrived.
  FN void start() {
    load_left(0, 0);
    UNROLL for (int piece = 0; piece < kAhead; ++piece) load_right(0, piece);
  }

  /// Call this after an accumulator's last stage.
  FN void finish(Accumulators&) {}

  /// Adds the product of the stage at offset `stage` to the sums. It calls `refill(half)` at the start of each half of
  /// its work, and `done` once it has read the whole stage. `done` must return only when `next_stage` has arrived.
  template <class Refill, class Done>
  FN void add(Accumulators& sums, u32 stage, u32 next_stage, Refill refill, Done done) {
    UNROLL for (int piece = 0; piece < 4 * kPieces; ++piece) {
      if (piece % (2 * kPieces) == 0) refill(piece / (2 * kPieces));
      const int ahead = (piece + kAhead) % (4 * kPieces);
      if (ahead == 0) {
        done();
        stage = next_stage;
      }
      if (ahead % kPieces == 0) load_left(stage, ahead / kPieces);
      UNROLL for (int i = 0; i < 2 * Config::kMmaTiles; ++i) {
        mma<Operand>(&sums[i / 2][piece % kPieces * 8 + i % 2 * 4], left[piece / kPieces % 2][i / 2],
                     right[piece % kAhead] + i % 2 * 2);
      }
      load_right(stage, ahead);
    }
  }
};

}  // namespace kernel
