#pragma once

// Wrappers for the instructions that every supported GPU has. Shared memory is addressed by byte offset into one
// dynamic allocation, which is aligned to 1,024 bytes.

#include "targets/cuda/kernel/scalar.cuh"

extern __shared__ __align__(1024) char shared[];

FN u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }
FN int lane() { return threadIdx.x % 32; }
/// The shuffle tells the compiler that the index is uniform across the warp, so it can use uniform registers.
FN int warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// Loads four 8 x 8 matrices of 16-bit elements. Each lane gives the `offset` of one row.
template <bool kTransposed>
FN void load_matrices(u32* r, u32 offset) {
#define POSTLUDE_LDMATRIX(modifier)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                            \
               : "r"(shared_address(offset))                                               \
               : "memory")
  if constexpr (kTransposed) {
    POSTLUDE_LDMATRIX(".trans");
  } else {
    POSTLUDE_LDMATRIX("");
  }
}
