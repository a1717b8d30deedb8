#pragma once

#include <cstddef>
#include <functional>

#include "support/numeric.hpp"

namespace postlude::runtime {

/// The calling thread's count of OpenMP threads. This also looks again at which OpenMP runtime to use, since PyTorch
/// may have been imported since the last time.
int thread_count();

/// Calls `run(task, scratch)` for each task below `count`, on OpenMP's threads. A thread's scratch memory is its own,
/// and starts with a cache line of zeros.
void run_tasks(int64_t count, int64_t scratch_bytes, const std::function<void(int64_t, std::byte*)>& run);

}  // namespace postlude::runtime
