#pragma once

#include "targets/cuda/emit/decoding/thread_values.hpp"
#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

/// Expressions for one of a thread's pairs in a stage (kernel/decoder/pairs.cuh).
struct DecodedPair {
  std::string value;
  std::optional<std::string> scale_of_sums;  // if it ends a group whose sums are scaled
};

/// The pair is in the thread's `r`-th column of the tile, and among the `chunk`-th eight values of K. The reads of shared
/// memory that it needs go to `reads`.
DecodedPair decode_pair(Code& reads, ThreadValues& values, const Schedule& schedule, DType dtype, int r, int chunk);

}  // namespace postlude::codegen::cuda
