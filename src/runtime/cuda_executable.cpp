#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/nvrtc.hpp"
#include "runtime/plan_executable.hpp"

namespace postlude::runtime {
namespace {

using ir::Word;

class CudaExecutable final : public PlanExecutable {
 public:
  CudaExecutable(plan::Plan plan, int device_index) : device_(CudaDevice::get(device_index)) {
    const int architecture = device_.gpu().architecture;
    const auto load = [&](const std::string& cubin) { return device_.load_kernel(cubin); };
    std::vector<CompileJob> jobs;
    jobs.reserve(plan.launches.size());
    for (const plan::Launch& launch : plan.launches) {
      jobs.push_back({nvrtc_identity(architecture) + launch.source,
                      [&] { return compile_cuda(launch.source, architecture).binary; }, load, device_index});
    }
    kernels_ = obtain(jobs);
    keep(std::move(plan));
  }

  void run(std::span<const Word> words, void* workspace, void* stream) const override {
    const CudaDevice::Scope scope(device_);
    const CudaDevice::Memory own = CudaDevice::allocate(workspace == nullptr ? plan().workspace_bytes : 0, stream);
    if (own) workspace = own.get();
    for (int i = 0; i < length(kernels_); ++i) {
      const plan::Launch& launch = plan().launches[i];
      if (const std::optional<ir::BufferId> mailbox = launch.mailbox) {
        CudaDevice::fill_with_ones(in_workspace(*mailbox, workspace), plan().buffers[*mailbox].shape[0], stream);
      }
      device_.launch(kernels_[i], launch, pack(i, words, workspace), stream);
    }
  }

 private:
  const CudaDevice& device_;
  std::vector<void*> kernels_;
};

}  // namespace

std::unique_ptr<Executable> load_for_cuda(plan::Plan plan, int device_index) {
  return std::make_unique<CudaExecutable>(std::move(plan), device_index);
}

}  // namespace postlude::runtime
