#pragma once

#include <span>

#include "targets/cuda/schedule/rows.hpp"
#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

/// A poll takes about half a microsecond, and a prologue about three.
constexpr int kProloguePolls = 100;

/// Loop stages that a product's kernel runs before it multiplies (kernel/prologue.cuh).
struct Prologue {
  RowSchedule rows;
  ir::BufferId arrivals;  // the words by which the blocks that run it tell the others
  bool writes_a;          // or else only what the epilogue reads
  bool feeds_tma;         // which loads A, and some of what the epilogue reads
  int thread_readers;     // how many blocks each of its threads announces an item to
  Size stage_cycles;      // that memory takes to deliver a stage of B to every block
};

struct ProductSchedule;

/// Gives a launch's ranges a prologue, if the last stages before them are so small that its blocks can run them at
/// once.
void add_prologue(lowering::Lowering& lowering, std::span<const lowering::ProductStage> ranges,
                  std::span<ProductSchedule> chosen, const Settings& settings);

}  // namespace postlude::codegen::cuda
