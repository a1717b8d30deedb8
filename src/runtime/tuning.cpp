#include "runtime/tuning.hpp"

#include <bit>
#include <future>
#include <iostream>

#include "runtime/disk_cache.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

using ir::Word;

constexpr int kCandidates = 10;
constexpr int kRounds = 3;
// The card is limited by power, so a kernel shows its speed only once the clock has settled under it.
constexpr double kWindowSeconds = 0.03;

Request untuned(Request request, const std::string& schedule = "") {
  request.options.tune = false;
  request.switches.schedule = schedule;
  return request;
}

std::string key_of(const Request& request, const plan::Plan& plan) {
  std::string key = text_of("tuned on ", CudaDevice::get(request.device.index).name(), "\n");
  const ir::Product product = ir::product_of(request.signature);
  const auto size = static_cast<std::uint64_t>(ir::element_count(product.shape));
  key += text_of(ir::spell(request.signature.buffers[ir::Signature::kB].shape), " ", std::bit_width(size), "\n");
  for (const plan::Launch& launch : plan.launches) key += launch.source;
  return key;
}

std::vector<std::string> candidates_of(const plan::Plan& plan) {
  std::vector<std::string> names;
  for (const plan::Launch& launch : plan.launches) {
    if (names.empty()) names = launch.schedules;
  }
  names.resize(std::min(length(names), kCandidates));
  return names;
}

// The call's inputs, with outputs of the same layouts that nobody else sees.
class Rehearsal {
 public:
  Rehearsal(const ir::Signature& signature, std::span<const Word> words, int64_t workspace_bytes, void* stream)
      : words_(words.begin(), words.begin() + signature.result(0)),
        workspace_(CudaDevice::allocate(workspace_bytes, stream)),
        stream_(stream) {
    for (ir::BufferId id = signature.result(0); id < length(signature.buffers); ++id) {
      const ir::Buffer& result = signature.buffers[id];
      int64_t below = 0;
      int64_t above = 0;
      for (int dim = 0; dim < length(result.shape); ++dim) {
        (result.strides[dim] < 0 ? below : above) +=
            std::abs(result.strides[dim]) * std::max<int64_t>(result.shape[dim] - 1, 0);
      }
      const int64_t start = round_up(below * ir::bytes_of(result.dtype), ir::kFullAlignment);
      outputs_.push_back(CudaDevice::allocate(start + (above + 1) * ir::bytes_of(result.dtype), stream));
      words_.push_back(reinterpret_cast<Word>(outputs_.back().get()) + start);
    }
  }

  double seconds_a_call(const Compiled& compiled, int calls) const {
    const auto enqueue = [&] {
      for (int call = 0; call < calls; ++call) compiled.executable->run(words_, workspace_.get(), stream_);
    };
    return CudaDevice::time(stream_, enqueue) / calls;
  }

 private:
  std::vector<Word> words_;
  std::vector<CudaDevice::Memory> outputs_;
  CudaDevice::Memory workspace_;
  void* stream_;
};

std::string fastest(Request request, const std::vector<std::string>& names, std::span<const Word> words, void* stream) {
  const auto progress = [&](std::string_view doing, int done) {
    std::cerr << "\rpostlude: tuning: " << doing << " " << done << " of " << names.size() << " schedules" << std::flush;
  };
  request.signature.aliases.clear();
  std::vector<std::future<Compiled>> compiling;
  compiling.reserve(names.size());
  for (const std::string& name : names) {
    compiling.push_back(
        std::async(std::launch::async, [&request, name] { return compile(untuned(request, name), {}, nullptr); }));
  }
  std::vector<Compiled> candidates;
  int64_t workspace_bytes = 0;
  for (std::future<Compiled>& job : compiling) {
    workspace_bytes = std::max(workspace_bytes, candidates.emplace_back(job.get()).workspace_bytes);
    progress("compiled", length(candidates));
  }

  const Rehearsal rehearsal(request.signature, words, workspace_bytes, stream);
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

Compiled compile_tuned(const Request& request, std::span<const Word> words, void* stream) {
  const CudaDevice::Scope scope(CudaDevice::get(request.device.index));
  const plan::Plan plan = plan_request(untuned(request)).plan;
  const DiskCache disk = DiskCache::of_user();
  const std::string key = key_of(request, plan);
  const std::vector<std::string> names = candidates_of(plan);
  std::optional<std::string> schedule = names.size() > 1 ? disk.find(key) : "";
  if (!schedule && !CudaDevice::is_capturing(stream)) {
    schedule = fastest(request, names, words, stream);
    disk.store(key, *schedule);
  }
  Compiled compiled = compile(untuned(request, schedule.value_or("")), words, stream);
  compiled.provisional = !schedule;
  return compiled;
}

Request as_last_tuned(Request request) {
  if (!request.options.tune || request.device.kind != Device::Kind::Cuda) return request;
  const std::string key = key_of(request, plan_request(untuned(request)).plan);
  return untuned(std::move(request), DiskCache::of_user().find(key).value_or(""));
}

}  // namespace postlude::runtime
