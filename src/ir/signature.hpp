#pragma once

#include <optional>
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

  std::vector<Buffer> buffers;  // a, b, the arguments, the rest of b, then the results
  int argument_count = 0;
  std::vector<std::pair<BufferId, BufferId>> aliases;  // (argument, result) pairs that are the very same view

  int matrix_count = 1;  // that lie side by side as b
  bool grouped = false;  // whether each group of rows has a b of its own

  static BufferId argument(int index) { return 2 + index; }
  BufferId matrix(int index) const { return index == 0 ? kB : argument(argument_count) + index - 1; }
  std::optional<BufferId> ends() const { return grouped ? std::optional(matrix(matrix_count)) : std::nullopt; }
  BufferId result(int index) const { return matrix(matrix_count) + (grouped ? 1 : 0) + index; }
  bool is_argument(BufferId id) const { return id >= argument(0) && id < argument(argument_count); }
  bool has_plain_b() const { return matrix_count == 1 && !grouped; }
};

/// What a call supplies for each buffer of its signature: an address, or the bits of a number passed by value.
using KernelArgument = std::uint64_t;

inline std::byte* address_in(KernelArgument word) {
  return reinterpret_cast<std::byte*>(word);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace postlude::ir
