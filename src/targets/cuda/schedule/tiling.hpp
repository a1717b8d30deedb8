#pragma once

#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

constexpr int kColumnUnit = 16;
constexpr int kLineBytes = 128;  // one row of A or column of B in one K block, which is also what the swizzle spans
constexpr int kSubtileRows = 16;

/// How a block's warps share the work.
enum class WarpSchedule : std::uint8_t {
  Cooperative,  // a producer, and two or three warpgroups that share each tile
  PingPong,  // a producer, and two warpgroups on alternate tiles, so that one's epilogue overlaps the other's mainloop
  Solo,      // a producer and one warpgroup, in a block small enough that the next kernel's can start beside it
  Multistage,  // no producer: every warp loads with cp.async and multiplies with mma.sync
};

/// How the blocks of a cluster are arranged, as M x N. Clusters of more than two leave multiprocessors idle.
enum class Cluster : std::uint8_t {
  Single,
  TwoByOne,  // one tile is above the other, and B is multicast to both
  OneByTwo,  // the tiles are side by side, and A is multicast to both
  SplitK,    // each block sums half of K, for the same tile
};

/// The shape of a block's tile, and who computes it. kernel/tile.cuh says where each thread's elements lie.
struct Tiling {
  WarpSchedule warp_schedule;
  int warps;            // that share a tile
  int mma_tiles;        // along M, that each warp works on
  int block_tiles = 1;  // tiles side by side in one block, which share A but have their own warps
  Cluster cluster = Cluster::Single;
  const Architecture* architecture = nullptr;

  bool swapped = false;  // B is wgmma's left operand, so that A need not be padded to a multiple of 64 rows
  int parts = 1;
  int groups = 1;
  int width = kColumnUnit;
  int subtile_columns = kColumnUnit;
  int loaded_rows = 0;  // of A, that a stage has room for: fewer than the tile's where A has fewer
  int k_blocks = 1;     // in one stage; a small tile has several, so that each stage still moves many bytes

  /// Whether sums reach the epilogue through shared memory (kernel/accumulate/split_k.cuh). That overwrites the ring,
  /// so such a block computes only one tile.
  bool sums_through_shared() const { return cluster == Cluster::SplitK || swapped; }
  int rows() const { return warps * mma_tiles * kSubtileRows; }
  int columns() const { return parts * groups * width; }
  /// In one warp's share of the tile.
  int subtiles() const { return groups * width / subtile_columns * mma_tiles; }
  /// How many tiles a cluster computes at once, along M and along N.
  int tiles_along_m() const { return cluster == Cluster::TwoByOne ? 2 : 1; }
  int tiles_along_n() const { return cluster == Cluster::OneByTwo ? 2 : block_tiles; }
  int k_splits() const { return cluster == Cluster::SplitK ? 2 : 1; }
  int cluster_size() const { return cluster == Cluster::Single ? 1 : 2; }
  int k_block_bytes() const { return (loaded_rows + block_tiles * columns()) * kLineBytes; }
  int stage_bytes() const { return k_blocks * k_block_bytes(); }
  int consumer_warps() const { return warp_schedule == WarpSchedule::PingPong ? 2 * warps : block_tiles * warps; }
  /// setmaxnreg moves registers between whole warpgroups, so a producer that gives up its own must be a warpgroup.
  int producer_warps() const {
    return warp_schedule == WarpSchedule::Multistage ? 0 : warp_schedule == WarpSchedule::Solo ? 1 : 4;
  }
  int threads() const { return 32 * (consumer_warps() + producer_warps()); }

  /// Such as "128x192p-2x1/64" or "64x128s-split-swapped/32": the tile, a letter for the warp schedule, the cluster,
  /// and the columns of an epilogue subtile.
  std::string name() const;
  bool operator==(const Tiling&) const = default;
};

/// Which kernel multiplies a stage's operands, and whether each operand is K-major in shared memory.
struct OperandForm {
  const Architecture* architecture;
  bool k_major_a;
  bool k_major_b;
};

/// The most columns whose sums fit a thread's registers.
int widest_tile(DType operand_dtype, const Architecture& architecture);

/// The registers that a thread's sums take.
int accumulator_registers(const Tiling& tiling, DType operand_dtype);

/// The registers that each consumer thread may use.
int consumer_registers(const Tiling& tiling);

/// The registers that each thread of a producer warpgroup keeps.
int producer_registers(const Tiling& tiling);

/// Every tiling that can finish the reductions over `stage.whole`, within one tile or across the blocks of a row.
std::vector<Tiling> candidate_tilings(const lowering::ProductStage& stage, const OperandForm& form, const Gpu& gpu);

/// How many tiles there are along each axis. Those of one block or cluster count as one.
lowering::SlotCounts tile_counts(const lowering::ProductStage& stage, const Tiling& tiling);

/// Whether the epilogue uses a reduction along rows that are wider than a tile.
inline bool reduces_across_blocks(const lowering::ProductStage& stage, const Tiling& tiling) {
  return stage.whole.contains(lowering::kColumn) && tiling.width < stage.extent(lowering::kColumn);
}

/// How many clusters a launch has. A persistent kernel has no more than fit the GPU at once.
int64_t launched_clusters(const lowering::ProductStage& stage, const Tiling& tiling, const Gpu& gpu);

/// How many stages' worth of K a block sums.
int64_t step_count(const lowering::ProductStage& stage, const Tiling& tiling);

}  // namespace postlude::codegen::cuda
