#pragma once

// A warp's table of one factor, such as a scale, for its own lines and a stretch of K. Each lane computes a few
// entries, from loads that were issued a stretch earlier, so that nothing waits for memory. A factor can thus be any
// function of any tensors, in any layout.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/common.cuh"
#include "targets/cuda/kernel/vector.cuh"

namespace kernel {

/// A lane's `index`-th entry. It takes `kNeighbours` in a row. Lanes that are left over repeat the work of others.
template <int kLines, int kKs, bool kKFirst, int kNeighbours>
struct FactorEntry {
  u32 line, k;

  FN explicit FactorEntry(int index) {
    const u32 place = (threadIdx.x % 32 + index / kNeighbours * 32) * kNeighbours % (kLines * kKs);
    line = kKFirst ? place / kKs : place % kLines;
    k = (kKFirst ? place % kKs : place / kLines) + index % kNeighbours;
  }
};

FN u32 factor_tables_of(int warp) { return Config::kFactorsAt + warp * Config::kFactorBytes; }

template <class S>
FN void store_factor(u32 at, f32 factor) {
  *reinterpret_cast<Stored<S>*>(shared + at) = narrow<S>(factor);
}

/// Stores a factor as the sum of two bfloat16s, so that a product with it is rounded only once.
FN void store_split_factor(u32 at, u32 rest_at, f32 factor) {
  const f32 rest = factor - convert<bf16>(factor);
  store_factor<bf16>(at, factor);
  store_factor<bf16>(rest_at, rest == rest ? rest : 0);  // the rest of an infinity would be NaN
}

}  // namespace kernel
