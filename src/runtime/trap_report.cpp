#include "runtime/trap_report.hpp"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "ir/fault.hpp"
#include "support/fork_safety.hpp"

namespace postlude::runtime {
namespace {

constexpr std::size_t kPageBytes = 4096;
constexpr std::chrono::milliseconds kWatchPeriod(100);

// The library's own memory, which can still be read once the trap has destroyed the context.
struct alignas(kPageBytes) Record {
  std::atomic<int64_t> fault;
  std::atomic<int64_t> index;
} record;

std::mutex printing;

bool report_any_fault() {
  static bool reported = false;
  if (record.fault == 0) return false;
  const std::lock_guard lock(printing);  // so that the process does not exit in the middle of the message
  if (!reported) {
    const std::string cause = ir::describe(static_cast<ir::Fault>(record.fault.load()), record.index);
    std::fputs(("postlude: a device-side assertion failed: " + cause + "\n").c_str(), stderr);
  }
  return reported = true;
}

}  // namespace

ir::KernelArgument trap_record(const CudaDevice& device) {
  static bool watched = false;
  const std::lock_guard lock(setup_mutex());
  const CudaDevice::Scope scope(device);
  if (!watched) {
    device.pin(&record, sizeof record);
    std::atexit([] { report_any_fault(); });
    std::thread([] {
      while (!report_any_fault()) std::this_thread::sleep_for(kWatchPeriod);
    }).detach();
    watched = true;
  }
  return CudaDevice::address_of_pinned(&record);
}

}  // namespace postlude::runtime
