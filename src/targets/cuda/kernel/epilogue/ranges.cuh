#pragma once

// The epilogue of a kernel that runs several ranges of columns. Each range is a generated struct with an `Epilogue`,
// and with a `Staging` that knows its passes. All of them use the same slots, as a tile has only one range.

#include "targets/cuda/kernel/epilogue/staging.cuh"

/// Has the interface of an `Epilogue`. `Range` is number `kIndex`, and the later ones follow it.
template <int kIndex, class Range, class... Later>
struct EpilogueOfRanges {
  EpilogueOfRanges<kIndex, Range> own;
  EpilogueOfRanges<kIndex + 1, Later...> later;

  template <class Parameters>
  FN void fetch_vectors(const Parameters& p, const Tile& tile) {
    tile.range == kIndex ? own.fetch_vectors(p, tile) : later.fetch_vectors(p, tile);
  }

  template <class Parameters>
  FN void start_loads(const Parameters& p, const Tile& tile, const Staging& staging) {
    tile.range == kIndex ? own.start_loads(p, tile, staging) : later.start_loads(p, tile, staging);
  }

  template <class Parameters>
  FN void run(const Parameters& p, const Tile& tile, Staging& staging, const TileSums& sums) {
    tile.range == kIndex ? own.run(p, tile, staging, sums) : later.run(p, tile, staging, sums);
  }
};

template <int kIndex, class Range>
struct EpilogueOfRanges<kIndex, Range> {
  typename Range::Epilogue epilogue;

  template <class Parameters>
  FN void fetch_vectors(const Parameters& p, const Tile& tile) {
    epilogue.fetch_vectors(p, tile);
  }

  template <class Parameters>
  FN void start_loads(const Parameters& p, const Tile& tile, const Staging& staging) {
    epilogue.start_loads(p, tile, {staging.base, staging.barriers, staging.parities});
  }

  template <class Parameters>
  FN void run(const Parameters& p, const Tile& tile, Staging& staging, const TileSums& sums) {
    typename Range::Staging slots{staging.base, staging.barriers, staging.parities};
    epilogue.run(p, tile, slots, sums);
    staging.parities = slots.parities;
    // A range that does not use TMA itself has no fence, and TMA may fill its slots for the next tile's range.
    if constexpr (Config::kHasTma && Range::kStagesWithoutTma) fence_async_proxy(), __syncwarp();
  }
};
