#pragma once

#include "targets/cuda/schedule/rows.hpp"
#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// A poll takes about half a microsecond, and a prologue about three.
constexpr int kProloguePolls = 100;

/// Loop stages that a product's kernel runs before it multiplies (kernel/prologue.cuh).
struct Prologue {
  RowSchedule rows;
  ir::BufferId arrivals;  // the words by which the blocks that run it tell the others
  bool writes_a;          // or else only what the epilogue reads
};

/// Moves the last stages of `lowering.before` into the prologue, if they are so small that the kernel's `blocks` can
/// run them at once, in less time than another launch takes.
std::optional<Prologue> take_prologue(lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                      const Tiling& tiling, const Size& blocks, const Settings& settings);

}  // namespace postlude::codegen::cuda
