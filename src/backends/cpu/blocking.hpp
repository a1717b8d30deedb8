#pragma once

#include "backends/cpu/target.hpp"

namespace postlude::backends::cpu {

/// How a product stage is cut into tasks, cache blocks and register tiles.
struct Blocking {
  DType real;  // what products are summed in
  int lanes;
  int tile_rows;
  int tile_vectors;
  bool dots;  // no packing: see dot_mainloop.hpp

  int64_t rows = 0;  // a task's tile, as rows by groups by columns
  int64_t groups = 0;
  int64_t width = 0;
  int64_t pitch = 0;
  int64_t block_columns = 0;
  int64_t block_depth = 0;
  bool whole_panel = false;

  int64_t epilogue_rows() const { return whole_panel ? rows : tile_rows; }
};

/// The widest tile that suits the cache.
constexpr int64_t kUsualColumns = 512;

Blocking choose_blocking(const lowering::ProductStage& stage, const Processor& processor, bool may_use_dots);

}  // namespace postlude::backends::cpu
