#pragma once

#include "targets/cpu/schedule/problem.hpp"

namespace postlude::codegen::cpu {

/// How a product stage is cut into tasks, tiles and cache blocks. A search has plain numbers here, and a plan has
/// sizes.
template <class Number>
struct Blocks {
  Method method;
  bool whole_panel = false;  // whether the epilogue runs once a tile, rather than on each strip

  Number rows = 0;  // a tile has `rows` rows and `groups` groups of columns, each `width` wide
  Number groups = 0;
  Number width = 0;
  Number columns = 0;  // of a whole tile: parts * groups * width
  /// The part of K that one task multiplies: all of it, unless K is split (see slices.hpp). Where K is grouped, this is
  /// only the most that the thread can keep packed, and a task may have more.
  Number slice_k = 0;
  Number slices = 1;
  Number block_columns = 0;  // a block is the piece of B that is packed to stay in L2
  Number block_k = 0;
  Number keeps_b = 0;  // 1 if a thread keeps all of a tile's blocks packed, so that the tiles below reuse them
  Number tiles_per_task = 1;

  Number epilogue_rows() const { return whole_panel ? rows : method.tile_rows; }
  Number block_bytes(DType operand) const { return block_columns * column_bytes(block_k, operand); }
  Number panel_bytes(DType operand) const {
    return round_up(columns, method.tile_columns) * column_bytes(slice_k, operand);
  }
  /// The size of each thread's buffer for packed B.
  Number packed_bytes(DType operand) const {
    if (method.loop != Method::Loop::Packed) return 0;
    return keeps_b * panel_bytes(operand) + (1 - keeps_b) * block_bytes(operand);
  }
  Number column_bytes(const Number& k, DType operand) const {
    return round_up(ceil_div(k, method.k_per_word(operand)), method.lanes) * method.word_bytes();
  }
};

using Candidate = Blocks<int64_t>;

/// An odd number of vectors from one row to the next spreads the rows over the cache's sets.
inline Size made_odd(const Size& count) { return floor_div(count, 2) * 2 + 1; }

/// A block's K where the epilogue magnifies errors. It depends on nothing else, so a product that is recomputed,
/// whether alone or beside another, gets the same sums.
template <class Number>
Number steady_block_k(const Number& k, const Method& method) {
  constexpr int64_t kLongest = 128;
  return round_up(ceil_div(k, ceil_div(k, kLongest)), int64_t{method.lanes});
}

struct Blocking : Blocks<Size> {
  /// The size of each thread's buffer for packed A.
  Size packed_a_bytes(DType operand) const {
    if (method.decodes_in_registers())
      return rows * (round_up(slice_k, std::max(method.k_unit, method.lanes)) + method.lanes) * method.word_bytes();
    if (method.a == Method::Packing::InPlace) return 0;
    const Size vectors = made_odd(ceil_div(block_k, method.lanes * method.k_per_word(operand)));
    return method.packed_rows() * vectors * method.lanes * method.word_bytes();
  }
  lowering::SlotCounts tiles(const lowering::ProductStage& stage) const {
    return count_tiles(stage, rows, groups, width);
  }
  /// Where K is split, each slice of a tile counts as a tile.
  Size tile_count(const lowering::ProductStage& stage) const {
    return tiles(stage).total() * stage.batch_count() * slices;
  }

  /// Of the blockings that the stage could have had, this one first and then the likeliest to be fastest. Each gives a
  /// tile's rows and columns, a block's K, and the number of slices, as in `96x256x384/1`.
  std::vector<std::string> names;
  bool is_steady = false;  // whether `steady_block_k` cuts K
};

/// The widest tile that suits the cache.
constexpr int64_t kUsualColumns = 512;

/// The blocking that is named, if the stage can have it, and else the likeliest to be fastest at each size.
Blocking choose_blocking(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const Method& method,
                         bool whole_panel, const Processor& processor, const std::string& name);

}  // namespace postlude::codegen::cpu
