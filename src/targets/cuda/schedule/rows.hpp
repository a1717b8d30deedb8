#pragma once

#include "targets/cuda/schedule/loop_vectors.hpp"

namespace postlude::codegen::cuda {

/// How threads run a stage a row at a time (kernel/row_team.cuh). A team of them loads all of a row into registers,
/// so its reductions and then its results cost one pass over memory. An *item* is the rows that a block takes at once.
struct RowSchedule {
  VectorLoop loop;
  int threads = 0;    // in a block
  int team_size = 0;  // a power of two up to 32, or else all of the threads

  const ir::Program& program() const { return loop.stage.program; }
  Size items() const { return ceil_div(loop.stage.point_count(), threads / team_size); }
  /// Those of `axes` that run along a row.
  ir::Axes line_of(ir::Axes axes) const;
  Size line_length(const ir::Axes& line) const;
  /// How many of a line's steps each thread has.
  int thread_steps(const ir::Axes& line) const {
    return static_cast<int>(ceil_div(line_length(line), team_size).value());
  }
  /// A team of several warps reduces through one value from each.
  int shared_bytes() const { return threads / 32 * static_cast<int>(sizeof(double)); }
};

/// For a stage that `join_by_rows` made, unless its rows are too long for registers or lie across memory. It chooses
/// the number of `threads` if that is not given.
std::optional<RowSchedule> schedule_rows(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                                         std::optional<int> threads = std::nullopt);

}  // namespace postlude::codegen::cuda
