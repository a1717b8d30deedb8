#pragma once

// Reads A and B as *words*: what one lane of a multiply takes, which is kKPerWord elements along K. A *step* is one
// word further along K. The header of the instruction in use (fma.hpp, vnni.hpp or amx.hpp) comes first.

#include "targets/cpu/kernel/access.hpp"

using Element = Stored<Operand>;

/// Some *lines*, which are rows of A or columns of B. Whatever lies outside reads as zero.
struct Box {
  const Element* origin;
  i64 line_stride, k_stride;
  i64 lines, k_extent;
};

constexpr int kKPerVector = kLanes * kKPerWord;

/// A vector of words from `count` elements along K.
template <class W = Word>
FN V<W> read_along_k(const Element* address, i64 stride = 1, int count = kKPerVector) {
  if constexpr (kKPerWord == 1) {
    return cast<W>(load<Operand>(address, stride, count));
  } else {
    if (stride == 1 && count == kKPerVector) return load_whole<W>(address);
    if (V<W> words; stride == 1 && load_bytes(words, address, count * sizeof(Element))) return words;
    Element elements[kKPerVector] = {};
    ROLLED for (int i = 0; i < count; ++i) elements[i] = address[i * stride];
    return load_whole<W>(elements);
  }
}

/// One word, of `k_extent` elements, from each of `count` lines.
template <class W = Word>
FN V<W> read_across_lines(const Element* address, i64 line_stride, i64 k_stride, int count, i64 k_extent) {
  if constexpr (kKPerWord == 1) {
    return cast<W>(load<Operand>(address, line_stride, count));
  } else {
    using Bits = Either<sizeof(Element) == 1, u8, u16>;
    V<W> words(0);
    UNROLL for (int i = 0; i < kKPerWord; ++i) {
      if (i >= k_extent) break;
      const V<W> bits = cast<W>(load<Bits>(reinterpret_cast<const Bits*>(address + i * k_stride), line_stride, count));
      words = words | bits << V<W>(8 * sizeof(Element) * i);
    }
    return words;
  }
}

template <class W>
FN V<W> with_bias(V<W> b) {
  if constexpr (kBiasOfB != 0) b = b ^ V<W>(kBiasOfB);
  return b;
}

/// What a row of A's totals must start from, to cancel the bias of B.
template <class T>
FN T cancelling_total(const Element* row, i64 k_extent) {
  V<T> total(0);
  if constexpr (kBiasOfB != 0) {
    for (i64 k = 0; k < k_extent; k += kKPerVector)
      total = multiply_add(total, read_along_k(row + k, 1, least(kKPerVector, k_extent - k)), V<Word>(kBiasOfB));
    total = V<T>(-sum_of_lanes(total));
  }
  return total[0];
}
