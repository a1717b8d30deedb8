#pragma once

#include <string>
#include <vector>

namespace postlude::runtime {

/// The folders of pip's packages, which are searched for NVRTC as well as the system's own.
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
