#pragma once

#include <atomic>
#include <chrono>
#include <string_view>

namespace postlude {

/// Counts the steps of a task. Once that has taken a while, it shows the count on standard error, if that is a
/// terminal, and erases it at the end. Any thread may advance it.
class Progress {
 public:
  Progress(std::string_view task, int steps) : task_(task), steps_(steps) {}
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance();

 private:
  std::string_view task_;
  int steps_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::atomic<int> done_ = 0;
  std::atomic<bool> is_shown_ = false;
};

}  // namespace postlude
