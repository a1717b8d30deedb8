#pragma once

// On the GPU a value is one number in one thread.

#include "codegen/kernel/types.hpp"

#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class T>
using V = T;

template <class T>
constexpr int kBits = 8 * sizeof(T);

FN double infinity() { return __longlong_as_double(0x7FF0000000000000); }
FN double not_a_number() { return __longlong_as_double(0x7FF8000000000000); }

template <class To, class From>
FN To cast(From x) {
  return To(x);
}

template <class To, class From>
FN To reinterpret(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

template <class T>
FN T where(bool condition, T x, T y) {
  return condition ? x : y;
}

#include "codegen/kernel/formats.hpp"

template <>
FN f32 decode<f16>(u32 code) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(code)));
  return x;
}

#if __CUDA_ARCH__ >= 890
constexpr bool kConvertsFp8 = true;

template <>
FN f32 decode<e4m3>(u32 code) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
  return decode<f16>(halves);
}
#else
constexpr bool kConvertsFp8 = false;
#endif

/// Two floats in one instruction, where there is one. Conversion to e5m2 always saturates, so it is not used.
template <class S>
FN u32 encode_pair(f32 low, f32 high) {
  u32 pair;
  if constexpr (kSame<S, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<S, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<S, e4m3> && kConvertsFp8) {
    asm("{.reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, %1, %2; cvt.u32.u16 %0, t;}" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    pair = encode<S>(low) | encode<S>(high) << 8;
  }
  return pair;
}

template <>
FN u32 encode<bf16>(f32 x) {
  return encode_pair<bf16>(x, 0);
}
template <>
FN u32 encode<f16>(f32 x) {
  return encode_pair<f16>(x, 0);
}
#if __CUDA_ARCH__ >= 890
template <>
FN u32 encode<e4m3>(f32 x) {
  return encode_pair<e4m3>(x, 0);
}
#endif

template <class S>
FN ComputeType<S> load(const Stored<S>* address) {
  return widen<S>(*address);
}

/// Returns `holds`, and fails a device-side assertion if it is false. `counts` is false in a tile's padding, where a
/// failure is ignored.
FN bool check(bool holds, bool counts, const char* message) {
#ifdef __CUDACC_RTC__
  if (counts && !holds) __assertfail(message, "postlude", 0, "kernel", 1);
#else
  if (counts && !holds) __assert_fail(message, "postlude", 0, "kernel");
#endif
  return holds;
}

/// The same for a kernel with wgmma. A call to the assertion's handler would make ptxas serialise every wgmma, so this
/// writes the cause to host memory at `record`, for the library to print, and then traps.
FN bool check(bool holds, bool counts, i64 record, i64 fault, i64 index) {
  if (counts && !holds) {
    if (record != 0) {
      reinterpret_cast<volatile i64*>(record)[1] = index;
      __threadfence_system();
      reinterpret_cast<volatile i64*>(record)[0] = fault;
      __threadfence_system();
    }
    __trap();
  }
  return holds;
}

/// Orders this thread's accesses to global memory with TMA's, which go through another proxy.
FN void fence_async_proxy_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// Programmatic dependent launch: a kernel's set-up overlaps the end of the one before it in the stream.
FN void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
FN void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
