#pragma once

#include "lowering/stage.hpp"

namespace postlude::codegen {

/// One pass over some of a tile's axes.
struct EpiloguePass {
  ir::Axes domain;
  std::vector<ir::ValueId> inputs{};      // resident values that it reads
  std::vector<ir::ValueId> values{};      // what it computes at each point, in order
  std::vector<ir::ValueId> kept{};        // those of `values` that become resident
  std::vector<ir::ValueId> reductions{};  // those that it feeds, which are resident once it ends
  std::vector<ir::Store> stores{};
};

/// Orders a product stage's program into passes, so that a reduction is complete before anything reads it.
///
/// A *resident* value outlives its pass, in an array over the tile axes that it varies along. Those are the
/// reductions; what is the same in every column, which is thus computed once; and up to `max_kept` full values at a
/// time, the accumulators included. Anything else that a later pass needs, it computes again.
std::vector<EpiloguePass> schedule_passes(const ir::Program& program, int max_kept);

inline ir::Axes tile_variance(const ir::Program& program, ir::ValueId id) {
  return program.variance(id) & lowering::kTileAxes;
}

}  // namespace postlude::codegen
