#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "postlude/tensor.hpp"

namespace postlude::ir {

enum class Category : std::uint8_t { Boolean, Signed, Unsigned, Floating };

struct DTypeInfo {
  DType dtype;
  std::string_view name;        // as PyTorch and NumPy spell it
  std::string_view short_name;  // as kernels and printed IR spell it
  int bytes;
  Category category;
  DType compute_dtype;  // what a value declared with this dtype is computed in
  int fraction_bits = 0;
  int exponent_bits = 0;
};

std::span<const DTypeInfo> dtypes();
const DTypeInfo& info(DType dtype);

/// Takes either spelling.
std::optional<DType> dtype_named(std::string_view name);

inline std::string_view name_of(DType dtype) { return info(dtype).name; }
inline int bytes_of(DType dtype) { return info(dtype).bytes; }
inline DType compute_dtype(DType dtype) { return info(dtype).compute_dtype; }
inline bool is_floating(DType dtype) { return info(dtype).category == Category::Floating; }
inline bool is_integer(DType dtype) { return !is_floating(dtype) && dtype != DType::Bool; }
inline bool is_float8(DType dtype) { return is_floating(dtype) && bytes_of(dtype) == 1; }

}  // namespace postlude::ir
