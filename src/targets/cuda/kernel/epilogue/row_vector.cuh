#pragma once

#include "targets/cuda/kernel/epilogue/pair.cuh"
#include "targets/cuda/kernel/epilogue/subtile.cuh"

/// An argument that varies only along the columns, such as a bias. It is loaded once for each tile and shared out over
/// the warp's registers: of every 64 columns, lane l keeps columns 2 l and 2 l + 1.
template <class S>
struct RowVector {
  static constexpr int kPairs = (Config::kGroups * Config::kWidth + 63) / 64;

  Pair<S> loaded[kPairs];
  Pair<S> spread[Config::kSubtileColumns / 8];

  /// `read(group, column)` gives a pair.
  template <class Read>
  FN void fetch(const Tile& tile, Read read) {
    UNROLL for (int i = 0; i < kPairs; ++i) {
      const int place = min(64 * i + 2 * lane(), Config::kGroups * Config::kWidth - 2);
      loaded[i] = read(tile.group + place / Config::kWidth, tile.column + place % Config::kWidth);
    }
  }

  /// Shuffles to each thread its own columns of a subtile. The compiler never merges equal shuffles, so only the first
  /// MMA tile does this, and the others reuse the result.
  FN void prepare(Subtile subtile) {
    if (subtile.mma_tile > 0) return;
    UNROLL for (int i = 0; i < Config::kSubtileColumns / 8; ++i) {
      const int place = subtile.g * Config::kWidth + subtile.first_column + 8 * i;
      UNROLL for (int w = 0; w < Pair<S>::kWords; ++w) {
        spread[i].words.at[w] = __shfl_sync(~0U, loaded[place / 64].words.at[w], place % 64 / 2 + lane() % 4);
      }
    }
  }

  FN ComputeType<S> operator[](int element) const { return spread[element / 4][element % 2]; }
};
