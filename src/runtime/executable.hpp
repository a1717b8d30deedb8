#pragma once

#include <span>

#include "codegen/plan.hpp"
#include "compile/host_compiler.hpp"
#include "runtime/cuda_driver.hpp"
#include "sizes/evaluator.hpp"

namespace postlude::runtime {

/// A plan with its kernels loaded. Running it only packs arguments and launches.
class Executable {
 public:
  virtual ~Executable() = default;

  /// `sizes` are the values of the evaluator that it was loaded with.
  virtual void run(std::span<const int64_t> sizes, std::span<const ir::KernelArgument> arguments, void* workspace,
                   void* stream) const = 0;
};

/// These add the plan's sizes to `evaluator`.
std::unique_ptr<Executable> load_for_cpu(const codegen::Plan& plan, sizes::Evaluator& evaluator,
                                         const compile::HostCompiler& compiler);
std::unique_ptr<Executable> load_for_cuda(const codegen::Plan& plan, sizes::Evaluator& evaluator, int device_index);

}  // namespace postlude::runtime
