#pragma once

#include <span>

#include "plan/plan.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/host_compiler.hpp"

namespace postlude::runtime {

/// A plan with its kernels loaded. Running it only packs arguments and launches.
class Executable {
 public:
  virtual ~Executable() = default;

  /// `words` has one for each buffer of the signature. With no `workspace`, it allocates what it needs.
  virtual void run(std::span<const ir::Word> words, void* workspace, void* stream) const = 0;
};

std::unique_ptr<Executable> load_for_cpu(plan::Plan plan, const HostCompiler& compiler);
std::unique_ptr<Executable> load_for_cuda(plan::Plan plan, int device_index);

}  // namespace postlude::runtime
