#pragma once

#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

constexpr int kColumnUnit = 16;
constexpr int kLineBytes = 128;  // of K in one block of an operand, and of one swizzled line
constexpr int kPatchRows = 16;

/// Who multiplies a block's tiles.
enum class Crew : std::uint8_t {
  Cooperative,  // two or three warpgroups share each tile
  PingPong,     // two warpgroups take turns, so that one's epilogue runs behind the other's product
  Solo,         // one warpgroup, in a block small enough that the next kernel's can set itself up beside it
  Warps,        // mma.sync
};

/// What the two blocks of a cluster share. Larger clusters strand multiprocessors, and gain nothing.
enum class Pairing : std::uint8_t {
  None,
  Stacked,  // one tile is above the other, and B is fetched once for both
  Abreast,  // the tiles are side by side, and A is fetched once
  Split,    // each sums half of K, for one tile
};

/// The shape of a block's tile and who computes it. kernel/tile.cuh has the picture.
struct Tiling {
  Crew crew;
  int warps;  // that share a tile
  int slabs;
  int across = 1;  // tiles side by side in one block, each with warps of its own, which share A
  Pairing pairing = Pairing::None;

  bool swapped = false;  // B is wgmma's left operand, so that A need not be padded to a multiple of 64 rows
  int parts = 1;
  int groups = 1;
  int width = kColumnUnit;
  int strip = kColumnUnit;  // the columns of a patch
  int loaded_rows = 0;      // that a stage has room for: fewer than the tile's where A has fewer
  int depth_blocks = 1;     // in one stage, so that a small tile still moves a good amount at a time

  bool hopper() const { return crew != Crew::Warps; }
  /// Whether sums reach the epilogue through shared memory, as kernel/gather.cuh has it. A block then has one tile.
  bool gathers() const { return pairing == Pairing::Split || swapped; }
  int rows() const { return warps * slabs * kPatchRows; }
  int columns() const { return parts * groups * width; }
  int patches() const { return groups * width / strip * slabs; }
  /// How many tiles a cluster has, one above the other and side by side.
  int stacked() const { return pairing == Pairing::Stacked ? 2 : 1; }
  int abreast() const { return pairing == Pairing::Abreast ? 2 : across; }
  int splits() const { return pairing == Pairing::Split ? 2 : 1; }
  int cluster() const { return pairing == Pairing::None ? 1 : 2; }
  int block_bytes() const { return (loaded_rows + across * columns()) * kLineBytes; }
  int stage_bytes() const { return depth_blocks * block_bytes(); }
  int consumer_warps() const { return crew == Crew::PingPong ? 2 * warps : across * warps; }
  /// Registers are handed over by whole warpgroups, so a producer that gives them up needs one of its own.
  int threads() const { return 32 * (consumer_warps() + (crew == Crew::Warps ? 0 : crew == Crew::Solo ? 1 : 4)); }

  /// Such as "128x192p/64" or "64x128s-split-swapped/32": the tile, the crew's initial, and the strip.
  std::string name() const;
  bool operator==(const Tiling&) const = default;
};

/// Which kernel multiplies a stage's operands, and whether each one's lines run along K.
struct OperandForm {
  bool hopper;
  bool depth_major_a;
  bool depth_major_b;
};

/// The most columns whose sums fit a thread's registers.
int widest_tile(DType operand_dtype, bool hopper);

/// The registers that a thread's sums take.
int accumulator_registers(const Tiling& tiling, DType operand_dtype);

/// The registers that each thread of the crew may use.
int register_budget(const Tiling& tiling);

/// Every tiling that holds what the stage needs held, alone or with the others of its row.
std::vector<Tiling> candidate_tilings(const lowering::ProductStage& stage, const OperandForm& form, const Gpu& gpu);

/// How many tiles there are along each axis. Those of one block or cluster count as one.
lowering::SlotCounts tile_counts(const lowering::ProductStage& stage, const Tiling& tiling);

/// Whether the tiles of a row must exchange their reductions.
inline bool exchanges(const lowering::ProductStage& stage, const Tiling& tiling) {
  return stage.whole.contains(lowering::kColumn) && tiling.width < stage.extent(lowering::kColumn);
}

/// How many clusters a launch has. Hopper's stay, and go from tile to tile, unless they gather.
int64_t launched_clusters(const lowering::ProductStage& stage, const Tiling& tiling, const Gpu& gpu);

/// How many stages' worth of K a block sums.
int64_t step_count(const lowering::ProductStage& stage, const Tiling& tiling);

}  // namespace postlude::codegen::cuda
