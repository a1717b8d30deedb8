#pragma once

#include "targets/cpu/schedule/method.hpp"

namespace postlude::codegen::cpu {

/// How a product stage is cut into tasks, tiles and cache blocks.
struct Blocking {
  Method method;
  bool whole_panel = false;  // whether the epilogue runs once a tile, rather than on each strip

  int64_t rows = 0;  // a tile has `rows` rows and `groups` groups of columns, each `width` wide
  int64_t groups = 0;
  int64_t width = 0;
  int64_t columns = 0;  // of a whole tile: parts * groups * width
  int64_t slice_k = 0;  // the part of K that one task multiplies: all of it, unless K is split (see slices.hpp)
  int64_t slices = 1;
  int64_t block_columns = 0;  // a block is the piece of B that is packed to stay in L2
  int64_t block_k = 0;
  int64_t packed_bytes = 0;  // the size of each thread's buffer for packed B
  bool keeps_b = false;      // whether that buffer holds all of a tile's blocks, so that the tiles below reuse them
  int64_t tiles_per_task = 1;

  int64_t epilogue_rows() const { return whole_panel ? rows : method.tile_rows; }
  lowering::SlotCounts tiles(const lowering::ProductStage& stage) const;
  /// Where K is split, each slice of a tile counts as a tile.
  int64_t tile_count(const lowering::ProductStage& stage) const {
    return tiles(stage).total() * stage.batch_count() * slices;
  }
  /// A tile's rows and columns, a block's K, and the number of slices, as in `96x256x384/1`.
  std::string name() const;
};

/// The widest tile that suits the cache.
constexpr int64_t kUsualColumns = 512;

/// The blockings that a stage could have, the likeliest to be fastest first.
std::vector<Blocking> rank_blockings(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                     const Method& method, bool whole_panel, const Processor& processor);

}  // namespace postlude::codegen::cpu
