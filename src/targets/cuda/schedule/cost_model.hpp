#pragma once

#include <span>

#include "targets/cuda/schedule/rates.hpp"
#include "targets/cuda/schedule/work.hpp"

namespace postlude::codegen::cuda {

/// The sizes of a product that may vary between calls.
struct ProductSizes {
  int64_t rows;
  int64_t k;
  int64_t batch;
  int64_t row_groups;  // zero unless the product is grouped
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
  int resident_blocks;               // that fit a multiprocessor's shared memory
  int late_subtiles;                 // that are loaded only once the tile's epilogue has begun
  double epilogue;                   // instructions that a thread issues for each strip
  double penalty;                    // a factor on its time, for spilled registers and the like
  double decoding_instructions = 0;  // these two are a `Decoder`'s
  double decoding_shared_cycles = 0;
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
