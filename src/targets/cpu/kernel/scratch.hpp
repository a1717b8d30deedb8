#pragma once

// The library and exported code both run CPU kernels, and both take a thread's scratch memory from here.

#include <cstdlib>
#include <cstring>
#ifdef __linux__
#include <sys/mman.h>
#endif

/// Scratch memory starts with a header: a `PackedBlock` (see task.hpp), and then a `FaultRecord`.
constexpr int kScratchHeaderBytes = 64;
constexpr int kFaultRecordOffset = 48;

/// The task that runs a kernel's prologue.
constexpr int kPrologueTask = -1;

/// The first check that failed in one thread. `fault` is zero if none has.
struct FaultRecord {
  long long fault, index;
};

static inline FaultRecord fault_in(const void* scratch) {
  FaultRecord record{};
  std::memcpy(&record, static_cast<const char*>(scratch) + kFaultRecordOffset, sizeof record);
  return record;
}

/// Returns the calling thread's scratch memory with its header cleared, or null if memory is short. The memory is kept
/// between calls. It is on huge pages where there are any, so that a packed block takes one entry of the TLB and fills
/// L2 evenly.
static inline void* fresh_scratch(std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  thread_local struct Memory {
    void* start = nullptr;
    std::size_t size = 0;
    ~Memory() { std::free(start); }
  } memory;
  if (bytes > memory.size) {
    std::free(memory.start);
    const std::size_t size = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    memory.start = std::aligned_alloc(kHugePage, size);
    memory.size = memory.start == nullptr ? 0 : size;
#ifdef MADV_HUGEPAGE
    madvise(memory.start, memory.size, MADV_HUGEPAGE);
#endif
  }
  return memory.start == nullptr ? nullptr : std::memset(memory.start, 0, kScratchHeaderBytes);
}
