#pragma once

#include <memory>

#include "codegen/parameters.hpp"
#include "lowering/column_ranges.hpp"

namespace postlude::codegen {

/// Ways to steer the compiler that only tests and tuning use.
struct Switches {
  bool general = false;                          // fuse nothing
  std::vector<std::string> disabled_intrinsics;  // by the names that reports give them
  int architecture = 0;                          // plan for this GPU, such as 86, whatever is installed
  std::string schedule;                          // for each product that can have it, by the name that reports give it
  bool portable = false;  // the code may run on a smaller GPU, so it splits K only within clusters

  bool offers(const std::string& intrinsic) const { return !contains(disabled_intrinsics, intrinsic); }
};

/// A copy, and the instruction that its target chose for it.
struct Transfer {
  CopyDescriptor descriptor;
  std::string intrinsic;
};

/// One kernel, ready to compile and run.
struct Launch {
  std::string description;
  std::string source;
  std::string library_source;  // on the CPU, the mainloop, which many kernels share
  ParameterBlock parameters;
  Size blocks = 1;          // on the CPU, tasks
  Size cluster_blocks = 1;  // on a GPU, consecutive blocks that run together
  int threads = 1;
  Size local_bytes = 0;  // shared memory for each block, or scratch memory for each thread
  // Where blocks exchange partial results or take tiles from a counter. It is filled with ones before each launch.
  std::optional<ir::BufferId> sync_buffer;
  bool blocks_wait = false;   // for each other, so that all must be resident
  bool has_prologue = false;  // on the CPU, `kPrologueTask` runs alone before the others
  std::vector<Transfer> transfers;
  std::vector<std::string> schedules;  // those that could have been used, likeliest first
};

/// A family of processors that stages can be compiled for.
class Target {
 public:
  virtual ~Target() = default;

  virtual std::string name() const = 0;
  virtual lowering::OperandSupport operand_support() const = 0;
  virtual lowering::TileLimits limits(const lowering::Product& product) const = 0;
  /// Chooses the tile and assigns the stage's slots. It may add stages that repack an operand first, and
  /// may make some of those before it the prologue.
  virtual Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const = 0;
  /// Whether `plan_ranges` is worth trying for these stages.
  virtual bool may_share_launch(const lowering::Ranges& ranges) const = 0;
  /// The same as `plan_product`, for several stages in one launch. It may reorder them, or throw `RangesApart`.
  virtual Launch plan_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges) const = 0;
  /// It may add workspace.
  virtual Launch plan_loop(lowering::Lowering& lowering, const lowering::LoopStage& stage) const = 0;

  /// The same for a stage that `join_by_rows` made. If it gives nothing, each of the joined stages is a kernel.
  virtual std::optional<Launch> plan_rows(const lowering::Lowering& /*lowering*/,
                                          const lowering::LoopStage& /*stage*/) const {
    return std::nullopt;
  }
};

}  // namespace postlude::codegen
