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

FN Fragment<Sum> fragment_of(const Accumulators& sums, int part, Subtile subtile) {
  Fragment<Sum> fragment;
  UNROLL for (int e = 0; e < kFragment; ++e) fragment[e] =
      sums[subtile.mma_tile][((part * Config::kGroups + subtile.g) * Config::kWidth + subtile.first_column) / 2 + e];
  return fragment;
}
