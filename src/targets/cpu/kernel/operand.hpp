#pragma once

// Reads A and B as *words*: what one lane of a multiply takes, which is kKPerWord elements along K. A *step* is one
// word further along K. The header of the instruction in use (fma.hpp, vnni.hpp or amx.hpp) comes first.
//
// The generator defines Operand, the dtype that is multiplied, and SourceA and SourceB, the dtypes that A and B have in
// memory. Every read casts from the source dtype to Operand. kGatherA and kGatherB say how each is gathered.

#include "targets/cpu/kernel/access.hpp"
#include "targets/cpu/kernel/task.hpp"

using Element = Stored<Operand>;
using ElementOfA = Stored<SourceA>;
using ElementOfB = Stored<SourceB>;

/// Some *lines*, which are rows of A or columns of B, with the dtype S. Whatever lies outside reads as zero.
template <class S, Gather kGather = Gather::none>
struct Box {
  const Stored<S>* origin;
  i64 line_stride, k_stride;
  i64 lines, k_extent;
  const i64* offsets = nullptr;  // these take the place of the stride along which it is gathered

  FN const Stored<S>* at(i64 line, i64 k) const {
    if constexpr (kGather == Gather::lines) return moved_by(origin + k * k_stride, offsets[line]);
    if constexpr (kGather == Gather::k) return moved_by(origin + line * line_stride, offsets[k]);
    return origin + line * line_stride + k * k_stride;
  }
  FN bool is_masked(i64 k) const { return kGather == Gather::k && offsets[k] == kMaskedRow; }

  /// The box of that size whose corner is at `line` and `k`.
  FN Box part(i64 line, i64 k, i64 part_lines, i64 part_k) const {
    const i64 skipped = (kGather == Gather::lines ? 0 : line * line_stride) + (kGather == Gather::k ? 0 : k * k_stride);
    const i64* const rest = kGather == Gather::none ? nullptr : offsets + (kGather == Gather::lines ? line : k);
    return {origin + skipped, line_stride, k_stride, part_lines, part_k, rest};
  }

  /// Starts to bring an element into L2. It may lie past the box's end along K.
  FN void prefetch(i64 line, i64 k) const {
    __builtin_prefetch(at(line, kGather == Gather::k ? least(k, k_extent - 1) : k), 0, 2);
  }
};

using BoxOfA = Box<SourceA, kGatherA>;
using BoxOfB = Box<SourceB, kGatherB>;

FN BoxOfA box_of_a(const Task& task) {
  return {static_cast<const ElementOfA*>(task.a),
          task.a_row_stride,
          task.a_k_stride,
          task.rows,
          task.k_extent,
          task.a_offsets};
}

FN BoxOfB box_of_b(const Task& task, i64 part, i64 group) {
  const ElementOfB* const origin = static_cast<const ElementOfB*>(task.b[part]) + group * task.b_group_stride;
  return {origin, task.b_column_stride, task.b_k_stride, task.columns, task.k_extent, task.b_offsets};
}

constexpr int kKPerVector = kLanes * kKPerWord;

/// Loads elements of dtype S, and returns the values that they have once cast to Operand.
template <class S>
FN V<ComputeType<Operand>> load_values(const Stored<S>* address, i64 stride, int count) {
  const V<ComputeType<S>> values = load<S>(address, stride, count);
  if constexpr (kSame<S, Operand>) {
    return values;
  } else if constexpr (sizeof *address == 1 && sizeof(Element) > 1) {
    return convert<ComputeType<Operand>>(
        values);  // every 8-bit value is exact in float16 and bfloat16, so skip the rounding
  } else {
    return convert<Operand>(values);
  }
}

using ElementBits = Either<sizeof(Element) == 1, u8, u16>;

/// The same, but returns the bits that Operand has in memory, which is what VNNI and AMX multiply.
template <class S>
FN auto load_bits(const Stored<S>* address, i64 stride, int count) {
  if constexpr (kSame<S, Operand>) {
    return load<ElementBits>(reinterpret_cast<const ElementBits*>(address), stride, count);
  } else {
    return cast<i32>(cast<ElementBits>(narrow<Operand>(load<S>(address, stride, count))));
  }
}

/// Casts up to kVectors * kLanes elements to Operand, and returns their bits in one native vector, padded with zeros.
template <class S, int kVectors>
FN auto load_and_join(const Stored<S>* address, i64 stride, int count) {
  if constexpr (kVectors == 1) {
    return (count > 0 ? narrow<Operand>(load<S>(address, stride, least(count, kLanes))) : V<Element>(0)).lanes;
  } else {
    constexpr int kHalf = kVectors / 2 * kLanes;
    return shuffle<0, 1>(load_and_join<S, kVectors / 2>(address, stride, count),
                         load_and_join<S, kVectors / 2>(address + kHalf * stride, stride, count - kHalf),
                         AllLanes<2 * kHalf>{});
  }
}

/// A vector of words from `count` elements along K.
template <class S, class W = Word>
FN V<W> read_along_k(const Stored<S>* address, i64 stride = 1, int count = kKPerVector) {
  if constexpr (kKPerWord == 1) {
    return cast<W>(load_values<S>(address, stride, count));
  } else if constexpr (!kSame<S, Operand>) {
    return (typename V<W>::Native)load_and_join<S, kKPerWord>(address, stride, count);
  } else {
    if (stride == 1 && count == kKPerVector) return load_whole<W>(address);
    if (V<W> words; stride == 1 && load_bytes(words, address, count * sizeof(Element))) return words;
    Element elements[kKPerVector] = {};
    ROLLED for (int i = 0; i < count; ++i) elements[i] = address[i * stride];
    return load_whole<W>(elements);
  }
}

/// The same from one line of a box.
template <class S, Gather kGather>
FN V<Word> read_line(const Box<S, kGather>& box, i64 line, i64 k, int count) {
  if constexpr (kGather == Gather::k) {
    Stored<S> elements[kKPerVector] = {};
    ROLLED for (int i = 0; i < count; ++i) {
      if (!box.is_masked(k + i)) elements[i] = *box.at(line, k + i);
    }
    return read_along_k<S>(elements);
  } else {
    return read_along_k<S>(box.at(line, k), box.k_stride, count);
  }
}

/// One word, of `k_extent` elements from `k`, from each of `count` lines of a box.
template <class S, Gather kGather, class W = Word>
FN V<W> read_across_lines(const Box<S, kGather>& box, i64 line, i64 k, int count, i64 k_extent) {
  static_assert(kGather != Gather::lines);
  if constexpr (kKPerWord == 1) {
    return box.is_masked(k) ? V<W>(0) : cast<W>(load_values<S>(box.at(line, k), box.line_stride, count));
  } else {
    V<W> words(0);
    UNROLL for (int i = 0; i < kKPerWord; ++i) {
      if (i >= k_extent) break;
      if (box.is_masked(k + i)) continue;
      const V<W> bits = cast<W>(load_bits<S>(box.at(line, k + i), box.line_stride, count));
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
template <class T, class S>
FN T cancelling_total(const Stored<S>* row, i64 k_extent) {
  V<T> total(0);
  if constexpr (kBiasOfB != 0) {
    for (i64 k = 0; k < k_extent; k += kKPerVector)
      total = multiply_add(total, read_along_k<S>(row + k, 1, least(kKPerVector, k_extent - k)), V<Word>(kBiasOfB));
    total = V<T>(-sum_of_lanes(total));
  }
  return total[0];
}
