#pragma once

#include "codegen/target.hpp"

namespace postlude::codegen::cpu {

struct Processor {
  int vector_bytes;
  int vector_registers;
  int64_t l2_bytes;
  int threads;
  bool vnni = false;
  /// Set where there is AMX. The system has to agree to its use, so this is called only for a product that needs it.
  bool (*enable_amx)() = nullptr;
};

/// Each launch's source exports `run(const Parameters*, i64 task, char* scratch, Mainloop)`, and its library
/// `mainloop`. The header of a thread's scratch must be zero before its first task of a launch. No task waits
/// for another, so they may run in any order.
std::unique_ptr<Target> make_target(const Processor& processor, bool strict, const Switches& switches);

}  // namespace postlude::codegen::cpu
