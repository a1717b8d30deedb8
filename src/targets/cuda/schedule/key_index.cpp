#include "targets/cuda/schedule/key_index.hpp"

#include "targets/cuda/kernel/sort_sizes.hpp"

namespace postlude::codegen::cuda {
namespace {

// Each block's share. A block clears the entries of keys much faster than it sorts points.
constexpr int kBlockPoints = 4 * kSortThreads;
constexpr int kBlockKeys = 32 * kSortThreads;

// One block does this many shares sooner than several could wait for a fill and for each other.
constexpr int kLoneShares = 2;

// A sort's blocks must all be resident, and any GPU that an export may run on holds this many.
constexpr int kPortableBlocks = 4;

}  // namespace

KeyIndexSchedule schedule_key_index(lowering::Lowering& lowering, const lowering::LoopStage& stage,
                                    const Settings& settings) {
  const lowering::KeyIndex& index = stage.key_index.value();
  const Size points = stage.point_count();
  const Size shares = max(ceil_div(points, kBlockPoints), ceil_div(index.key_count, kBlockKeys));
  const bool is_alone = shares <= kLoneShares;
  KeyIndexSchedule schedule;
  if (!index.order) {
    if (!is_alone)
      schedule = {clamp(ceil_div(points, kSortThreads), 2, 4 * settings.gpu.multiprocessors), index.by_key};
    return schedule;
  }
  const int resident = std::min(settings.gpu.multiprocessors,
                                settings.switches.portable ? kPortableBlocks : settings.gpu.multiprocessors);
  schedule.blocks = is_alone ? 1 : min(shares, resident);
  schedule.spare = lowering.add_workspace("spare keys and order", DType::Int32, {2, points});
  schedule.block_counts = lowering.add_workspace("digit counts", DType::Int32, {schedule.blocks, kDigits});
  schedule.arrivals = lowering.add_workspace("arrivals", DType::UInt32, {1});
  if (!is_alone) schedule.filled = schedule.arrivals;
  return schedule;
}

}  // namespace postlude::codegen::cuda
