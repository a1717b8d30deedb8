#pragma once

#include <cstddef>
#include <functional>
#include <memory>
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

/// Needs no compiler and no GPU. The reference target has an empty plan.
Planned plan_request(const Request& request, const transforms::Dump& dump = {});

struct Compiled {
  std::unique_ptr<Executable> executable;
  int64_t workspace_bytes = 0;
  bool provisional = false;  // it could not be tuned now, and should be asked for again
};

/// The call that tuning times kernels on.
struct SampleCall {
  std::span<const ir::KernelArgument> arguments;
  void* stream = nullptr;
  /// Called at most once, for GPU memory that must last until `compile` returns. Without it, the driver allocates.
  std::function<void*(std::size_t bytes)> allocate{};
};

Compiled compile(const Request& request, const SampleCall& call = {});

Report explain(const Request& request);

}  // namespace postlude::runtime
