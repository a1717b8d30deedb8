#pragma once

// A last wave with few tiles would leave most multiprocessors idle, so each of its tiles is split along K among
// several blocks. Where there are few tiles in all, that wave is the only one.
//
// A tile scheduler counts work items. The first `p.whole_tiles` items are tiles, and each later tile takes `p.k_splits`
// items. The host chooses both numbers (`share_work` in schedule/work.hpp), so that a split is a block's last item.

#include "targets/cuda/kernel/scalar.cuh"

namespace kernel {

/// Whether the two blocks of a cluster compute neighbouring tiles, and share an operand.
constexpr bool kMulticasts = Config::kTilesAlongM * Config::kTilesAlongN > 1;
constexpr int kItemBlocks = kMulticasts ? 2 : 1;
/// Whether such a cluster stops multicasting in the last wave. Its two blocks then split K for one tile of the pair,
/// and the next cluster does so for the other.
constexpr bool kSplitsPairs = kMulticasts && !Config::kSplitsInMemory;

/// A block's part in one work item.
struct Work {
  int tile;    // its index, which counts the two tiles of a multicasting cluster as one
  int member;  // which of those two
  int splits;  // how many blocks sum the tile
  int part;    // which of them this is, and also its rank if they are a cluster
  int first_step, end_step;

  FN bool is_split() const { return Config::kMaySplit && splits > 1; }
};

/// `rank` is the block's place in a multicasting cluster.
FN Work work_of(const Parameters& p, int item, int rank) {
  if (!Config::kMaySplit || item < p.whole_tiles) return {item, rank, 1, 0, 0, p.steps};
  const u32 splits = kSplitsPairs ? 2 : p.k_splits;
  const u32 piece = item - p.whole_tiles;
  const u32 part = kSplitsPairs ? rank : piece % splits;
  return {int(p.whole_tiles + piece / splits), kSplitsPairs ? int(piece % 2) : rank, int(splits), int(part),
          int(part * p.steps / splits),        int((part + 1) * p.steps / splits)};
}

/// Whether this block's last item is a tile that its cluster splits. All the blocks of the cluster agree.
FN bool ends_with_split(const Parameters& p) {
  return Config::kMaySplit && !Config::kSplitsInMemory && int(blockIdx.x / kItemBlocks) < p.items - p.whole_tiles;
}

}  // namespace kernel
