#pragma once

// The loader for a GPU with TMA. It calls generated functions: `for_each_box` passes each box of
// one K block to a copier, and `lines_loaded` says how many 128-byte lines they deliver to this block. A decoded B's
// boxes are for a whole stage, and `for_each_packed_box` passes those.

#include "targets/cuda/kernel/ring/mbarrier.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// Whether whole warps run the producer's code, in order to gather rows or to find a tile's group together.
constexpr bool kWarpsProduce = Config::kGatherWarps > 0 || (Config::kGroupedRows && Config::kSwapped);

/// Runs `action` in just one of the producer's threads.
template <class Action>
FN void as_leader(Action action) {
  if constexpr (kWarpsProduce) {
    if ((Config::kSolo || warp_index() == 0) && elected()) action();
    __syncwarp();
  } else {
    action();
  }
}

/// Whether the product has so few rows that one tile holds them all, or all of most groups'. Streaming B from memory
/// then takes most of its time.
FN bool reads_b_once(const Parameters& p) { return kTileRows <= 64 && p.all_rows <= kTileRows; }

/// Copies boxes into one K block of a stage.
struct BoxLoader {
  u32 at;
  Barrier done;
  const Work& work;
  bool reads_b_once;
  bool shares_b;

  /// The blocks of a cluster take turns to load a box that both need. Blocks that split K need different boxes.
  template <int kRank>
  FN void copy(bool is_b, int turn, u32 offset, const TensorMap& map, const int (&corner)[kRank]) const {
    if ((is_b ? Config::kTilesAlongM > 1 && shares_b : Config::kTilesAlongN > 1) &&
        !(kSplitsPairs && work.is_split())) {
      if (turn % 2 == work.member) tma_multicast(at + offset, map, corner, done);
    } else if (is_b && reads_b_once) {
      tma_load_evict_first(at + offset, map, corner, done);
    } else {
      tma_load(at + offset, map, corner, done);
    }
  }
};

/// Copies the boxes of just one operand.
struct OperandLoader {
  BoxLoader loader;
  bool loads_b;

  template <int kRank>
  FN void copy(bool is_b, int turn, u32 offset, const TensorMap& map, const int (&corner)[kRank]) const {
    if (is_b == loads_b) loader.copy(is_b, turn, offset, map, corner);
  }
};

/// Asks L2 for B's boxes. A is usually the previous kernel's result, which is still there.
struct BoxPrefetcher {
  template <int kRank>
  FN void copy(bool is_b, int /*turn*/, u32 /*offset*/, const TensorMap& map, const int (&corner)[kRank]) const {
    if (is_b) tma_prefetch(map, corner);
  }
};

/// Starts to bring a tile's first steps into L2. Unlike a load, this is safe while the previous kernel still runs:
/// if that kernel writes the operand, its writes go through L2 too.
FN void prefetch_tile(const Parameters& p, const Tile& tile, const Work& work) {
  // The first loads queue behind the prefetches, so more than 32 KiB of those cost more time than they save.
  if constexpr (Config::kDecodes) {
    const int steps = (32 << 10) / max(Config::kPackedBytes, 1);
    ROLLED for (int step = work.first_step; step < min(work.end_step, work.first_step + steps); ++step) {
      for_each_packed_box(p, tile, step, BoxPrefetcher{});
    }
    return;
  }
  constexpr int kBlocks = kTileColumns <= 64 ? 4 : 256 / kTileColumns;
  const int end = min(work.end_step * Config::kKBlocks, work.first_step * Config::kKBlocks + kBlocks);
  ROLLED for (int block = work.first_step * Config::kKBlocks; block < end; ++block) {
    for_each_box(p, tile, block, BoxPrefetcher{});
  }
}

FN int stage_bytes_of(const Parameters& p, const Tile& tile) {
  return Config::kKBlocks * lines_loaded(p, tile) * 128 + Config::kPackedBytes;
}

/// Fills the first stages while a prologue is still writing A. B's boxes are loaded at once, and A's once `a_written`
/// completes; those steps are then taken off `work`. When the ring is full, B's later steps are prefetched into L2. The
/// requests are paced, or the prologue's own accesses would queue behind them.
FN void load_b_then_a(const Parameters& p, const Tile& tile, Work& work, Ring& ring, Barrier a_written) {
  const auto load = [&](int stage, bool loads_b) {
    const int step = work.first_step + stage;
    BoxLoader loader{u32(stage * Config::kStageBytes), Ring::full(stage), work, reads_b_once(p), true};
    if (loads_b) {
      Ring::full(stage).arrive_expecting(stage_bytes_of(p, tile));
      for_each_packed_box(p, tile, step, loader);
    }
    ROLLED for (int block = 0; block < Config::kKBlocks; ++block, loader.at += Config::kKBlockBytes) {
      for_each_box(p, tile, step * Config::kKBlocks + block, OperandLoader{loader, loads_b});
    }
  };
  const u32 start = clock();
  int asked = 0;
  while (!a_written.has_completed(0)) {
    const int step = work.first_step + asked;
    if (u32(clock()) - start < asked * p.stage_cycles || step >= work.end_step) continue;
    if (asked < Config::kStages) {
      load(asked, true);
    } else if constexpr (!Config::kDecodes) {
      ROLLED for (int block = 0; block < Config::kKBlocks; ++block) {
        for_each_box(p, tile, step * Config::kKBlocks + block, BoxPrefetcher{});
      }
    }
    ++asked;
  }
  const int steps = min(asked, Config::kStages);
  ROLLED for (int stage = 0; stage < steps; ++stage, ring.advance()) load(stage, false);
  work.first_step += steps;
}

/// Loads this block's range of K for one tile, a stage at a time, as the consumers free the stages.
FN void load_tile(const Parameters& p, const Tile& tile, const Work& work, Ring& ring) {
  const int bytes = stage_bytes_of(p, tile);
  const bool once = reads_b_once(p);
  Gathers gathers;
  gathers.start(p, tile, work.first_step * Config::kKBlocks);
  for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
    const auto offset_of = [&](int block) { return ring.stage * Config::kStageBytes + block * Config::kKBlockBytes; };
    gathers.advance(p, tile, step * Config::kKBlocks);
    ring.wait_until_empty();
    as_leader([&] {
      Ring::full(ring.stage).arrive_expecting(bytes);
      for_each_packed_box(p, tile, step, BoxLoader{offset_of(0), Ring::full(ring.stage), work, once, true});
      UNROLL for (int block = 0; block < Config::kKBlocks; ++block) {
        for_each_box(p, tile, step * Config::kKBlocks + block,
                     BoxLoader{offset_of(block), Ring::full(ring.stage), work, once, tile.shares_b});
      }
    });
    if constexpr (Config::kGatherWarps > 0) {
      UNROLL for (int block = 0; block < Config::kKBlocks; ++block) {
        if (block > 0) gathers.advance(p, tile, step * Config::kKBlocks + block);
        gathers.copy(p, tile, step * Config::kKBlocks + block, offset_of(block));
      }
      Ring::full(ring.stage).arrive_after_copies();
    }
  }
}

}  // namespace kernel
