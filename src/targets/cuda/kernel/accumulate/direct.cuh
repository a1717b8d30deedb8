#pragma once

// The usual wgmma mainloop. The tensor cores add each stage to the sums, and the next stage is issued before the
// previous one has finished.

#include "targets/cuda/kernel/multiplier/wgmma.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

struct Mainloop {
  /// This runs before the previous kernel has ended.
  FN explicit Mainloop(int /*warp*/) {}

  /// Sums the work's stages, which start at `ring`. It calls `first_issued` once the first stage's wgmmas have been
  /// issued, and `last_issued` once the last stage's have.
  template <class FirstIssued, class LastIssued>
  FN void run(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring ring, WgmmaSums& sums,
              FirstIssued first_issued, LastIssued last_issued) {
    if constexpr (Config::kAccumulators > 1)
      return add_up_each(p, tile, work, warp, ring, sums, first_issued, last_issued);
    // Half of all groups end within the first half of a tile. The second half is then not multiplied.
    if (Config::kGroupedRows && Config::kPingPong && Config::kMmaTiles == 2 && tile.rows_left <= 64) {
      Sum first_half[1][kWgmmaN / 2];
      add_up(p, tile, work, warp, ring, first_half, first_issued, last_issued);
      UNROLL for (int i = 0; i < kWgmmaN / 2; ++i) sums[kWgmmaTiles - 1][i] = 0, sums[0][i] = first_half[0][i];
    } else {
      add_up(p, tile, work, warp, ring, sums, first_issued, last_issued);
    }
  }

  /// Each accumulator has its own range of the steps. A block that has only a part of K may have none of them.
  template <class FirstIssued, class LastIssued>
  FN static void add_up_each(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring ring,
                             WgmmaSums& sums, FirstIssued first_issued, LastIssued last_issued) {
    Work own = work;
    UNROLL for (int accumulator = 0; accumulator < Config::kAccumulators; ++accumulator) {
      own.end_step = min(work.end_step, end_step_of(p, accumulator));
      const bool is_first = Config::kMaySplit ? own.first_step == work.first_step : accumulator == 0;
      const bool is_last = Config::kMaySplit ? own.end_step == work.end_step : accumulator == Config::kAccumulators - 1;
      Sum own_sums[kWgmmaTiles][kWgmmaN / 2];
      if (Config::kMaySplit && own.first_step >= own.end_step) {
        set_to_zero(own_sums);
      } else {
        add_up(
            p, tile, own, warp, ring, own_sums,
            [&] {
              if (is_first) first_issued();
            },
            [&] {
              if (is_last) last_issued();
            });
        ring.advance();
        own.first_step = own.end_step;
      }
      keep_sums(sums, accumulator, own_sums);
    }
  }

  /// Leaves `ring` at the last stage that it has summed.
  template <class Sums, class FirstIssued, class LastIssued>
  FN static void add_up(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring& ring, Sums& sums,
                        FirstIssued first_issued, LastIssued last_issued) {
    const int steps = work.end_step - work.first_step;
    const int first_mma_tile = Config::kPingPong ? 0 : warp / 4 * kWgmmaTiles;
    // The first stage is peeled from the loop so that the compiler sees it overwrite the sums. Otherwise it would keep
    // the previous tile's sums in their registers throughout that tile's epilogue.
    ring.wait_until_full();
    if constexpr (Config::kGroupedK) {
      start_multiplying_past_padding(sums, ring.stage, first_mma_tile, (tile.first_k - k_of(tile, 0)) / 16);
    } else {
      start_multiplying(sums, false, ring.stage, first_mma_tile);
    }
    first_issued();
    OperandReduction reduction(p, tile, work.first_step, warp % Config::kTileWarps, Config::kLoadedRows * 128);
    reduction.add(p, work.first_step, ring.stage * Config::kStageBytes);
    ROLLED for (int step = 1; step < steps; ++step) {
      const u32 previous = ring.stage;
      ring.advance();
      ring.wait_until_full();
      start_multiplying(sums, true, ring.stage, first_mma_tile);
      wgmma_wait<1>();
      Ring::release(previous);
      reduction.add(p, work.first_step + step, ring.stage * Config::kStageBytes);
    }
    last_issued();
    reduction.store(p, tile, work.part, work.splits);
    finish_multiplying(sums);
    Ring::release(ring.stage);
  }
};

}  // namespace kernel
