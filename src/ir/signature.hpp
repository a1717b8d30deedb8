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
  Shape shape{};
  Shape strides{};
  int alignment = kFullAlignment;  // of its address, in bytes
  bool by_value = false;           // a 0-d float64 or int64, passed in place of an address
};

/// An index into `Signature::buffers`, which a plan extends with its workspace.
using BufferId = int;

/// Everything about a call that a plan may depend on.
struct Signature {
  static constexpr BufferId kA = 0;
  static constexpr BufferId kB = 1;

  std::vector<Buffer> buffers;  // a, b, the arguments, then the results
  int argument_count = 0;
  std::vector<std::pair<BufferId, BufferId>> aliases;  // (argument, result) pairs that are the very same view

  static BufferId argument(int index) { return 2 + index; }
  BufferId result(int index) const { return argument(argument_count) + index; }
  bool is_argument(BufferId id) const { return id >= argument(0) && id < result(0); }
};

/// What a call supplies for each buffer of its signature: an address, or the bits of a number passed by value.
using Word = std::uint64_t;

inline std::byte* address_in(Word word) {
  return reinterpret_cast<std::byte*>(word);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace postlude::ir
