#pragma once

#include "codegen/copy_descriptor.hpp"

namespace postlude::codegen {

/// The part of a tensor map that no size changes. Codes are cuda.h's.
struct TensorMapForm {
  int type;
  int rank;
  int swizzle;
  int promotion;
};

/// What cuTensorMapEncodeTiled is told of a descriptor, by the runtime and by exported code.
struct TensorMapArguments {
  TensorMapForm form;
  Size byte_offset;  // from the start of the buffer
  Sizes extents;
  Sizes strides;  // in bytes; the driver takes all but the first
  Sizes box;
};

TensorMapArguments tensor_map_arguments(const CopyDescriptor& descriptor);

}  // namespace postlude::codegen
