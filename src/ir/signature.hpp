#pragma once

#include <string>
#include <vector>

#include "ir/shape.hpp"

namespace postlude::ir {

/// Alignment beyond this many bytes makes no difference to any kernel.
constexpr int kFullAlignment = 16;

/// A buffer as the compiler sees it: everything but its address.
struct Buffer {
  std::string name;  // for reports; it never reaches a kernel
  DType dtype{};
  Sizes shape{};
  Sizes strides{};
  int alignment = kFullAlignment;  // of its address, in bytes
  bool by_value = false;           // a 0-d float64 or int64, passed in place of an address
};

/// An index into `Signature::buffers`, which a plan extends with its workspace.
using BufferId = int;

/// Everything about a call that a plan may depend on.
struct Signature {
  std::vector<Buffer> buffers;  // the inputs, in the order that the graph numbers them, and then the results
  int input_count = 0;
  std::vector<std::pair<BufferId, BufferId>> aliases{};  // (input, result) pairs that are the very same view

  BufferId result(int index) const { return input_count + index; }
};

/// What a call supplies for each buffer of its signature: an address, or the bits of a number passed by value.
using KernelArgument = std::uint64_t;

inline std::byte* address_in(KernelArgument argument) {
  return reinterpret_cast<std::byte*>(argument);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace postlude::ir
