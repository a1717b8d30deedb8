#include "runtime/executable.hpp"

#include <atomic>
#include <cstring>

#include "runtime/parameter_packer.hpp"
#include "runtime/thread_pool.hpp"
#include "support/system.hpp"
#include "targets/cpu/kernel/scratch.hpp"

namespace postlude::runtime {
namespace {

using ir::KernelArgument;

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const codegen::Plan& plan, sizes::Evaluator& evaluator, const compile::HostCompiler& compiler)
      : workspace_bytes_(evaluator.add(plan.workspace_bytes)) {
    std::vector<compile::CompileJob> jobs;
    for (const codegen::Launch& launch : plan.launches) {
      jobs.push_back(compiler.job(launch.source, "run"));
      if (!launch.library_source.empty())
        jobs.emplace_back(compiler.job(launch.library_source, "mainloop")).counted = false;
    }
    functions_ = compile::obtain(jobs);
    auto next = functions_.begin();
    for (const codegen::Launch& launch : plan.launches) {
      const auto entry = reinterpret_cast<Entry>((next++)->get());
      kernels_.push_back({entry,
                          launch.library_source.empty() ? nullptr : (next++)->get(),
                          {plan, launch.parameters, evaluator},
                          SyncBuffer::of(plan, launch, evaluator),
                          evaluator.add(launch.blocks),
                          evaluator.add(launch.local_bytes),
                          launch.has_prologue});
    }
  }

  void run(std::span<const int64_t> sizes, std::span<const KernelArgument> arguments, void* workspace,
           void* /*stream*/) const override {
    std::unique_ptr<Line[]> own;
    if (workspace == nullptr && sizes[workspace_bytes_] > 0) {
      own.reset(new (std::nothrow) Line[sizes[workspace_bytes_] / sizeof(Line)]);
      if (!own) throw OutOfMemory(sizes[workspace_bytes_], "workspace");
      workspace = own.get();
    }
    const CallValues call{sizes, arguments, workspace};
    for (const Kernel& kernel : kernels_) {
      const void* parameters = kernel.parameters.pack(call);
      if (const std::optional<SyncBuffer>& sync = kernel.sync_buffer)
        std::memset(ir::address_in(sync->address.in(call)), 0xFF, sizeof(std::uint32_t) * sizes[sync->words]);
      if (kernel.has_prologue) run_kernel(kernel, parameters, kPrologueTask, 1, sizes[kernel.scratch_bytes]);
      run_kernel(kernel, parameters, 0, sizes[kernel.tasks], sizes[kernel.scratch_bytes]);
    }
  }

 private:
  using Entry = void (*)(const void* parameters, int64_t task, std::byte* scratch, void* mainloop);
  struct Kernel {
    Entry entry;
    void* mainloop;
    ParameterPacker parameters;
    std::optional<SyncBuffer> sync_buffer;
    sizes::Evaluator::Slot tasks;
    sizes::Evaluator::Slot scratch_bytes;
    bool has_prologue;
  };

  static void run_kernel(const Kernel& kernel, const void* parameters, int64_t first_task, int64_t tasks,
                         int64_t scratch_bytes) {
    std::atomic_flag has_failed;
    FaultRecord failure{};
    run_tasks(tasks, scratch_bytes, [&](int64_t task, std::byte* scratch) {
      kernel.entry(parameters, first_task + task, scratch, kernel.mainloop);
      if (fault_in(scratch).fault != 0 && !has_failed.test_and_set()) failure = fault_in(scratch);
    });
    if (failure.fault != 0) ir::throw_fault(static_cast<ir::Fault>(failure.fault), failure.index);
  }

  sizes::Evaluator::Slot workspace_bytes_;
  std::vector<std::shared_ptr<void>> functions_;  // which keep the kernels loaded
  std::vector<Kernel> kernels_;
};

}  // namespace

std::unique_ptr<Executable> load_for_cpu(const codegen::Plan& plan, sizes::Evaluator& evaluator,
                                         const compile::HostCompiler& compiler) {
  return std::make_unique<CpuExecutable>(plan, evaluator, compiler);
}

}  // namespace postlude::runtime
