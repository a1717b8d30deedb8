#pragma once

// Runs kernels on OpenMP's threads, or on the caller's alone when built without OpenMP.

#include "export/native/kernel/arguments.hpp"
#include "targets/cpu/kernel/scratch.hpp"

#ifdef __FAST_MATH__
#error "-ffast-math would lose NaNs, and cancel the rounding constants in these kernels"
#endif

#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("wrapv", "fp-contract=fast", "no-trapping-math")
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wparentheses"
#endif

namespace {

struct Launcher {
  void* stream;
  postlude_status status = POSTLUDE_OK;

  Argument constant(const void* bytes) const { return as_argument(bytes); }

  void fill_with_ones(Argument address, i64 words) const { memset(reinterpret_cast<void*>(address), 0xFF, 4 * words); }

  template <class Parameters, class Mainloop>
  void launch(void (*run)(const Parameters*, i64, char*, Mainloop), void* mainloop, const Parameters& parameters,
              i64 tasks, i64 scratch_bytes, i64 first_task = 0) {
    if (status != POSTLUDE_OK) return;
    // A kernel and its mainloop each declare the task that passes between them, so they must be optimised apart.
    const Mainloop volatile opaque = reinterpret_cast<Mainloop>(mainloop);
    bool short_of_memory = false, has_fault = false;
#ifdef _OPENMP
#pragma omp parallel if (tasks > 1) reduction(|| : short_of_memory, has_fault)
#endif
    {
      char* const scratch = static_cast<char*>(fresh_scratch(scratch_bytes));
      short_of_memory = scratch == nullptr;
#ifdef _OPENMP
#pragma omp for schedule(guided) nowait  // neighbouring tasks share their packed blocks
#endif
      for (i64 task = 0; task < tasks; ++task) {
        if (scratch != nullptr) run(&parameters, first_task + task, scratch, opaque);
      }
      has_fault = scratch != nullptr && fault_in(scratch).fault != 0;
    }
    if (has_fault) status = POSTLUDE_BAD_DATA;
    if (short_of_memory) status = POSTLUDE_TARGET_ERROR;
  }
};

}  // namespace
