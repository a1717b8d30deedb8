#pragma once

// The wgmma mainloop for fp8. The tensor cores keep only about 14 bits of its sums, so each stage is summed apart, and
// then *promoted*: added in float32. A stage is 128 of K, so scales for blocks of that size multiply its sums on the
// way.

#include "targets/cuda/kernel/decoder/factor_table.cuh"
#include "targets/cuda/kernel/multiplier/wgmma.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

/// Has the interface of the `Mainloop` in direct.cuh.
struct Mainloop {
  // A large tile has no registers for a second set of all its sums, so it is summed in two pieces.
  static constexpr int kPieceTiles = kWgmmaTiles * kWgmmaN / Config::kPieces / Config::kPieceColumns;
  using Piece = Sum[kPieceTiles][Config::kPieceColumns / 2];

  FN explicit Mainloop(int /*warp*/) {}

  /// The product of a sum's scales that do, or do not, vary along K. `slot` is the step's place in the tables.
  template <bool kVarying>
  FN static f32 scale_of(int warp, int slot, int mma_tile, int element) {
    const u32 tables = factor_tables_of(warp) + 4 * slot;
    constexpr int kPitch = kVarying ? Config::kScalePitch : 4;
    f32 scale = 1;
    if constexpr (Config::kScalesRows && Config::kRowScalesVary == kVarying)
      scale = shared_at<f32>(tables + (mma_tile * 16 + element / 2 % 2 * 8 + lane() / 4) * kPitch);
    if constexpr (Config::kColumnScaleRun > 0 && Config::kColumnScalesVary == kVarying) {
      constexpr int kSpan = kTileColumns / Config::kParts;
      const int first = element / 4 * 8 % kSpan;
      const int line =
          Config::kColumnScaleRun > 1 ? first / Config::kColumnScaleRun : first + lane() % 4 * 2 + element % 2;
      scale *= shared_at<f32>(tables + Config::kColumnScalesAt + element / 4 * 8 / kSpan * Config::kColumnScaleBytes +
                              line * kPitch);
    }
    return scale;
  }

  template <class FirstIssued, class LastIssued>
  FN void run(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring ring, WgmmaSums& sums,
              FirstIssued first_issued, LastIssued last_issued) {
    const int first_mma_tile = Config::kPingPong ? 0 : warp / 4 * kWgmmaTiles;
    Scales scales;
    scales.fetch_factors(p, tile, warp, work.first_step * 128);
    scales.prepare(p, tile, warp);
    first_issued();
    set_to_zero(sums);
    ROLLED for (int first = work.first_step; first < work.end_step; first += Config::kScaleSteps) {
      scales.store_factors(p, tile, warp, first * 128);
      scales.fetch_factors(p, tile, warp, (first + Config::kScaleSteps) * 128);
      ROLLED for (int slot = 0; slot < min(Config::kScaleSteps, work.end_step - first); ++slot, ring.advance()) {
        ring.wait_until_full();
        UNROLL for (int i = 0; i < Config::kPieces; ++i) add_piece(sums, i, ring.stage, first_mma_tile, warp, slot);
      }
    }
    last_issued();
    UNROLL for (int i = 0; i < kWgmmaTiles * kWgmmaN / 2; ++i) {
      sums[i / (kWgmmaN / 2)][i % (kWgmmaN / 2)] *= scale_of<false>(warp, 0, i / (kWgmmaN / 2), i % (kWgmmaN / 2));
    }
  }

  FN static void add_piece(WgmmaSums& sums, int index, int stage, int first_mma_tile, int warp, int slot) {
    constexpr int kCount = kPieceTiles * Config::kPieceColumns / 2;
    const int first = index * kCount;
    Piece piece;
    start_multiplying(piece, false, stage, first_mma_tile + first / (kWgmmaN / 2), 2 * (first % (kWgmmaN / 2)));
    // These are read while the tensor cores work. Scales for single columns would take too many registers for that.
    constexpr bool kReadsEarly = Config::kColumnScaleRun != 1 || !Config::kColumnScalesVary;
    const auto scale_at = [&](int i) { return scale_of<true>(warp, slot, i / (kWgmmaN / 2), i % (kWgmmaN / 2)); };
    f32 early[kCount];
    UNROLL for (int i = 0; i < kCount && kReadsEarly; ++i) early[i] = scale_at(first + i);
    finish_multiplying(piece);
    if (index == Config::kPieces - 1) Ring::release(stage);
    UNROLL for (int i = 0; i < kCount; ++i) {
      Sum& sum = sums[(first + i) / (kWgmmaN / 2)][(first + i) % (kWgmmaN / 2)];
      sum = fmaf(piece[i / (Config::kPieceColumns / 2)][i % (Config::kPieceColumns / 2)],
                 kReadsEarly ? early[i] : scale_at(first + i), sum);
      fence_register(sum);  // keeps the next piece from starting first, which would spill
    }
  }
};

}  // namespace kernel
