#include "runtime/executable.hpp"

#include <atomic>
#include <cstring>

#include "runtime/plan_executable.hpp"
#include "runtime/thread_pool.hpp"
#include "support/system.hpp"
#include "targets/cpu/kernel/scratch.hpp"

namespace postlude::runtime {
namespace {

using ir::KernelArgument;

class CpuExecutable final : public PlanExecutable {
 public:
  CpuExecutable(codegen::Plan plan, const compile::HostCompiler& compiler) {
    std::vector<compile::CompileJob> jobs;
    for (const codegen::Launch& launch : plan.launches) {
      jobs.push_back(compiler.job(launch.source, "run"));
      if (!launch.library_source.empty())
        jobs.emplace_back(compiler.job(launch.library_source, "mainloop")).counted = false;
    }
    const std::vector<void*> functions = compile::obtain(jobs);
    auto next = functions.begin();
    for (const codegen::Launch& launch : plan.launches) {
      const auto entry = reinterpret_cast<Entry>(*next++);
      kernels_.push_back({entry, launch.library_source.empty() ? nullptr : *next++});
    }
    keep(std::move(plan));
  }

  void run(std::span<const KernelArgument> arguments, void* workspace, void* /*stream*/) const override {
    std::unique_ptr<Line[]> own;
    if (workspace == nullptr && plan().workspace_bytes > 0) {
      own.reset(new (std::nothrow) Line[plan().workspace_bytes / sizeof(Line)]);
      if (!own) throw OutOfMemory(plan().workspace_bytes, "workspace");
      workspace = own.get();
    }
    for (int i = 0; i < length(kernels_); ++i) {
      const void* parameters = pack(i, arguments, workspace);
      const Kernel& kernel = kernels_[i];
      if (const std::optional<ir::BufferId> sync_buffer = plan().launches[i].sync_buffer) {
        std::memset(ir::address_in(in_workspace(*sync_buffer, workspace)), 0xFF,
                    sizeof(std::uint32_t) * plan().buffers[*sync_buffer].shape[0]);
      }
      std::atomic_flag has_failed;
      FaultRecord failure{};
      run_tasks(plan().launches[i].blocks, plan().launches[i].local_bytes, [&](int64_t task, std::byte* scratch) {
        kernel.entry(parameters, task, scratch, kernel.mainloop);
        if (fault_in(scratch).fault != 0 && !has_failed.test_and_set()) failure = fault_in(scratch);
      });
      if (failure.fault != 0) ir::throw_fault(static_cast<ir::Fault>(failure.fault), failure.index);
    }
  }

 private:
  using Entry = void (*)(const void* parameters, int64_t task, std::byte* scratch, void* mainloop);
  struct Kernel {
    Entry entry;
    void* mainloop;
  };

  std::vector<Kernel> kernels_;
};

}  // namespace

std::unique_ptr<Executable> load_for_cpu(codegen::Plan plan, const compile::HostCompiler& compiler) {
  return std::make_unique<CpuExecutable>(std::move(plan), compiler);
}

}  // namespace postlude::runtime
