#include "targets/cuda/tensor_map.hpp"

#include <bit>

namespace postlude::codegen::cuda {

TensorMapArguments tensor_map_arguments(const CopyDescriptor& descriptor) {
  constexpr int kL2Promotion256Bytes = 3;
  constexpr std::array kTypeBySize = {0, 1, 2, 4};  // unsigned, of 1, 2, 4 and 8 bytes
  const int64_t element = descriptor.element_bytes();
  TensorMapArguments arguments{};
  arguments.type = kTypeBySize.at(std::countr_zero(static_cast<std::uint64_t>(element)));
  arguments.rank = length(descriptor.dimensions);
  arguments.promotion = kL2Promotion256Bytes;
  arguments.byte_offset = descriptor.offset * element;
  for (int i = 0; i < arguments.rank; ++i) {
    const CopyDescriptor::Dimension& dimension = descriptor.dimensions[i];
    arguments.extents[i] = dimension.extent;
    arguments.strides[i] = dimension.extent == 1 ? 16 : dimension.stride * element;  // never used, but it must be valid
    arguments.box[i] = dimension.box;
  }
  // The swizzle spans a line of the box: modes 1, 2 and 3 are 32, 64 and 128 bytes.
  arguments.swizzle = std::countr_zero(static_cast<std::uint64_t>(arguments.box[0] * element / 16));
  return arguments;
}

}  // namespace postlude::codegen::cuda
