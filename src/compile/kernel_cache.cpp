#include "compile/kernel_cache.hpp"

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "compile/disk_cache.hpp"
#include "support/fork_safety.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

std::atomic<std::int64_t> compiles = 0;
std::atomic<std::int64_t> disk_hits = 0;

struct Entry {
  std::mutex building;
  int fork_depth = 0;  // of the process that `building` belongs to
  std::atomic<void*> function = nullptr;
};

Entry& entry_for(const compile::CompileJob& job) {
  const std::pair name{digest(job.key), job.place};
  const std::lock_guard lock(setup_mutex());
  static std::map<std::pair<std::string, int>, Entry> entries;
  Entry& entry = entries[name];
  // A thread of the parent may have been building it at the fork. That thread is not here, so the child starts again.
  if (std::exchange(entry.fork_depth, fork_depth()) != fork_depth()) std::construct_at(&entry.building);
  return entry;
}

void build(const compile::CompileJob& job, Entry& entry) {
  const std::lock_guard lock(entry.building);
  if (entry.function != nullptr) return;
  const compile::DiskCache disk = compile::DiskCache::of_user();
  const std::optional<std::string> stored = disk.find(job.key);
  const std::string binary = stored ? *stored : job.compile();
  void* const function = job.load(binary);
  // Store the binary only after it has loaded, so that the output of a broken compiler is never cached.
  if (!stored) disk.store(job.key, binary);
  if (job.counted) ++(stored ? disk_hits : compiles);
  entry.function = function;
}

}  // namespace

Stats stats() { return {compiles, disk_hits}; }

std::vector<void*> compile::obtain(const std::vector<CompileJob>& jobs) {
  std::vector<Entry*> entries;
  std::vector<std::size_t> absent;
  for (const CompileJob& job : jobs) {
    if (entries.emplace_back(&entry_for(job))->function == nullptr) absent.push_back(entries.size() - 1);
  }
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < absent.size(); i = next++) build(jobs[absent[i]], *entries[absent[i]]);
    } catch (...) {
      next = absent.size();  // after Ctrl-C or a failure, nobody should start another compiler
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<std::size_t>(absent.size(), std::thread::hardware_concurrency())) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));  // deferred if no thread can start
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();

  std::vector<void*> functions;
  functions.reserve(entries.size());
  for (const Entry* entry : entries) functions.push_back(entry->function);
  return functions;
}

}  // namespace postlude
