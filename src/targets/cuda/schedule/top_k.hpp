#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

constexpr int kListRegisters = 40;  // that a thread needs for a list, beside the terms

/// How many slots each row's table has (kernel/epilogue/top_k_table.cuh), or zero if a list needs none, since each tile
/// finds its own first k.
int table_slots(const ir::Program& program, const ir::Instruction& list);

/// What a stage's lists cost a thread in each tile.
double instructions_for_lists(const ir::Program& program, const Tiling& tiling);

/// A factor on the time of a tile that suits them badly, such as one too narrow to leave much less than its sums.
double penalty_for_lists(const ir::Program& program, const Tiling& tiling);

/// Lays out what a stage's tiles leave of its top-ks. Returns the buffers of tables, which must first be filled with
/// ones.
std::vector<ir::BufferId> place_candidates(lowering::Lowering& lowering, lowering::ProductStage& stage,
                                           const Tiling& tiling);

/// How a kernel of kernel/select.cuh runs a loop stage that selects a top-k.
struct SelectionSchedule {
  static constexpr int kBatch = 4;  // candidates that a thread loads at once
  static constexpr int kMostThreads = 512;

  int threads = 0;
  Size blocks = 0;
  Size capacity = 0;                   // of a block's buffer, in entries
  Size buffer_bytes = 0;               // the same
  std::optional<ir::BufferId> memory;  // for all of the buffers, if shared memory is too small
};

SelectionSchedule schedule_selection(lowering::Lowering& lowering, const lowering::LoopStage& stage, const Gpu& gpu);

}  // namespace postlude::codegen::cuda
