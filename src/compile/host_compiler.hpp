#pragma once

#include <optional>

#include "compile/kernel_cache.hpp"

namespace postlude::compile {

/// The C++ compiler that builds CPU kernels.
class HostCompiler {
 public:
  /// From CXX, or else the first of c++, g++ and clang++ on the PATH. It builds for this machine's processor,
  /// unless CXX names another.
  static std::optional<HostCompiler> find();

  /// Whether it predefines a macro, which is how it says what instructions it may use.
  bool defines(std::string_view macro) const;

  CompileJob job(const std::string& source, const char* function) const;

 private:
  HostCompiler(std::vector<std::string> command, std::string identity)
      : command_(std::move(command)), identity_(std::move(identity)) {}
  /// Runs the compiler, and returns the contents of its output file.
  std::string run(const std::string& source, const std::vector<std::string>& flags) const;

  std::vector<std::string> command_;
  std::string identity_;
};

}  // namespace postlude::compile
