#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "codegen/code.hpp"
#include "compile/nvrtc.hpp"
#include "runtime/executable.hpp"
#include "runtime/parameter_packer.hpp"
#include "runtime/trap_report.hpp"

namespace postlude::runtime {
namespace {

using ir::KernelArgument;

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(const codegen::Plan& plan, sizes::Evaluator& evaluator, int device_index)
      : device_(CudaDevice::get(device_index)), workspace_bytes_(evaluator.add(plan.workspace_bytes)) {
    const compile::CudaPlatform platform{device_.gpu().architecture, cuda_driver_version()};
    const auto load = [&](const std::string& cubin) { return compile::LoadedFunction{device_.load_kernel(cubin)}; };
    std::vector<compile::CompileJob> jobs;
    const auto add_job = [&](const std::string& source, bool counted) {
      jobs.push_back({compile::nvrtc_identity(platform) + source,
                      [&] { return compile::compile_cuda(source, platform).binary; }, load, device_index, counted});
    };
    for (const codegen::Launch& launch : plan.launches) add_job(launch.source, true);
    codegen::Code fill;
    if (std::ranges::any_of(plan.launches,
                            [](const codegen::Launch& launch) { return launch.sync_buffer.has_value(); })) {
      fill.include("targets/cuda/kernel/fill.cuh");
      add_job(fill.text(), false);
    }
    const std::vector<std::shared_ptr<void>> functions = compile::obtain(jobs);
    fill_kernel_ = functions.empty() ? nullptr : functions.back().get();
    for (int i = 0; i < length(plan.launches); ++i) {
      const codegen::Launch& launch = plan.launches[i];
      codegen::ParameterBlock parameters = launch.parameters;
      if (parameters.has_fault_record()) parameters.set_fault_record(trap_record(device_));
      kernels_.push_back({functions[i].get(),
                          {plan, parameters, evaluator},
                          SyncBuffer::of(plan, launch, evaluator),
                          evaluator.add(launch.blocks),
                          evaluator.add(launch.cluster_blocks),
                          launch.threads,
                          evaluator.add(launch.local_bytes),
                          launch.blocks_wait});
    }
  }

  void run(std::span<const int64_t> sizes, std::span<const KernelArgument> arguments, void* workspace,
           void* stream) const override {
    const CudaDevice::Scope scope(device_);
    const CudaDevice::Memory own = CudaDevice::allocate(workspace == nullptr ? sizes[workspace_bytes_] : 0, stream);
    const CallValues call{sizes, arguments, own ? own.get() : workspace};
    for (const Kernel& kernel : kernels_) {
      if (const std::optional<SyncBuffer>& sync = kernel.sync_buffer)
        fill_with_ones(sync->address.in(call), sizes[sync->words], stream);
      const CudaDevice::Grid grid{sizes[kernel.blocks], sizes[kernel.cluster_blocks], kernel.threads,
                                  sizes[kernel.shared_bytes], kernel.blocks_wait};
      device_.launch(kernel.function, grid, kernel.parameters.pack(call), stream);
    }
  }

 private:
  using Slot = sizes::Evaluator::Slot;

  struct Kernel {
    void* function;
    ParameterPacker parameters;
    std::optional<SyncBuffer> sync_buffer;
    Slot blocks;
    Slot cluster_blocks;
    int threads;
    Slot shared_bytes;
    bool blocks_wait;
  };

  void fill_with_ones(KernelArgument address, int64_t words, void* stream) const {
    constexpr int kThreads = 256;
    constexpr int kWordsPerThread = 8;
    const int64_t blocks =
        std::min<int64_t>(ceil_div(words, int64_t{kThreads} * kWordsPerThread), device_.gpu().multiprocessors);
    std::array<KernelArgument, 2> parameters = {address, static_cast<KernelArgument>(words)};
    device_.launch(fill_kernel_, {blocks, 1, kThreads, 0, false}, parameters.data(), stream);
  }

  const CudaDevice& device_;
  Slot workspace_bytes_;
  std::vector<Kernel> kernels_;
  void* fill_kernel_ = nullptr;
};

}  // namespace

std::unique_ptr<Executable> load_for_cuda(const codegen::Plan& plan, sizes::Evaluator& evaluator, int device_index) {
  return std::make_unique<CudaExecutable>(plan, evaluator, device_index);
}

}  // namespace postlude::runtime
