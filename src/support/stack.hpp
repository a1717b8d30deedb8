#pragma once

#include <cstddef>
#include <functional>

namespace postlude {

/// Runs `work` with at least `bytes` of stack: on the calling thread if that is little, and otherwise on a new thread.
/// Returns when `work` does, and rethrows what it throws.
void run_with_stack(std::size_t bytes, const std::function<void()>& work);

}  // namespace postlude
