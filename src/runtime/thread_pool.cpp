#include "runtime/thread_pool.hpp"

#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "support/fork_safety.hpp"
#include "support/system.hpp"
#include "support/warnings.hpp"
#include "targets/cpu/kernel/scratch.hpp"

namespace postlude::runtime {
namespace {

constexpr std::size_t kCacheLine = 64;

constexpr std::array kRuntimeStems = {"libgomp.", "libgomp-", "libomp.", "libomp-", "libiomp5."};

// Whether this process was forked, before it loaded us, from one that has an OpenMP runtime.
bool inherited_a_runtime() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  const std::string status = read_file("/proc/self/stat").value_or("");
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string parent;
  std::string skipped;
  unsigned flags = 0;
  fields >> skipped >> parent >> skipped >> skipped >> skipped >> skipped >> flags;
  if ((flags & kForkedWithoutExec) == 0) return false;
  const std::string maps = read_file("/proc/" + parent + "/maps").value_or("");
  return std::ranges::any_of(kRuntimeStems, [&](const char* stem) { return maps.find(stem) != std::string::npos; });
}

// GNU's runtime hangs in a forked child, whose copy of the pool has no threads behind it.
std::atomic<bool> forked = inherited_a_runtime();
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// GNU's, LLVM's and Intel's runtimes all have these.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*max_threads)();
  int (*thread_number)();
};

OpenMp openmp_in(const Library& library) {
  return {library.function<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel"),
          library.function<int()>("omp_get_max_threads"), library.function<int()>("omp_get_thread_num")};
}

// The runtime that PyTorch's own calls reach. As for them, a preloaded one comes before the one in PyTorch's package.
std::optional<OpenMp> openmp_of_pytorch() {
  const std::optional<Library> torch = Library::if_loaded("libtorch_cpu.so");
  if (!torch || !torch->has("GOMP_parallel")) return std::nullopt;
  OpenMp runtime = openmp_in(Library::global().has("GOMP_parallel") ? Library::global() : *torch);
  // OpenMP keeps a count for each thread. at::get_num_threads gives a new thread the one from torch.set_num_threads.
  constexpr const char* kGetNumThreads = "_ZN2at15get_num_threadsEv";
  if (torch->has(kGetNumThreads)) runtime.max_threads = torch->function<int()>(kGetNumThreads);
  return runtime;
}

// A runtime that the process already has comes first: the idle threads of a second would spin against it.
std::optional<OpenMp> any_openmp() {
  if (Library::global().has("GOMP_parallel")) return openmp_in(Library::global());
  std::vector<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, std::size_t, void* found) {
        const std::string file = std::filesystem::path(loaded->dlpi_name).filename();
        for (const char* stem : kRuntimeStems) {
          if (file.starts_with(stem)) static_cast<std::vector<std::string>*>(found)->emplace_back(loaded->dlpi_name);
        }
        return 0;
      },
      &names);
  names.insert(names.end(), {"libgomp.so.1", "libomp.so.5", "libomp.so"});
  if (const std::optional<Library> library = Library::open(names)) return openmp_in(*library);
  warn_once("there is no OpenMP runtime (libgomp or libomp), so CPU kernels run on one thread");
  return std::nullopt;
}

// Null until a kernel is planned, and if there is none.
std::atomic<const OpenMp*> chosen_openmp = nullptr;

void choose_openmp() {
  const std::lock_guard lock(setup_mutex());
  static std::optional<OpenMp> pytorchs;
  if (!pytorchs) pytorchs = openmp_of_pytorch();
  if (pytorchs) {
    chosen_openmp = &*pytorchs;
    return;
  }
  static const std::optional<OpenMp> other = any_openmp();
  if (other) chosen_openmp = &*other;
}

int threads_of(const OpenMp* openmp) { return !forked && openmp != nullptr ? openmp->max_threads() : 1; }

// Each thread starts on its own run of tasks, which share packed blocks, and then helps with the others'.
struct Team {
  struct alignas(kCacheLine) Queue {
    std::atomic<int64_t> taken = 0;
  };

  const OpenMp* openmp;
  int64_t count;
  int64_t scratch_bytes;
  const std::function<void(int64_t, std::byte*)>& run;
  std::vector<Queue> queues;
  std::atomic<bool> started = false;

  void work(int thread) {
    auto* const memory = static_cast<std::byte*>(fresh_scratch(scratch_bytes));
    if (memory == nullptr) return;  // the other threads take its share
    started = true;
    const int threads = length(queues);
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      const int64_t first = count * owner / threads;
      const int64_t end = count * (owner + 1) / threads;
      // Looking first leaves an empty queue's cache line shared among all who pass.
      for (std::atomic<int64_t>& taken = queues[owner].taken; first + taken.load(std::memory_order_relaxed) < end;) {
        if (const int64_t task = first + taken.fetch_add(1, std::memory_order_relaxed); task < end) run(task, memory);
      }
    }
  }
};

}  // namespace

int thread_count() {
  if (!forked) choose_openmp();
  return threads_of(chosen_openmp);
}

void run_tasks(int64_t count, int64_t scratch_bytes, const std::function<void(int64_t, std::byte*)>& run) {
  const OpenMp* const openmp = chosen_openmp;
  const int threads = count > 1 ? threads_of(openmp) : 1;
  Team team{openmp, count, scratch_bytes, run, std::vector<Team::Queue>(threads)};
  if (threads == 1) {
    team.work(0);
  } else {
    const auto join_in = [](void* shared) {
      Team& joined = *static_cast<Team*>(shared);
      joined.work(joined.openmp->thread_number());
    };
    openmp->parallel(join_in, &team, threads, 0);
  }
  if (!team.started) throw OutOfMemory(scratch_bytes, "scratch for a thread");
}

}  // namespace postlude::runtime
