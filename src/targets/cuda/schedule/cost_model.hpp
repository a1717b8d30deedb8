#pragma once

#include <span>

#include "targets/cuda/schedule/rates.hpp"
#include "targets/cuda/schedule/work.hpp"

namespace postlude::codegen::cuda {

inline double real(int64_t x) { return static_cast<double>(x); }

/// The sizes of a product that may vary between calls.
struct ProductSizes {
  int64_t rows;
  int64_t k;  // of the average group, if it is grouped
  int64_t batch;
  int64_t row_groups;  // zero unless the rows are grouped

  /// Of B, that some row of a batch is multiplied by. Rows are taken to fall into groups evenly but at random.
  int64_t matrices() const { return std::clamp<int64_t>(row_groups, 1, rows); }
  /// A group's last tile is half empty on average.
  int64_t row_tiles(int64_t tile_rows) const {
    return std::max(matrices(), ceil_div(rows, tile_rows) + matrices() / 2);
  }
};

/// What decoding B costs a kernel.
struct DecodingCost {
  double instructions = 0;   // roughly, that a thread issues for each pair of weights
  double shared_cycles = 0;  // and that shared memory is busy for a warp's
  int short_line_bytes = 0;  // of the packed boxes, if their lines do not run along K
};

/// One kernel, as the cost model sees it. Nothing here depends on `ProductSizes`.
struct Candidate {
  Tiling tiling;
  OperandForm form;
  DType operand_dtype;
  int64_t columns;       // of the product, with all its parts and groups
  int64_t column_tiles;  // that cover them, counting those of a block or cluster as one
  int64_t together;      // tiles of a row that wait for each other, or 1
  int most_k_splits;
  int stages;
  int resident_blocks;  // that fit a multiprocessor's shared memory
  int late_subtiles;    // that are loaded only once the tile's epilogue has begun
  double epilogue;      // instructions that a thread issues for each strip
  double penalty;       // a factor on its time, for spilled registers and the like
  DecodingCost decoding{};
  bool gathers_a = false;
  bool gathers_b = false;
  bool follows_kernel = false;  // another of the same call writes its A
};

/// A way to run a product.
struct Choice {
  int candidate;
  int k_splits;
  double cycles;  // roughly; only the order that this puts choices in matters
};

/// Roughly how long a candidate takes, with its last wave split `k_splits` ways.
double estimate_cycles(const Candidate& candidate, int k_splits, const ProductSizes& sizes, const Gpu& gpu,
                       const Rates& rates);

/// Estimates each way that suits these sizes, in no particular order. It reads nothing but its arguments.
std::vector<Choice> estimate_choices(std::span<const Candidate> candidates, const ProductSizes& sizes, const Gpu& gpu,
                                     const Rates& rates = {});

}  // namespace postlude::codegen::cuda
