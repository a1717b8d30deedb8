#pragma once

#include "backends/cuda/target.hpp"

namespace postlude::backends::cuda {

constexpr int kColumnUnit = 16;
constexpr int kLineBytes = 128;  // of K in one block of an operand, and of one swizzled line
constexpr int kPatchRows = 16;

/// Who multiplies a block's tiles.
enum class Crew : std::uint8_t {
  Cooperative,  // two warpgroups share each tile
  PingPong,     // two warpgroups take turns, so that one's epilogue runs behind the other's product
  Solo,         // one warpgroup, in a block small enough that the next kernel's can set itself up beside it
  Warps,        // mma.sync
};

/// The shape of a block's tile and who computes it. kernel/tile.cuh has the picture.
struct Tiling {
  Crew crew;
  int warps;  // that share a tile
  int slabs;
  int cluster;
  int across = 1;  // tiles side by side in one block, each with warps of its own, which share A
  int parts = 1;
  int groups = 1;
  int width = kColumnUnit;
  int strip = kColumnUnit;  // the columns of a patch
  int loaded_rows = 0;      // that a stage has room for: fewer than the tile's where A has fewer
  int depth_blocks = 1;     // in one stage, so that a small tile still moves a good amount at a time

  bool hopper() const { return crew != Crew::Warps; }
  int rows() const { return warps * slabs * kPatchRows; }
  int columns() const { return parts * groups * width; }
  int patches() const { return groups * width / strip * slabs; }
  int block_bytes() const { return (loaded_rows + across * columns()) * kLineBytes; }
  int stage_bytes() const { return depth_blocks * block_bytes(); }
  int consumer_warps() const { return crew == Crew::PingPong ? 2 * warps : across * warps; }
  /// Registers are handed over by whole warpgroups, so a producer that gives them up needs one of its own.
  int threads() const { return 32 * (consumer_warps() + (crew == Crew::Warps ? 0 : crew == Crew::Solo ? 1 : 4)); }

  /// Such as "128x192p2/64": the tile, the crew's initial, the cluster's height and the strip.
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

/// Every tiling that holds what the stage needs held, alone or with the others of its row.
std::vector<Tiling> candidate_tilings(const lowering::ProductStage& stage, const OperandForm& form, const Gpu& gpu);

/// How many tiles there are along each axis. Rows are counted in clusters, and columns in blocks.
lowering::SlotCounts tile_counts(const lowering::ProductStage& stage, const Tiling& tiling);

/// Whether the tiles of a row must exchange their reductions.
inline bool exchanges(const lowering::ProductStage& stage, const Tiling& tiling) {
  return stage.whole.contains(lowering::kColumn) && tiling.width < stage.extent(lowering::kColumn);
}

/// How many clusters a launch has. Hopper's stay, and go from tile to tile.
int64_t launched_clusters(const lowering::ProductStage& stage, const Tiling& tiling, const Gpu& gpu);

/// How many stages' worth of K there are.
int64_t step_count(const lowering::ProductStage& stage, const Tiling& tiling);

}  // namespace postlude::backends::cuda
