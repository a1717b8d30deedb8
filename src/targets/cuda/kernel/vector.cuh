#pragma once

// Neighbouring elements that one thread moves with one instruction.

#include "targets/cuda/kernel/scalar.cuh"

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

/// A built-in type of `kBytes`, which moves in one instruction. The compiler would move a struct one member at a time.
template <int kBytes>
using Whole =
    Either<kBytes == 16, uint4, Either<kBytes == 8, uint2, Either<kBytes == 4, u32, Either<kBytes == 2, u16, u8>>>>;

template <int kCount, class T>
FN Whole<kCount * sizeof(T)> load_whole(const T* first) {
  return *reinterpret_cast<const Whole<kCount * sizeof(T)>*>(first);
}

template <int kCount, class T>
FN Vector<T, kCount> load_vector(const T* first) {
  if constexpr (kCount == 1) return {*first};
  auto whole = load_whole<kCount>(first);
  // These keep the compiler from cutting the load up again.
  if constexpr (sizeof whole == 16) asm("" : "+r"(whole.x), "+r"(whole.y), "+r"(whole.z), "+r"(whole.w));
  if constexpr (sizeof whole == 8) asm("" : "+r"(whole.x), "+r"(whole.y));
  return reinterpret<Vector<T, kCount>>(whole);
}

FN void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class T, int kCount>
FN void store_vector(T* first, const Vector<T, kCount>& vector) {
  if constexpr (kCount == 1) {
    *first = vector.at[0];
  } else {
    *reinterpret_cast<Whole<sizeof vector>*>(first) = reinterpret<Whole<sizeof vector>>(vector);
  }
}

template <class S, class T, int kCount>
FN Vector<Stored<S>, kCount> narrow_all(const T (&values)[kCount]) {
  if constexpr (kIsSmallFloat<S> && kSame<T, f32> && kCount > 1) {
    Vector<Either<sizeof(Stored<S>) == 2, u32, u16>, kCount / 2> pairs;
    UNROLL for (int i = 0; i < kCount / 2; ++i) pairs.at[i] = encode_pair<S>(values[2 * i], values[2 * i + 1]);
    return reinterpret<Vector<Stored<S>, kCount>>(pairs);
  } else {
    Vector<Stored<S>, kCount> narrowed;
    UNROLL for (int i = 0; i < kCount; ++i) narrowed.at[i] = narrow<S>(values[i]);
    return narrowed;
  }
}
