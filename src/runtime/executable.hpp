#pragma once

#include <span>

#include "codegen/plan.hpp"
#include "compile/host_compiler.hpp"
#include "runtime/cuda_driver.hpp"

namespace postlude::runtime {

/// A plan with its kernels loaded. Running it only packs arguments and launches.
class Executable {
 public:
  virtual ~Executable() = default;

  /// `arguments` has one for each buffer of the signature. With no `workspace`, it allocates what it needs.
  virtual void run(std::span<const ir::KernelArgument> arguments, void* workspace, void* stream) const = 0;
};

std::unique_ptr<Executable> load_for_cpu(codegen::Plan plan, const compile::HostCompiler& compiler);
std::unique_ptr<Executable> load_for_cuda(codegen::Plan plan, int device_index);

}  // namespace postlude::runtime
