#pragma once

#include "cli/problem.hpp"

namespace postlude::cli {

/// A request, compiled, with a problem's inputs and room for the results wherever its target runs.
class Runner {
 public:
  /// The problem must have been filled, and must outlive this.
  Runner(const Problem& problem, const runtime::Request& request);

  /// Makes this many calls and waits for them. Returns how long each took.
  double time(int64_t calls) const;
  /// Makes a call, and brings its results to the host.
  std::vector<Array> results() const;

  double compile_seconds() const { return compile_seconds_; }

 private:
  /// The address of `array`, or of room for it on the GPU.
  ir::KernelArgument place(const Array& array);

  std::optional<runtime::CudaDevice::Scope> gpu_;  // first, so that it outlasts the memory
  std::vector<runtime::CudaDevice::Memory> gpu_memory_;
  std::vector<ir::KernelArgument> arguments_;
  std::vector<Array> results_;
  std::optional<Array> workspace_on_host_;
  void* workspace_ = nullptr;
  runtime::Compiled compiled_;
  double compile_seconds_ = 0;
};

}  // namespace postlude::cli
