#pragma once

#include "targets/cpu/schedule/method.hpp"

namespace postlude::codegen::cpu {

/// How a product stage is cut into tasks, tiles and cache blocks.
struct Blocking {
  Method method;
  bool whole_panel = false;  // whether the epilogue runs once a tile, rather than on each strip

  int64_t rows = 0;  // a tile, as rows by groups by columns
  int64_t groups = 0;
  int64_t width = 0;
  int64_t columns = 0;  // with all its parts and groups
  int64_t depth = 0;    // of each slice of K, which is a task's to multiply: see slices.hpp
  int64_t slices = 1;
  int64_t block_columns = 0;
  int64_t block_depth = 0;
  int64_t packed_bytes = 0;  // of B, for each thread
  bool keeps_b = false;      // whether that holds all of a tile's blocks, for the tiles below to use again
  int64_t tiles_per_task = 1;

  int64_t epilogue_rows() const { return whole_panel ? rows : method.tile_rows; }
  lowering::SlotCounts tiles(const lowering::ProductStage& stage) const;
  /// Each slice of a tile counts.
  int64_t tile_count(const lowering::ProductStage& stage) const {
    return tiles(stage).total() * stage.batch_count() * slices;
  }
  /// A tile's rows and columns, a block's depth, and the slices, as in `96x256x384/1`.
  std::string name() const;
};

/// The widest tile that suits the cache.
constexpr int64_t kUsualColumns = 512;

/// The blockings that a stage could have, the likeliest to be fastest first.
std::vector<Blocking> rank_blockings(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                     const Method& method, bool whole_panel, const Processor& processor);

}  // namespace postlude::codegen::cpu
