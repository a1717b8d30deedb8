#pragma once

#include "targets/cuda/schedule/loop_vectors.hpp"
#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

constexpr int kLoopThreads = 512;

/// How the threads of a kernel with no product share its points.
struct LoopSchedule {
  bool uses_teams = false;  // a team of threads computes each point, as reductions need; else a thread has several
  Size blocks = 0;
  std::optional<VectorLoop> vectors;  // if it is set, its stage is run instead

  // Without teams:
  int thread_points = 0;   // that each thread computes
  Size point_spacing = 0;  // between them, along the innermost axis
  Size busy_threads = 0;   // in the whole grid

  // With teams (kernel/team.cuh):
  Size team_size = 0;
  Size team_spacing = 0;

  bool is_serial = false;  // whether a team is one thread at every size
  /// Left to itself, ptxas saves registers by using each gathered vector before it loads the next. Told that only this
  /// many blocks need fit a multiprocessor, it keeps a batch of them in flight.
  std::optional<int> resident_blocks;
  int term_batch = 0;  // terms of a reduction that a thread loads at once

  /// A team reduces through one value from each thread.
  int shared_bytes() const { return uses_teams ? kLoopThreads * static_cast<int>(sizeof(double)) : 0; }
};

LoopSchedule schedule_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const Gpu& gpu);

}  // namespace postlude::codegen::cuda
