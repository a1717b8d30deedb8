#include "runtime/tuning.hpp"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <utility>

#include "compile/disk_cache.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

using ir::KernelArgument;

constexpr int kCandidates = 10;
constexpr int kRounds = 3;
constexpr int kAllocationAlignment = 256;
// The card is limited by power, so a kernel shows its speed only once the clock has settled under it.
constexpr double kWindowSeconds = 0.03;

Request untuned(Request request, const std::string& schedule = "") {
  request.options.tune = false;
  request.switches.schedule = schedule;
  return request;
}

std::string key_of(const Request& request, const codegen::Plan& plan) {
  const CudaDevice& device = CudaDevice::get(request.device.index);
  const int multiprocessors = request.multiprocessors != 0 ? request.multiprocessors : device.gpu().multiprocessors;
  std::string key = text_of("tuned on ", multiprocessors, " multiprocessors of ", device.name(), "\n");
  for (const ir::NodeId id : request.graph.canonical_order(request.graph.results())) {
    const ir::Node& node = request.graph[id];
    if (!node.is_product()) continue;
    key += text_of(join(request.graph[node.operands[1]].shape), " ",
                   power_of_two_from(ir::element_count(node.shape) + 1), "\n");
  }
  for (const codegen::Launch& launch : plan.launches) key += launch.source;
  return key;
}

std::vector<std::string> candidates_of(const codegen::Plan& plan) {
  std::vector<std::string> names;
  for (const codegen::Launch& launch : plan.launches) {
    if (names.empty()) names = launch.schedules;
  }
  names.resize(std::min(length(names), kCandidates));
  return names;
}

// The bytes that a view reaches below and from its first element.
std::pair<int64_t, int64_t> reach_of(const ir::Buffer& view) {
  int64_t below = 0;
  int64_t above = 1;
  const Shape shape = view.shape.examples();
  const Shape strides = view.strides.examples();
  for (int dim = 0; dim < length(shape); ++dim)
    (strides[dim] < 0 ? below : above) += std::abs(strides[dim]) * std::max<int64_t>(shape[dim] - 1, 0);
  return {below * ir::bytes_of(view.dtype), above * ir::bytes_of(view.dtype)};
}

// The call itself, which will overwrite its results anyway. Only a result that is also an argument goes to scratch
// memory instead, so that the argument keeps its values.
class Rehearsal {
 public:
  Rehearsal(const ir::Signature& signature, const SampleCall& call, int64_t workspace_bytes)
      : arguments_(call.arguments.begin(), call.arguments.end()), stream_(call.stream) {
    int64_t bytes = workspace_bytes;
    std::map<ir::BufferId, int64_t> offsets;
    for (const auto& [argument, result] : signature.aliases) {
      const auto [below, above] = reach_of(signature.buffers[result]);
      offsets[result] = round_up(bytes + below, kAllocationAlignment);
      bytes = offsets[result] + above;
    }
    if (bytes > 0 && call.allocate) {
      const BesideCaptures relaxed;
      scratch_ = call.allocate(bytes);
    } else {
      owned_ = CudaDevice::allocate(bytes, stream_);
      scratch_ = owned_.get();
    }
    for (const auto& [result, offset] : offsets)
      arguments_[result] = reinterpret_cast<KernelArgument>(scratch_) + offset;
  }

  double seconds_a_call(const Compiled& compiled, int calls) const {
    const auto enqueue = [&] {
      for (int done = 0; done < calls; ++done) compiled.run(arguments_, scratch_, stream_);
    };
    return CudaDevice::time(stream_, enqueue) / calls;
  }

 private:
  std::vector<KernelArgument> arguments_;
  void* stream_;
  CudaDevice::Memory owned_;
  void* scratch_ = nullptr;  // the workspace, and then the results that are also arguments
};

std::string fastest(const Request& request, const std::vector<std::string>& names, const SampleCall& call) {
  const auto progress = [&](std::string_view doing, int done) {
    std::cerr << "\rpostlude: tuning: " << doing << " " << done << " of " << names.size() << " schedules" << std::flush;
  };
  std::vector<std::future<Compiled>> compiling;
  compiling.reserve(names.size());
  for (const std::string& name : names) {
    compiling.push_back(std::async(std::launch::async, [&request, name] { return compile(untuned(request, name)); }));
  }
  std::vector<Compiled> candidates;
  int64_t workspace_bytes = 0;
  for (std::future<Compiled>& job : compiling) {
    workspace_bytes = std::max(workspace_bytes, candidates.emplace_back(job.get()).workspace_bytes);
    progress("compiled", length(candidates));
  }

  const Rehearsal rehearsal(request.signature, call, workspace_bytes);
  const int calls = static_cast<int>(kWindowSeconds / rehearsal.seconds_a_call(candidates[0], 3)) + 1;
  std::vector<std::vector<double>> times(names.size());
  for (int turn = 0; turn < kRounds * length(names); ++turn) {
    const int which = turn % length(names);
    rehearsal.seconds_a_call(candidates[which], calls);
    times[which].push_back(rehearsal.seconds_a_call(candidates[which], calls));
    progress("   timed", (turn + 1) / kRounds);
  }
  for (std::vector<double>& own : times) std::ranges::sort(own);
  const auto best =
      std::ranges::min_element(times, {}, [](const std::vector<double>& own) { return own[kRounds / 2]; });
  std::cerr << ", and chose " << names[best - times.begin()] << "\n";
  return names[best - times.begin()];
}

}  // namespace

std::optional<Request> tune(const Request& request, const SampleCall& call) {
  const CudaDevice::Scope scope(CudaDevice::get(request.device.index));
  const codegen::Plan plan = plan_request(untuned(request)).plan;
  const compile::DiskCache disk = compile::DiskCache::of_user();
  const std::string key = key_of(request, plan);
  const std::vector<std::string> names = candidates_of(plan);
  std::optional<std::string> schedule = names.size() > 1 ? disk.find(key) : "";
  if (!schedule && !CudaDevice::is_capturing(call.stream)) {
    schedule = fastest(request, names, call);
    disk.store(key, *schedule);
  }
  return schedule ? std::optional(untuned(request, *schedule)) : std::nullopt;
}

Request as_last_tuned(Request request) {
  if (!request.options.tune || request.device.kind != Device::Kind::Cuda) return request;
  const std::string key = key_of(request, plan_request(untuned(request)).plan);
  return untuned(std::move(request), compile::DiskCache::of_user().find(key).value_or(""));
}

}  // namespace postlude::runtime
