#pragma once

#include <string>
#include <vector>

namespace postlude::runtime {

/// Folders to look for NVRTC in before the system's own, such as those of pip's packages.
void set_nvrtc_folders(std::vector<std::string> folders);

struct Cubin {
  std::string binary;
  std::string log;  // with ptxas's count of registers and spills
};

/// Everything about the compiler that a binary depends on.
std::string nvrtc_identity(int architecture);

/// Needs no GPU.
Cubin compile_cuda(const std::string& source, int architecture);

}  // namespace postlude::runtime
