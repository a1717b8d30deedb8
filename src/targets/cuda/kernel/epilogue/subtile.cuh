#pragma once

// The epilogue handles one subtile at a time: a warp's 16 rows of one MMA tile, by kSubtileColumns columns. One
// thread's share of a subtile is a fragment.

#include "targets/cuda/kernel/tile.cuh"

constexpr int kFragment = Config::kSubtileColumns / 2;
constexpr int kSubtiles = Config::kGroups * Config::kWidth / Config::kSubtileColumns * Config::kMmaTiles;

struct Subtile {
  int mma_tile, g, first_column;

  FN explicit Subtile(int index)
      : mma_tile(index % Config::kMmaTiles),
        g(index / Config::kMmaTiles * Config::kSubtileColumns / Config::kWidth),
        first_column(index / Config::kMmaTiles * Config::kSubtileColumns % Config::kWidth) {}
  /// How many of the group's columns are complete in every MMA tile, once this subtile is done.
  FN int finished_columns() const {
    return first_column + (mma_tile == Config::kMmaTiles - 1 ? Config::kSubtileColumns : 0);
  }
  FN int r(int element) const { return mma_tile * 2 + element / 2 % 2; }
  FN int c(int element) const { return first_column / 4 + element / 4 * 2 + element % 2; }
};

/// Whether this thread has a subtile's `column`, and which element that is of its row `r`.
FN bool holds_column(int column) { return column % 8 / 2 == lane() % 4; }
FN int element_at(int r, int column) { return column / 8 * 4 + r % 2 * 2 + column % 2; }

template <class T>
struct Fragment {
  T elements[kFragment];

  FN T& operator[](int element) { return elements[element]; }
  FN T operator[](int element) const { return elements[element]; }

  /// Reads at an index that is known only at run time. A plain subscript would move the fragment to local memory.
  FN T select(int element) const {
    T found = elements[0];
    UNROLL for (int e = 1; e < kFragment; ++e) found = e == element ? elements[e] : found;
    return found;
  }
};

/// Where two parts alternate column by column, a thread has summed both parts of columns q and q + 4 of every eight,
/// and needs columns 2 q and 2 q + 1. The four lanes that share a row exchange them.
FN Fragment<Sum> interleaved_fragment_of(const TileSums& sums, int part, Subtile subtile) {
  const int q = lane() % 4;
  const bool is_odd = q % 2 != 0, is_late = q >= 2;
  Fragment<Sum> fragment;
  UNROLL for (int e = 0; e < kFragment; e += 2) {
    const Sum* const own =
        sums[subtile.mma_tile] + subtile.first_column + e / 4 * 8 + e % 4 + (part ^ Config::kEvenPart);
    const Sum x = __shfl_sync(~0U, is_odd ? own[4] : own[0], 2 * is_odd + is_late, 4);
    const Sum y = __shfl_sync(~0U, is_odd ? own[0] : own[4], 2 * is_odd + !is_late, 4);
    fragment[e] = is_late ? y : x, fragment[e + 1] = is_late ? x : y;
  }
  return fragment;
}

FN Fragment<Sum> fragment_of(const TileSums& sums, int part, Subtile subtile) {
  if constexpr (Config::kInterleavedParts) return interleaved_fragment_of(sums, part, subtile);
  const int tile = part / Config::kParts * Config::kMmaTiles + subtile.mma_tile;
  const int column = (part % Config::kParts * Config::kGroups + subtile.g) * Config::kWidth + subtile.first_column;
  Fragment<Sum> fragment;
  UNROLL for (int e = 0; e < kFragment; ++e) fragment[e] = sums[tile][column / 2 + e];
  return fragment;
}
