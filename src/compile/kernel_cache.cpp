#include "compile/kernel_cache.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "compile/disk_cache.hpp"
#include "support/fork_safety.hpp"
#include "support/numeric.hpp"
#include "support/progress.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

std::atomic<std::int64_t> compiles = 0;
std::atomic<std::int64_t> disk_hits = 0;

struct Entry {
  std::mutex building;
  int fork_depth = 0;  // of the process that `building` belongs to
  std::atomic<void*> function = nullptr;
  std::function<void()> unload;
  std::int64_t last_use = 0;
};

using Entries = std::map<std::pair<std::string, int>, std::shared_ptr<Entry>>;

// `setup_mutex` guards it.
Entries& entries() {
  static Entries known;
  return known;
}

std::shared_ptr<Entry> entry_for(const compile::CompileJob& job) {
  const std::pair name{digest(job.key), job.place};
  const std::lock_guard lock(setup_mutex());
  static std::int64_t uses = 0;
  std::shared_ptr<Entry>& entry = entries()[name];
  if (!entry) entry = std::make_shared<Entry>();
  entry->last_use = ++uses;
  // A thread of the parent may have been building it at the fork. That thread is not here, so the child starts again.
  if (std::exchange(entry->fork_depth, fork_depth()) != fork_depth()) std::construct_at(&entry->building);
  return entry;
}

// An entry that only the table holds can gain no other holder while the mutex is locked.
void unload_longest_idle() {
  const std::lock_guard lock(setup_mutex());
  std::vector<Entries::iterator> idle;
  for (auto known = entries().begin(); known != entries().end(); ++known) {
    const std::shared_ptr<Entry>& entry = known->second;
    if (entry.use_count() == 1 && (entry->function == nullptr || entry->unload)) idle.push_back(known);
  }
  std::ranges::sort(idle, std::greater{}, [](Entries::iterator known) { return known->second->last_use; });
  for (int i = compile::kMostIdleFunctions; i < length(idle); ++i) {
    if (idle[i]->second->unload) idle[i]->second->unload();
    entries().erase(idle[i]);
  }
}

void build(const compile::CompileJob& job, Entry& entry) {
  const std::lock_guard lock(entry.building);
  if (entry.function != nullptr) return;
  const compile::DiskCache disk = compile::DiskCache::of_user();
  const std::optional<std::string> stored = disk.find(job.key);
  const std::string binary = stored ? *stored : job.compile();
  compile::LoadedFunction loaded = job.load(binary);
  // Store the binary only after it has loaded, so that the output of a broken compiler is never cached.
  if (!stored) disk.store(job.key, binary);
  if (job.counted) ++(stored ? disk_hits : compiles);
  entry.unload = std::move(loaded.unload);
  entry.function = loaded.address;
}

}  // namespace

Stats stats() { return {compiles, disk_hits}; }

std::vector<std::shared_ptr<void>> compile::obtain(const std::vector<CompileJob>& jobs) {
  std::vector<std::shared_ptr<Entry>> wanted;
  std::vector<std::size_t> absent;  // of equal jobs only the first, or threads would wait for each other
  std::set<const Entry*> seen;
  for (const CompileJob& job : jobs) {
    const Entry* const entry = wanted.emplace_back(entry_for(job)).get();
    if (entry->function == nullptr && seen.insert(entry).second) absent.push_back(wanted.size() - 1);
  }
  if (!absent.empty()) unload_longest_idle();
  Progress progress("compiling kernels", length(absent));
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < absent.size(); i = next++) {
        build(jobs[absent[i]], *wanted[absent[i]]);
        progress.advance();
      }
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

  std::vector<std::shared_ptr<void>> functions;
  functions.reserve(wanted.size());
  for (const std::shared_ptr<Entry>& entry : wanted) functions.emplace_back(entry, entry->function.load());
  return functions;
}

}  // namespace postlude
