#pragma once

#include <limits>

#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

constexpr int kColumnUnit = 16;
constexpr int kLineBytes = 128;  // one row of A or column of B in one K block, which is also what the swizzle spans
constexpr int kSubtileRows = 16;
constexpr int kTransposedBoxLines = 64;  // in a box that is not K-major: 128 bytes of 16-bit elements

/// How a block's warps share the work.
enum class WarpSchedule : std::uint8_t {
  Cooperative,  // a producer, and two or three warpgroups that share each tile
  PingPong,  // a producer, and two warpgroups on alternate tiles, so that one's epilogue overlaps the other's mainloop
  Solo,      // a producer and a warpgroup or two, in a block so small that the next kernel's can start beside it
  Multistage,  // no producer: every warp loads with cp.async and multiplies with mma.sync
};

/// How the tiles of a multicasting cluster are arranged, as M x N. Clusters of more than two leave multiprocessors
/// idle.
enum class Cluster : std::uint8_t {
  Single,
  TwoByOne,  // one tile is above the other, and B is multicast to both
  OneByTwo,  // the tiles are side by side, and A is multicast to both
};

/// The shape of a block's tile, and who computes it. kernel/tile.cuh says where each thread's elements lie.
struct Tiling {
  WarpSchedule warp_schedule;
  int warps;            // that share a tile
  int mma_tiles;        // along M, that each warp works on
  int block_tiles = 1;  // tiles side by side in one block, which share A but have their own warps
  Cluster cluster = Cluster::Single;
  const Architecture* architecture = nullptr;

  bool swapped = false;           // B is wgmma's left operand, so that the tile's rows need not be a multiple of 64
  bool splits_in_memory = false;  // the blocks that share a tile's K are no cluster, so there may be any number of them
  bool gathers = false;           // the rows of an operand, which takes all of the producer's warps
  int accumulators = 1;           // that take turns in the mainloop. Each has all of the tile's columns
  int parts = 1;
  int groups = 1;
  int width = kColumnUnit;
  int subtile_columns = kColumnUnit;
  int loaded_rows = 0;      // of A, that a stage has room for: fewer than the tile's in a kernel for few rows
  int loaded_columns = 0;   // the same for B: more than the tile's where it does not fill its last box
  int k_blocks = 1;         // in one stage; a small tile has several, so that each stage still moves many bytes
  int packed_bytes = 0;     // that a decoded B takes in a stage, after the K blocks, which then hold only A
  int resident_blocks = 1;  // that must fit a multiprocessor together

  /// A warp's epilogue works on one strip at a time. Unless the operands are swapped, that is what it has summed.
  int strips() const { return swapped ? (loaded_rows + kSubtileRows - 1) / kSubtileRows : warps; }
  int rows() const { return strips() * mma_tiles * kSubtileRows; }
  /// The kernel is right for a product of up to this many rows, at any batch and K.
  int64_t most_rows() const { return loaded_rows < rows() ? loaded_rows : std::numeric_limits<int64_t>::max(); }
  int columns() const { return parts * groups * width; }
  /// In one strip.
  int subtiles() const { return groups * width / subtile_columns * mma_tiles; }
  /// How many tiles a cluster computes at once, along M and along N.
  int tiles_along_m() const { return cluster == Cluster::TwoByOne ? 2 : 1; }
  int tiles_along_n() const { return cluster == Cluster::OneByTwo ? 2 : block_tiles; }
  bool multicasts() const { return cluster != Cluster::Single; }
  /// The blocks that take a work item together.
  int item_blocks() const { return multicasts() ? 2 : 1; }
  int k_block_bytes() const { return (loaded_rows + block_tiles * loaded_columns) * kLineBytes; }
  int stage_bytes() const { return k_blocks * k_block_bytes() + packed_bytes; }
  int consumer_warps() const { return warp_schedule == WarpSchedule::PingPong ? 2 * warps : block_tiles * warps; }
  /// setmaxnreg moves registers between whole warpgroups, so a producer that gives up its own must be a warpgroup.
  int producer_warps() const {
    return warp_schedule == WarpSchedule::Multistage ? 0 : warp_schedule == WarpSchedule::Solo ? 1 : 4;
  }
  int gather_warps() const { return !gathers ? 0 : producer_warps() > 0 ? producer_warps() : consumer_warps(); }
  int threads() const { return 32 * (consumer_warps() + producer_warps()); }

  /// How many pieces a warpgroup sums each stage in: two where fp8's second set of sums would not fit its registers.
  int pieces(DType operand_dtype) const {
    return ir::is_float8(operand_dtype) && !swapped && mma_tiles * columns() > 192 ? 2 : 1;
  }
  /// The N of one wgmma.
  int wgmma_columns(DType operand_dtype) const {
    return swapped ? loaded_rows : columns() / (mma_tiles > 1 ? 1 : pieces(operand_dtype));
  }

  bool decodes() const { return packed_bytes > 0; }
  /// The values of K in a stage, if they have 16 bits.
  int depth() const { return k_blocks * kLineBytes / 2; }
  /// Of each part, that one warp decodes.
  int warp_columns() const { return groups * width / warps; }
  /// A thread's `r`-th column of a part that it decodes. `swapped_column` in kernel/accumulate/partial_sums.cuh must
  /// agree.
  int decoded_column(int thread, int r, bool are_adjacent) const {
    const int quad = thread % 32 / 4;
    return thread / 32 * warp_columns() + (are_adjacent ? quad * warp_columns() / 8 + r : 8 * r + quad);
  }
  /// How many slices of 16 values of K are decoded before they are multiplied.
  int batch_slices() const { return multiplies_sync() ? 1 : std::min(k_blocks, columns() > 16 * warps ? 2 : 4); }
  /// Whether a decoded B is multiplied by mma.sync, which for few rows is as fast as wgmma.
  bool multiplies_sync() const { return architecture->mma == Mma::MmaSync || loaded_rows <= 16; }

  /// Such as "128x192p-2x1/64" or "16x128s-swapped-split4/32": the tile, a letter for the warp schedule, the cluster,
  /// the split of K ("spread" if it goes through memory), and the columns of an epilogue subtile. A kernel that decodes
  /// B also gives its warps, a stage's K and the blocks on a multiprocessor, as in "16x128s-w4k256b3/32".
  std::string name(int k_splits) const;
  bool operator==(const Tiling&) const = default;
};

/// Which kernel multiplies a stage's operands, and whether each operand is K-major in shared memory.
struct OperandForm {
  const Architecture* architecture;
  bool k_major_a;
  bool k_major_b;
  bool interleaves_parts = false;  // B's two parts alternate along its N-major lines, and are loaded as one matrix
};

/// The most columns whose sums fit a thread's registers.
inline int widest_tile(DType operand_dtype) { return operand_dtype == DType::Float64 ? 128 : 256; }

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

/// How many stages' worth of K a tile sums.
template <class Number>
Number step_count(const Tiling& tiling, const Number& k, DType operand_dtype) {
  return ceil_div(k * ir::bytes_of(operand_dtype), int64_t{kLineBytes} * tiling.k_blocks);
}

}  // namespace postlude::codegen::cuda
