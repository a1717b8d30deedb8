#include "codegen/tensor_map.hpp"

#include <array>
#include <bit>

namespace postlude::codegen {

TensorMapArguments tensor_map_arguments(const CopyDescriptor& descriptor) {
  constexpr int kL2Promotion128Bytes = 2;
  constexpr int kL2Promotion256Bytes = 3;
  constexpr int kTf32 = 11;                         // rounding float32 to this is the only conversion that TMA makes
  constexpr std::array kTypeBySize = {0, 1, 2, 4};  // unsigned, of 1, 2, 4 and 8 bytes
  const int64_t element = descriptor.element_bytes();
  TensorMapArguments arguments{};
  arguments.byte_offset = descriptor.offset * element;
  for (const CopyDescriptor::Dimension& dimension : descriptor.dimensions) {
    arguments.extents.push_back(dimension.extent);
    arguments.strides.push_back(dimension.extent == 1 ? 16 : dimension.stride * element);  // unused, but must be valid
    arguments.box.push_back(dimension.box);
  }
  // The swizzle spans a line of the box: modes 1, 2 and 3 are 32, 64 and 128 bytes. Other lines have none.
  const int64_t line_bytes = arguments.box[0].value() * element;
  const int swizzle = line_bytes == 32 ? 1 : line_bytes == 64 ? 2 : line_bytes == 128 ? 3 : 0;
  const int type = descriptor.converts ? kTf32 : kTypeBySize.at(std::countr_zero(static_cast<std::uint64_t>(element)));
  // The bytes beside a line are usually this block's next ones, so L2 should fetch them early. In an operand that is
  // not K-major they may be another block's, and fetching them costs up to a tenth where a product has few rows.
  const bool is_across_k = length(descriptor.dimensions) > 1 && descriptor.dimensions[1].axis == kAxisK;
  // Packed weights also stream a twentieth faster without that.
  const int promotion = is_across_k || descriptor.is_packed ? kL2Promotion128Bytes : kL2Promotion256Bytes;
  arguments.form = {type, length(arguments.box), swizzle, promotion};
  return arguments;
}

}  // namespace postlude::codegen
