#include "runtime/executable.hpp"

#include <atomic>
#include <cstring>

#include "backends/cpu/kernel/scratch.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime/system.hpp"
#include "runtime/thread_pool.hpp"

namespace postlude::runtime {
namespace {

using ir::Word;
using plan::ParameterBlock;

struct alignas(ParameterBlock::kAlignment) Line {
  std::byte bytes[ParameterBlock::kAlignment];
};

// A plan, less the source text that only compiling needs.
class PlanExecutable : public Executable {
 protected:
  void keep(plan::Plan plan) {
    plan_ = std::move(plan);
    for (plan::Launch& launch : plan_.launches) {
      launch.source = launch.library_source = std::string();
      launch.source.shrink_to_fit();
      launch.library_source.shrink_to_fit();
      constants_.push_back(launch.parameters.bytes());
    }
  }

  const plan::Plan& plan() const { return plan_; }

  Word in_workspace(ir::BufferId id, void* workspace) const {
    return reinterpret_cast<Word>(workspace) + plan_.workspace_at.at(id);
  }

  // The result lasts until this thread's next call.
  void* pack(int index, std::span<const Word> words, void* workspace) const {
    thread_local std::vector<Line> packed;
    const std::vector<std::byte>& constants = constants_[index];
    packed.resize(std::max(packed.size(), constants.size() / sizeof(Line) + 1));
    auto* const bytes = static_cast<std::byte*>(std::memcpy(packed.data(), constants.data(), constants.size()));
    const auto word_of = [&](ir::BufferId id) { return id < length(words) ? words[id] : in_workspace(id, workspace); };
    const ParameterBlock& block = plan_.launches[index].parameters;
    for (const ParameterBlock::WordField& field : block.word_fields()) {
      const Word word = word_of(field.buffer) + field.byte_offset;
      std::memcpy(bytes + field.position, &word, sizeof word);
    }
    for (const ParameterBlock::TensorMapField& field : block.tensor_map_fields()) {
      CudaDevice::encode_tensor_map(bytes + field.position, field.window, word_of(field.window.buffer));
    }
    return bytes;
  }

 private:
  plan::Plan plan_;
  std::vector<std::vector<std::byte>> constants_;
};

class CpuExecutable final : public PlanExecutable {
 public:
  CpuExecutable(plan::Plan plan, const HostCompiler& compiler) {
    std::vector<CompileJob> jobs;
    for (const plan::Launch& launch : plan.launches) {
      jobs.push_back(compiler.job(launch.source, "run"));
      if (!launch.library_source.empty())
        jobs.emplace_back(compiler.job(launch.library_source, "mainloop")).counted = false;
    }
    const std::vector<void*> functions = obtain(jobs);
    auto next = functions.begin();
    for (const plan::Launch& launch : plan.launches) {
      const auto entry = reinterpret_cast<Entry>(*next++);
      kernels_.push_back({entry, launch.library_source.empty() ? nullptr : *next++});
    }
    keep(std::move(plan));
  }

  void run(std::span<const Word> words, void* workspace, void* /*stream*/) const override {
    std::unique_ptr<Line[]> own;
    if (workspace == nullptr && plan().workspace_bytes > 0) {
      own.reset(new (std::nothrow) Line[plan().workspace_bytes / sizeof(Line)]);
      if (!own) throw OutOfMemory(plan().workspace_bytes, "workspace");
      workspace = own.get();
    }
    for (int i = 0; i < length(kernels_); ++i) {
      const void* parameters = pack(i, words, workspace);
      const Kernel& kernel = kernels_[i];
      if (const std::optional<ir::BufferId> mailbox = plan().launches[i].mailbox) {
        std::memset(ir::address_in(in_workspace(*mailbox, workspace)), 0xFF,
                    sizeof(std::uint32_t) * plan().buffers[*mailbox].shape[0]);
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

class CudaExecutable final : public PlanExecutable {
 public:
  CudaExecutable(plan::Plan plan, int device_index) : device_(CudaDevice::get(device_index)) {
    const int architecture = device_.gpu().architecture;
    const auto load = [&](const std::string& cubin) {
      const CudaDevice::Scope scope(device_);
      return device_.load_kernel(cubin);
    };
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

std::unique_ptr<Executable> load_for_cpu(plan::Plan plan, const HostCompiler& compiler) {
  return std::make_unique<CpuExecutable>(std::move(plan), compiler);
}

std::unique_ptr<Executable> load_for_cuda(plan::Plan plan, int device_index) {
  return std::make_unique<CudaExecutable>(std::move(plan), device_index);
}

}  // namespace postlude::runtime
