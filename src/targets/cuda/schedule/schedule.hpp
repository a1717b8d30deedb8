#pragma once

#include "targets/cuda/schedule/accesses.hpp"
#include "targets/cuda/schedule/decoding/block_scales.hpp"
#include "targets/cuda/schedule/decoding/decoder.hpp"
#include "targets/cuda/schedule/operands.hpp"

namespace postlude::codegen::cuda {

/// The queue through which the dynamic tile scheduler announces tiles (kernel/scheduler/dynamic.cuh).
constexpr int kTileQueueLength = 4;
constexpr int kTileQueueEntryBytes = 24;

/// A tiling, fitted into shared memory. This is the one definition of shared memory's layout, which is in order: the
/// ring of stages, the epilogue's staging slots, each warp's tables of factors, the look-up tables, the barriers, and
/// the tile queue or a prologue's scratch memory.
struct Schedule {
  Tiling tiling;
  SharedPasses shared_passes;
  Accesses accesses;
  bool grouped_rows = false;
  bool dynamic_scheduler = false;
  bool may_split = false;  // the kernel can have the split-K reduction; once it is chosen, whether it has
  int stages = 0;
  int slots = 1;         // for each warp
  bool unrolled = true;  // a very long epilogue loops over a fragment instead, or it would take minutes to compile
  std::optional<Decoder> decoder{};
  BlockScales block_scales{};
  bool has_prologue = false;

  const std::vector<EpiloguePass>& passes() const { return *shared_passes; }

  /// wgmma reads all of a tile's rows of A, loaded or not, so the last stage may need padding after it.
  int ring_bytes() const {
    return stages * tiling.stage_bytes() +
           (tiling.swapped ? 0 : std::max(0, tiling.rows() * kLineBytes - tiling.k_block_bytes()));
  }
  /// Without persistence there is no next tile to load, so the slots can reuse the ring's memory.
  int staging_at() const { return tiling.architecture->is_persistent || tiling.swapped ? ring_bytes() : 0; }
  int staging_warps() const { return decoder ? std::min(tiling.warps, tiling.strips()) : tiling.consumer_warps(); }
  int factors_at() const {
    return std::max(ring_bytes(), staging_at() + staging_warps() * slots * accesses.slot_bytes);
  }
  int factor_bytes() const { return decoder ? decoder->factor_bytes : block_scales.bytes; }
  int look_ups_at() const { return factors_at() + tiling.consumer_warps() * factor_bytes(); }
  int barriers_at() const { return look_ups_at() + (decoder ? decoder->look_up_bytes : 0); }
  int table_bytes() const { return barriers_at() - factors_at(); }
  /// Only TMA needs mbarriers: two for each stage, one for each slot, and one for a prologue.
  int barrier_count() const {
    return tiling.architecture->has_tma ? 2 * stages + tiling.consumer_warps() * slots + (has_prologue ? 1 : 0) : 0;
  }
  int tile_queue_at() const { return barriers_at() + 8 * barrier_count(); }
  /// A prologue's reductions. Without TMA nothing is loaded until they end, so they can use the ring.
  int prologue_at() const { return tiling.architecture->has_tma ? tile_queue_at() : 0; }
  int shared_bytes() const {
    if (has_prologue) return std::max(tile_queue_at(), prologue_at() + 8 * tiling.consumer_warps());
    return tile_queue_at() + (dynamic_scheduler ? kTileQueueLength * kTileQueueEntryBytes : 0);
  }
};

/// Sets a schedule's stages and slots, and whether it may split K. Returns whether they fit.
bool fit_shared_memory(Schedule& schedule, const lowering::ProductStage& stage, const Gpu& gpu);

/// Empty if the tiling leaves no room for a ring.
std::optional<Schedule> fit_schedule(AccessPlanner& planner, const lowering::Lowering& lowering,
                                     const lowering::ProductStage& stage, const Tiling& tiling,
                                     const Settings& settings);

}  // namespace postlude::codegen::cuda
