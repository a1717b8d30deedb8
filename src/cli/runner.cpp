#include "cli/runner.hpp"

#include <chrono>

namespace postlude::cli {
namespace {

using ir::KernelArgument;
using runtime::CudaDevice;

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Runner::Runner(const Problem& problem, const runtime::Request& request) {
  if (is_gpu(request.options.target)) gpu_.emplace(CudaDevice::get(0));
  for (const Problem::Input& input : problem.inputs()) {
    const auto* real = std::get_if<double>(&input.declared);
    const auto* integer = std::get_if<int64_t>(&input.declared);
    if (const auto* array = std::get_if<Array>(&input.declared)) {
      arguments_.push_back(place(*array));
      if (gpu_) CudaDevice::copy(ir::address_in(arguments_.back()), array->elements.get(), array->bytes());
    } else {
      arguments_.push_back(real != nullptr ? ir::Scalar::of_real(*real).bits : integer != nullptr ? *integer : 0);
    }
  }
  for (const ir::NodeId id : request.graph.results())
    arguments_.push_back(
        place(results_.emplace_back(request.graph[id].dtype, request.graph[id].shape.values()).allocate()));
  compile_seconds_ = seconds_for([&] { compiled_ = runtime::compile(on_device(request), {arguments_}); });
  workspace_ =
      ir::address_in(place(workspace_on_host_.emplace(DType::UInt8, Shape{compiled_.workspace_bytes}).allocate()));
}

KernelArgument Runner::place(const Array& array) {
  if (!gpu_) return reinterpret_cast<KernelArgument>(array.elements.get());
  return reinterpret_cast<KernelArgument>(gpu_memory_.emplace_back(CudaDevice::allocate(array.bytes(), nullptr)).get());
}

double Runner::time(int64_t calls) const {
  const auto work = [&] {
    for (int64_t call = 0; call < calls; ++call) compiled_.run(arguments_, workspace_, nullptr);
  };
  return (gpu_ ? CudaDevice::time(nullptr, work) : seconds_for(work)) / static_cast<double>(calls);
}

std::vector<Array> Runner::results() const {
  time(1);
  for (int i = 0; gpu_ && i < length(results_); ++i) {
    const KernelArgument address = arguments_[length(arguments_) - length(results_) + i];
    CudaDevice::copy(results_[i].elements.get(), ir::address_in(address), results_[i].bytes());
  }
  return results_;
}

}  // namespace postlude::cli
