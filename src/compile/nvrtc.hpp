#pragma once

#include <optional>
#include <string>
#include <vector>

namespace postlude::compile {

/// The folders of pip's packages, which are searched for NVRTC as well as the system's own.
void set_nvrtc_folders(std::vector<std::string> folders);

struct Cubin {
  std::string binary;
  std::string log;  // with ptxas's count of registers and spills
};

/// What a binary is built for. Both decide which NVRTC can build it.
struct CudaPlatform {
  int architecture;
  std::optional<int> driver_version;  // empty where there is no driver
};

/// Everything about the compiler that a binary depends on.
std::string nvrtc_identity(const CudaPlatform& platform);

/// Needs no GPU.
Cubin compile_cuda(const std::string& source, const CudaPlatform& platform);

}  // namespace postlude::compile
