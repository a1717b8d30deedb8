#pragma once

#include "codegen/target.hpp"
#include "targets/cuda/architecture.hpp"

namespace postlude::codegen::cuda {

struct Gpu {
  int architecture;  // 90 for compute capability 9.0
  int multiprocessors;
  int shared_bytes;                                 // the most that one block may have
  int memory_gbps;                                  // the peak bandwidth of its memory, in gigabytes a second
  bool has_fast_float64;                            // some cards run it dozens of times slower than float32
  int installed_multiprocessors = multiprocessors;  // a green context may use only some

  bool is_whole() const { return multiprocessors == installed_multiprocessors; }

  /// A usual card of an architecture, for planning where none is installed.
  static Gpu typical(int architecture);
};

struct Settings {
  Gpu gpu;
  const Architecture& architecture;  // the best that may be used; a product that it cannot run gets kSm80
  bool precise;
  bool tf32;
  Switches switches;
};

/// Each launch's source has one kernel, named `postlude`, which takes its parameter block by value.
std::unique_ptr<Target> make_target(const Settings& settings);

}  // namespace postlude::codegen::cuda
