#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "postlude/fused.hpp"
#include "runtime/executable.hpp"

namespace postlude::runtime {

/// What reports and exports need to know of a function that `fuse` was given. For `jit`'s, it has no operands.
struct Epilogue {
  int operand_count = 0;  // the first inputs: a, the matrices of b, and the ends of its groups
  std::string accumulator_name = "accum";
};

/// A traced function with all that its plan depends on.
struct Request {
  ir::Graph graph;
  ir::Signature signature;
  Device device;
  Options options;
  codegen::Switches switches;
  Epilogue epilogue{};
  int multiprocessors = 0;  // that a GPU's kernels may use, or zero for all that it has
  Shape numbers{};          // the examples of its symbols, by their indices
  std::string fixed_by{};   // where the function needed a plain number for an extent of its first argument
};

/// Appends the results' buffers to a signature that has the inputs: `given`, once they are checked
/// against the graph, or else contiguous ones.
void add_results(ir::Signature& signature, const ir::Graph& graph, const std::vector<ir::Buffer>& given);

struct Planned {
  std::string target;
  int architecture = 0;  // zero unless it is a GPU
  ir::Graph optimised;
  codegen::Plan plan;
};

/// Needs no compiler and no GPU. The reference target has an empty plan. Guards go to the current scope.
Planned plan_request(const Request& request, const transforms::Dump& dump = {});

/// Kernels, with their sizes worked out for one call's numbers.
struct Compiled {
  std::shared_ptr<const Executable> executable;
  Shape sizes;
  int64_t workspace_bytes = 0;
  bool provisional = false;                 // it could not be tuned now, and should be asked for again
  std::set<ir::BufferId> partly_written{};  // see `Plan`

  /// `arguments` has one for each buffer of the signature. With no `workspace`, it allocates what it needs.
  void run(std::span<const ir::KernelArgument> arguments, void* workspace, void* stream) const {
    executable->run(sizes, arguments, workspace, stream);
  }
};

/// Kernels, for every call at which their plan's guards hold.
struct Loaded {
  std::shared_ptr<const Executable> executable;
  sizes::Evaluator evaluator;
  sizes::Evaluator::Slot workspace_bytes = 0;
  bool provisional = false;
  std::set<ir::BufferId> partly_written;

  std::optional<Compiled> at(std::span<const int64_t> numbers, sizes::Choices& choices) const;
  /// For the numbers that it was planned at.
  Compiled at_examples(std::span<const int64_t> numbers) const;
};

/// The call that tuning times kernels on.
struct SampleCall {
  std::span<const ir::KernelArgument> arguments;
  void* stream = nullptr;
  /// Called at most once, for GPU memory that must last until `compile` returns. Without it, the driver allocates.
  std::function<void*(std::size_t bytes)> allocate{};
};

Loaded load(const Request& request, const SampleCall& call = {});

inline Compiled compile(const Request& request, const SampleCall& call = {}) {
  return load(request, call).at_examples(request.numbers);
}

Report explain(const Request& request);

}  // namespace postlude::runtime
