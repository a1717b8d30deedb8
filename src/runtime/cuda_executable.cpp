#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "compile/nvrtc.hpp"
#include "runtime/plan_executable.hpp"
#include "runtime/trap_report.hpp"

namespace postlude::runtime {
namespace {

using ir::KernelArgument;

class CudaExecutable final : public PlanExecutable {
 public:
  CudaExecutable(codegen::Plan plan, int device_index) : device_(CudaDevice::get(device_index)) {
    const compile::CudaPlatform platform{device_.gpu().architecture, cuda_driver_version()};
    const auto load = [&](const std::string& cubin) { return device_.load_kernel(cubin); };
    std::vector<compile::CompileJob> jobs;
    jobs.reserve(plan.launches.size());
    for (const codegen::Launch& launch : plan.launches) {
      jobs.push_back({compile::nvrtc_identity(platform) + launch.source,
                      [&] { return compile::compile_cuda(launch.source, platform).binary; }, load, device_index});
    }
    kernels_ = compile::obtain(jobs);
    for (codegen::Launch& launch : plan.launches) {
      if (launch.parameters.has_fault_record()) launch.parameters.set_fault_record(trap_record(device_));
    }
    keep(std::move(plan));
  }

  void run(std::span<const KernelArgument> arguments, void* workspace, void* stream) const override {
    const CudaDevice::Scope scope(device_);
    const CudaDevice::Memory own = CudaDevice::allocate(workspace == nullptr ? plan().workspace_bytes : 0, stream);
    if (own) workspace = own.get();
    for (int i = 0; i < length(kernels_); ++i) {
      const codegen::Launch& launch = plan().launches[i];
      if (const std::optional<ir::BufferId> sync_buffer = launch.sync_buffer) {
        CudaDevice::fill_with_ones(in_workspace(*sync_buffer, workspace), plan().buffers[*sync_buffer].shape[0],
                                   stream);
      }
      device_.launch(kernels_[i], launch, pack(i, arguments, workspace), stream);
    }
  }

 private:
  const CudaDevice& device_;
  std::vector<void*> kernels_;
};

}  // namespace

std::unique_ptr<Executable> load_for_cuda(codegen::Plan plan, int device_index) {
  return std::make_unique<CudaExecutable>(std::move(plan), device_index);
}

}  // namespace postlude::runtime
