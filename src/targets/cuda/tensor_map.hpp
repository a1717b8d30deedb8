#pragma once

#include <array>

#include "codegen/copy_descriptor.hpp"

namespace postlude::codegen::cuda {

/// What cuTensorMapEncodeTiled is told of a descriptor, by the runtime and by exported code. Codes are cuda.h's.
struct TensorMapArguments {
  int type;
  int rank;
  int swizzle;
  int promotion;
  int64_t byte_offset;  // from the start of the buffer
  std::array<int64_t, 5> extents;
  std::array<int64_t, 5> strides;  // in bytes; the driver takes all but the first
  std::array<std::uint32_t, 5> box;
};

TensorMapArguments tensor_map_arguments(const CopyDescriptor& descriptor);

}  // namespace postlude::codegen::cuda
