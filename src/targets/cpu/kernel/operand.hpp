#pragma once

// Reads A and B as *words*: what one lane of a multiply takes, which is kWordDepth elements along K. A *step* is one
// word further along K. The header of the instruction in use (fma.hpp, vnni.hpp or amx.hpp) comes first.

#include "targets/cpu/kernel/access.hpp"

using Element = Stored<Operand>;

/// Some *lines*, which are rows of A or columns of B. Whatever lies outside reads as zero.
struct Box {
  const Element* origin;
  i64 line_stride, k_stride;
  i64 lines, depth;
};

constexpr int kVectorDepth = kLanes * kWordDepth;

/// A vector of words from `count` elements along K.
template <class W = Word>
FN V<W> read_along_depth(const Element* address, i64 stride = 1, int count = kVectorDepth) {
  if constexpr (kWordDepth == 1) {
    return cast<W>(load<Operand>(address, stride, count));
  } else {
    if (stride == 1 && count == kVectorDepth) return load_whole<W>(address);
    if (V<W> words; stride == 1 && load_bytes(words, address, count * sizeof(Element))) return words;
    Element elements[kVectorDepth] = {};
    ROLLED for (int i = 0; i < count; ++i) elements[i] = address[i * stride];
    return load_whole<W>(elements);
  }
}

/// One word, of `depth` elements, from each of `count` lines.
template <class W = Word>
FN V<W> read_across_lines(const Element* address, i64 line_stride, i64 k_stride, int count, i64 depth) {
  if constexpr (kWordDepth == 1) {
    return cast<W>(load<Operand>(address, line_stride, count));
  } else {
    using Bits = Either<sizeof(Element) == 1, u8, u16>;
    V<W> words(0);
    UNROLL for (int i = 0; i < kWordDepth; ++i) {
      if (i >= depth) break;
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
FN T cancelling_total(const Element* row, i64 depth) {
  V<T> total(0);
  if constexpr (kBiasOfB != 0) {
    for (i64 k = 0; k < depth; k += kVectorDepth)
      total = multiply_add(total, read_along_depth(row + k, 1, least(kVectorDepth, depth - k)), V<Word>(kBiasOfB));
    total = V<T>(-sum_of_lanes(total));
  }
  return total[0];
}
