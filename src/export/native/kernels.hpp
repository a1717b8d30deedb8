#pragma once

#include "codegen/target.hpp"
#include "export/native/interface.hpp"

namespace postlude::exporting::native {

enum class Machine : std::uint8_t { Cpu, Sm80, Sm90 };

/// The distinct kernels of an export. Each is the very text that the runtime compiles, in a namespace of its own.
class Kernels {
 public:
  explicit Kernels(Machine machine) : machine_(machine) {}

  Machine machine() const { return machine_; }
  bool on_gpu() const { return machine_ != Machine::Cpu; }

  /// Returns the namespace of the kernel and of its `Parameters`.
  std::string add(const codegen::Launch& launch);
  /// Returns an expression for the address of a CPU kernel's mainloop.
  std::string add_mainloop(const codegen::Launch& launch);

  const std::string& text() const { return code_.text(); }

 private:
  void add_stand_in(const codegen::Launch& launch);

  Machine machine_;
  std::map<std::string, std::string> names_;  // by source
  Code code_;
};

}  // namespace postlude::exporting::native
