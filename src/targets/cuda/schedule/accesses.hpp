#pragma once

#include "codegen/epilogue_passes.hpp"
#include "targets/cuda/schedule/intrinsics.hpp"
#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// How subtiles of one argument or result move.
struct Stream {
  CopyDescriptor descriptor;
  Intrinsic intrinsic;
  int offset = 0;  // within a staging slot

  bool is_staged() const { return intrinsic != Intrinsic::Pairs && intrinsic != Intrinsic::Elements; }
  int subtile_bytes(const Tiling& tiling) const {
    return kSubtileRows * tiling.subtile_columns * static_cast<int>(descriptor.element_bytes());
  }
};

/// The streams of one pass over rows and columns. Other passes have none, and go element by element.
struct PassStreams {
  std::map<ir::ValueId, Stream> loads;
  std::vector<Stream> stores;  // one for each of the pass's
  int staged_index = 0;        // how many earlier passes stage anything

  bool stages_loads() const {
    return std::ranges::any_of(loads, [](const auto& load) { return load.second.is_staged(); });
  }
  bool stages() const { return stages_loads() || std::ranges::any_of(stores, &Stream::is_staged); }
};

/// How a product stage's epilogue reaches memory.
struct Accesses {
  std::vector<PassStreams> streams;           // one for each pass
  std::map<ir::ValueId, Stream> row_vectors;  // loads that vary along columns only, fetched before the mainloop
  std::set<ir::ValueId> early_loads;          // loads that do not vary along columns, also fetched before the mainloop
  int slot_bytes = 0;
  int staged_passes = 0;
  std::uint32_t loading_passes = 0;  // bit i is set if the i-th staged pass stages arguments
  int loaded_subtiles = 0;           // of such a pass. If they are only the first group's, the others reuse them

  /// Without TMA a warp has finished with a slot as soon as it has copied it out.
  bool uses_tma() const {
    const auto stores_by_tma = [](const PassStreams& pass) {
      return std::ranges::count(pass.stores, Intrinsic::TmaStore, &Stream::intrinsic) > 0;
    };
    return loading_passes != 0 || std::ranges::any_of(streams, stores_by_tma);
  }
};

inline bool is_subtile_pass(const EpiloguePass& pass) {
  return pass.domain.contains(lowering::kRow) && pass.domain.contains(lowering::kColumn);
}

/// A stage's epilogue passes, which are the same in each of its hundreds of candidate schedules.
using SharedPasses = std::shared_ptr<const std::vector<EpiloguePass>>;

/// Plans one stage's accesses under each tiling that it is asked about.
class AccessPlanner {
 public:
  AccessPlanner(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const Settings& settings);

  const SharedPasses& passes() const { return passes_; }
  /// Stages what fits in `slot_budget` bytes, and leaves the rest to go straight between registers and global memory.
  Accesses plan(const Tiling& tiling, int slot_budget);

 private:
  class Attempt;
  using Box = std::tuple<ir::BufferId, ir::Affine, bool, int, int>;
  struct Copy {
    CopyDescriptor descriptor;
    std::map<std::vector<Intrinsic>, Intrinsic> intrinsics{};  // the choice from each list of them
  };

  const lowering::Lowering& lowering_;
  const lowering::ProductStage& stage_;
  const Settings& settings_;
  SharedPasses passes_;
  std::map<Box, Copy> copies_;  // a cache: matching and checking a copy are slow, and tilings share most boxes
};

}  // namespace postlude::codegen::cuda
