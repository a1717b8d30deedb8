#pragma once

// With few rows or few columns, packing would cost more than the product: this takes dot products straight from the
// operands, which are both dense along K. The generator defines kTileRows and kTileColumns.

#include "targets/cpu/kernel/operand.hpp"
#include "targets/cpu/kernel/task.hpp"

static_assert(kGatherA != Gather::k && kGatherB == Gather::none);

constexpr int kStreams = 8;  // with one row (or column), this many of the other operand's are read at once

/// Fills a tile of sums, or as much of it as the boxes have lines for. It prefetches the lines `ahead` elements on.
template <int kRows, int kColumns>
static __attribute__((noinline)) void dot_tile(const BoxOfA& a, const BoxOfB& b, i64 ahead, Sum* sums, i64 pitch,
                                               bool adds) {
  const ElementOfA* row[kRows];
  const ElementOfB* column[kColumns];
  UNROLL for (int i = 0; i < kRows; ++i) row[i] = a.at(least(i, a.lines - 1), 0);
  UNROLL for (int j = 0; j < kColumns; ++j) column[j] = b.at(least(j, b.lines - 1), 0);
  Sum found[kRows][kColumns] = {};
  // A float holds a sum of int8 products exactly for up to 1,024 terms, so longer sums are made in runs.
  constexpr i64 kRun = kSame<Sum, Total> ? 1LL << 40 : 1024;
  for (i64 k0 = 0; k0 < a.k_extent; k0 += kRun) {
    V<Total> total[kRows][kColumns];
    UNROLL for (int i = 0; i < kRows; ++i) { UNROLL for (int j = 0; j < kColumns; ++j) total[i][j] = V<Total>(0); }
    const auto add = [&](const V<Word>(&factors)[kRows], int j, V<Word> words) ALWAYS_INLINE {
      words = with_bias(words);
      UNROLL for (int i = 0; i < kRows; ++i) total[i][j] = multiply_add(total[i][j], factors[i], words);
    };
    const i64 end = least(k0 + kRun, a.k_extent);
    i64 k = k0;
    V<Word> factors[kRows];
    ROLLED for (; k + kKPerVector <= end; k += kKPerVector) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        if (kColumns == 1) __builtin_prefetch(row[i] + k + ahead);
        factors[i] = read_along_k<SourceA>(row[i] + k);
      }
      UNROLL for (int j = 0; j < kColumns; ++j) {
        if (kColumns > 1) __builtin_prefetch(column[j] + k + ahead);
        add(factors, j, read_along_k<SourceB>(column[j] + k));
      }
    }
    if (k < end) {
      V<Word> tails[kRows + kColumns];
      ROLLED for (int i = 0; i < kRows; ++i) tails[i] = read_along_k<SourceA>(row[i] + k, 1, end - k);
      ROLLED for (int j = 0; j < kColumns; ++j) tails[kRows + j] = read_along_k<SourceB>(column[j] + k, 1, end - k);
      UNROLL for (int i = 0; i < kRows; ++i) factors[i] = tails[i];
      UNROLL for (int j = 0; j < kColumns; ++j) add(factors, j, tails[kRows + j]);
    }
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) found[i][j] += Sum(sum_of_lanes(total[i][j]));
    }
  }
  for (i64 i = 0; i < least(kRows, a.lines); ++i) {
    UNROLL for (int j = 0; j < kColumns; ++j) {
      if (j < b.lines) sums[i * pitch + j] = adds ? sums[i * pitch + j] + found[i][j] : found[i][j];
    }
  }
}

template <int kRows, int kColumns>
static void dot_tiles(const Task& task, const BoxOfB& b, Sum* sums) {
  const BoxOfA a = box_of_a(task);
  for (i64 j = 0; j < task.columns; j += kColumns) {
    const BoxOfB columns = b.part(j, 0, task.columns - j, task.k_extent);
    for (i64 i = 0; i < task.rows; i += kRows) {
      const BoxOfA rows = a.part(i, 0, task.rows - i, task.k_extent);
      // The last rows find these columns in the cache, and fetch the next ones.
      const i64 ahead = i > 0 && kColumns > 1 && i + kRows >= task.rows
                            ? kColumns * task.b_column_stride
                            : 512 / (kColumns > 1 ? sizeof(ElementOfB) : sizeof(ElementOfA));
      dot_tile<kRows, kColumns>(rows, columns, ahead, sums + i * task.pitch + j, task.pitch, task.adds);
    }
  }
}

extern "C" void mainloop(const Task& task) {
  const auto tiles = task.rows == 1      ? dot_tiles<1, kStreams>
                     : task.columns == 1 ? dot_tiles<kStreams, 1>
                                         : dot_tiles<kTileRows, kTileColumns>;
  Sum* sums = task.sums;
  for (i64 part = 0; part < task.parts; ++part) {
    for (i64 group = 0; group < task.groups; ++group, sums += task.width)
      tiles(task, box_of_b(task, part, group), sums);
  }
  for (i64 i = 0; kBiasOfB != 0 && i < task.rows; ++i) {
    const V<Sum> start(cancelling_total<Total, SourceA>(box_of_a(task).at(i, 0), task.k_extent));
    for (Sum* place = task.sums + i * task.pitch; place < sums + i * task.pitch; place += kLanes)
      store_whole(place, load_whole<Sum>(place) + start);
  }
  task.epilogue(task, 0, task.rows, task.sums);
}
