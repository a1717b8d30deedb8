#pragma once

#include "backends/cuda/target.hpp"

namespace postlude::backends::cuda {

constexpr int kColumnUnit = 16;
constexpr int kLineBytes = 128;  // of K in one stage, and of one swizzled line
constexpr int kPatchRows = 16;

/// The shape of a block's tile and who computes it. kernel/tile.cuh has the picture.
struct Tiling {
  bool hopper;
  int warps;  // that share a tile; on Hopper, 4 means ping-pong
  int slabs;
  int cluster;
  int parts = 1;
  int groups = 1;
  int width = kColumnUnit;

  int rows() const { return warps * slabs * kPatchRows; }
  int columns() const { return parts * groups * width; }
  int strip() const { return width % 64 == 0 ? 64 : width % 32 == 0 ? 32 : 16; }
  int patches() const { return groups * width / strip() * slabs; }
  int stage_bytes() const { return (rows() + columns()) * kLineBytes; }
  int staging_warps() const { return hopper ? 8 : warps; }
  bool ping_pong() const { return hopper && warps == 4; }

  /// Such as "128x192p2": the tile; ping-pong, cooperative or mma.sync; and the cluster's height.
  std::string name() const;
  bool operator==(const Tiling&) const = default;
};

/// The most columns whose sums fit a thread's registers.
int widest_tile(DType operand_dtype, bool hopper);

/// The registers that a thread's sums take.
int accumulator_registers(const Tiling& tiling, DType operand_dtype);

/// Every tiling that holds what the stage needs held, with each group a multiple of `column_unit` wide.
std::vector<Tiling> candidate_tilings(const lowering::ProductStage& stage, bool hopper, int column_unit);

/// How many tiles there are along each axis. Rows are counted in clusters.
lowering::SlotCounts tile_counts(const lowering::ProductStage& stage, const Tiling& tiling);

}  // namespace postlude::backends::cuda
