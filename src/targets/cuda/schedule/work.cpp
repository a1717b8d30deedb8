#include "targets/cuda/schedule/work.hpp"

#include <array>

namespace postlude::codegen::cuda {

int64_t resident_workers(const Tiling& tiling, int64_t k_splits, const Gpu& gpu) {
  if (tiling.splits_in_memory && tiling.decodes()) return int64_t{gpu.multiprocessors} * tiling.resident_blocks;
  if (tiling.multicasts() || tiling.splits_in_memory) return gpu.multiprocessors / tiling.item_blocks();
  // A cluster cannot span two GPCs, which leaves some multiprocessors unused. These are how many of 132 the driver says
  // that clusters of each size can use. A card that differs only runs a split more slowly.
  constexpr std::array<int64_t, kMostKSplits> kUsable = {132, 132, 117, 120, 110, 102, 105, 120};
  return gpu.multiprocessors * kUsable.at(k_splits - 1) / kUsable[0] / k_splits * k_splits;
}

template <class Number>
WorkShares<Number> share_work(const Tiling& tiling, const Number& k_splits, const Number& tiles, const Number& steps,
                              int64_t together, const Number& resident) {
  using std::max, std::min;
  const bool one_item_each = !tiling.architecture->is_persistent || tiling.swapped ||
                             (tiling.warp_schedule == WarpSchedule::Solo && k_splits > 1 && together == 1);
  // No part of K may be empty.
  Number splits = min(k_splits, steps);
  if (one_item_each && tiling.splits_in_memory) splits = min(splits, max(Number{1}, resident / tiles));
  // The blocks of a cluster, and tiles that wait for each other, must run in the same iteration.
  const Number unit = together * ((tiling.multicasts() || tiling.splits_in_memory) && together == 1 ? 1 : splits);
  const Number workers = one_item_each ? tiles * splits : min(tiles * splits, resident / unit * unit);
  const Number last_wave = tiles % workers;
  const Number fits = min(Number{1}, workers / max(Number{1}, last_wave * splits));
  const Number split_tiles = last_wave * fits * min(Number{1}, splits - 1);
  return {.k_splits = splits,
          .whole_tiles = tiles - split_tiles,
          .split_items = split_tiles * splits,
          .items = tiles + split_tiles * (splits - 1),
          .workers = workers,
          .blocks = workers * tiling.item_blocks(),
          .cluster_blocks = tiling.multicasts()       ? 2
                            : tiling.splits_in_memory ? 1
                                                      : splits};
}

// The cost model has plain numbers, and a plan has sizes.
template WorkShares<int64_t> share_work(const Tiling&, const int64_t&, const int64_t&, const int64_t&, int64_t,
                                        const int64_t&);
template WorkShares<Size> share_work(const Tiling&, const Size&, const Size&, const Size&, int64_t, const Size&);

}  // namespace postlude::codegen::cuda
