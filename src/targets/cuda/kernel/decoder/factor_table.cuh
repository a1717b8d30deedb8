#pragma once

// A warp's table of one factor, such as a scale, for its own lines and a stretch of K. Each lane computes a few
// entries, from loads that were issued a stretch earlier, so that nothing waits for memory. A factor can thus be any
// function of any tensors, in any layout.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/common.cuh"
#include "targets/cuda/kernel/vector.cuh"

namespace kernel {

/// If later steps' factors come next in memory, this has L2 fetch their whole line. Otherwise some lane of a warp would
/// have to wait for memory at almost every step.
template <bool kLaterAreNext, class T>
FN void fetch_factor(T& factor, const void* address) {
  if constexpr (Config::kX9 && kLaterAreNext && sizeof(T) <= 4) {
    u32 bits;
    if constexpr (sizeof(T) == 1) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bits) : "l"(address));
    if constexpr (sizeof(T) == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bits) : "l"(address));
    if constexpr (sizeof(T) == 4) asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(bits) : "l"(address));
    factor = reinterpret<T>(bits);
  } else {
    factor = *static_cast<const T*>(address);
  }
}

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
  store_factor<bf16>(rest_at, rest == rest ? rest : 0);  // an infinity loses nothing
}

}  // namespace kernel
