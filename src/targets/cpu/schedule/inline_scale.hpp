#pragma once

#include "lowering/decoding/decoding.hpp"

namespace postlude::codegen::cpu {

/// A scale that is stored beside the fields that it scales, so that a mainloop can read it as it passes.
struct InlineScale {
  DType dtype{};     // float16, bfloat16 or float32
  int64_t byte = 0;  // from the first byte of those fields

  bool operator==(const InlineScale&) const = default;
};

/// There is one if the scale is a float in the fields' own buffer, which keeps its distance from them everywhere.
std::optional<InlineScale> find_inline_scale(const lowering::Decoding& decoding);

}  // namespace postlude::codegen::cpu
