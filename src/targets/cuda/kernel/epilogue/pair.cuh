#pragma once

#include "targets/cuda/kernel/scalar.cuh"

/// Two elements from neighbouring columns, as they lie in memory.
template <class S>
struct Pair {
  static constexpr int kBytes = sizeof(Stored<S>);
  static constexpr int kWords = kBytes > 2 ? kBytes / 2 : 1;
  struct alignas(4 * kWords) Words {
    u32 at[kWords];
  };

  Words words;

  FN static Pair of_stored(Stored<S> low, Stored<S> high) {
    if constexpr (kBytes > 2) {
      const Stored<S> both[] = {low, high};
      return reinterpret<Pair>(reinterpret_cast<const Words&>(both));
    } else {
      return {{(u32(low) & ((1U << 8 * kBytes) - 1)) | u32(high) << 8 * kBytes}};
    }
  }

  template <class T>
  FN static Pair of(T low, T high) {
    if constexpr (kIsSmallFloat<S> && kSame<T, f32>) {
      return {{encode_pair<S>(low, high)}};
    } else {
      return of_stored(narrow<S>(low), narrow<S>(high));
    }
  }

  FN static Pair at(const void* address) {
    if constexpr (kBytes == 1) return {{*static_cast<const u16*>(address)}};
    return {*static_cast<const Words*>(address)};
  }

  FN void put(void* address) const {
    if constexpr (kBytes == 1) {
      *static_cast<u16*>(address) = words.at[0];
    } else {
      *static_cast<Words*>(address) = words;
    }
  }

  FN ComputeType<S> operator[](int second) const {
    if constexpr (kSame<S, bf16>) {
      return reinterpret<f32>(second ? words.at[0] & 0xFFFF0000 : words.at[0] << 16);
    } else if constexpr (kBytes <= 2) {
      return widen<S>(Stored<S>(words.at[0] >> 8 * kBytes * second));
    } else if constexpr (kBytes == 4) {
      return widen<S>(reinterpret<Stored<S>>(words.at[second]));
    } else {
      return widen<S>(reinterpret<Stored<S>>(u64(words.at[2 * second + 1]) << 32 | words.at[2 * second]));
    }
  }
};
