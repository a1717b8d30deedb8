#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "postlude/stats.hpp"

namespace postlude::compile {

struct LoadedFunction {
  void* address = nullptr;
  std::function<void()> unload{};  // empty if it must stay, as a GPU's kernel must for the graphs that captured it
};

/// How many functions stay loaded while nothing holds them, in case they are asked for again.
constexpr int kMostIdleFunctions = 256;

/// Something to compile. The key is the whole source, which already reflects the canonical graph, the plan and our
/// own generator, together with everything about the compiler and the processor that the binary depends on.
struct CompileJob {
  std::string key;
  std::function<std::string()> compile;
  /// Turns the binary into a function that can be called, once for each `place`.
  std::function<LoadedFunction(const std::string& binary)> load;
  int place = 0;        // the device
  bool counted = true;  // whether `stats` counts it as a kernel; shared mainloops are not counted
};

/// The function of each job: from memory, from the disk, or else compiled, several at a time. Each stays loaded while
/// it is held.
std::vector<std::shared_ptr<void>> obtain(const std::vector<CompileJob>& jobs);

}  // namespace postlude::compile
