#pragma once

#include <optional>

#include "backends/cpu/target.hpp"
#include "runtime/kernel_cache.hpp"

namespace postlude::runtime {

backends::cpu::Processor host_processor();

/// The C++ compiler that builds CPU kernels.
class HostCompiler {
 public:
  /// From CXX, or else the first of c++, g++ and clang++ on the PATH.
  static std::optional<HostCompiler> find();

  CompileJob job(const std::string& source, const char* function) const;

 private:
  HostCompiler(std::vector<std::string> command, std::string identity)
      : command_(std::move(command)), identity_(std::move(identity)) {}
  std::string compile(const std::string& source) const;

  std::vector<std::string> command_;
  std::string identity_;
};

}  // namespace postlude::runtime
