#pragma once

// Wrappers for the instructions that Ampere added: cp.async, and mma.sync for each type of operand.

#include "targets/cuda/kernel/ptx/common.cuh"

template <class T>
FN void cp_async_16_bytes(u32 address, const T* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

/// The same if `reads`. Otherwise it writes zeros, and `source` may be any address.
FN void cp_async_16_bytes_or_zeros(u32 address, const void* source, bool reads) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(reads ? 16 : 0)
               : "memory");
}

FN void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's committed groups of copies are still in flight.
template <int kPending>
FN void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FN u32 round_to_tf32(u32 bits) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(reinterpret<f32>(bits)));
  return rounded;
}

#define POSTLUDE_MMA(shape_and_types, constraint)                                                           \
  asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// Adds a 16 x 8 product over 32 bytes of K to each thread's four sums. Operands of type f32 are read as tf32.
template <class Operand>
FN void mma(ComputeType<Operand>* sums, const u32* a, const u32* b) {
  if constexpr (kSame<Operand, i8>) {
    POSTLUDE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (kSame<Operand, bf16>) {
    POSTLUDE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<Operand, f16>) {
    POSTLUDE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    POSTLUDE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  }
}

/// Adds a 16 x 8 product over 8 elements of K to each thread's four sums. Only Hopper and later GPUs have `kAtOnce`,
/// and Hopper needs it to reach its full speed.
template <bool kAtOnce>
FN void mma_f64(f64* sums, const f64 (&a)[4], f64 b0, f64 b1) {
  if constexpr (kAtOnce) {
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
          : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
          : "d"(a[i]), "d"(i < 2 ? b0 : b1));
    }
  }
}
