#include "ir/dtype.hpp"

#include <array>

namespace postlude::ir {
namespace {

using enum DType;
using enum Category;

// In the order of `DType`.
constexpr std::array kDTypes = {
    DTypeInfo{Bool, "bool", "bool", 1, Boolean, Bool},
    DTypeInfo{Int8, "int8", "i8", 1, Signed, Int32},
    DTypeInfo{Int16, "int16", "i16", 2, Signed, Int32},
    DTypeInfo{Int32, "int32", "i32", 4, Signed, Int32},
    DTypeInfo{Int64, "int64", "i64", 8, Signed, Int64},
    DTypeInfo{UInt8, "uint8", "u8", 1, Unsigned, Int32},
    DTypeInfo{UInt16, "uint16", "u16", 2, Unsigned, Int32},
    DTypeInfo{UInt32, "uint32", "u32", 4, Unsigned, Int64},
    DTypeInfo{UInt64, "uint64", "u64", 8, Unsigned, UInt64},
    DTypeInfo{Float8E4M3, "float8_e4m3fn", "e4m3", 1, Floating, Float32, 3, 4},
    DTypeInfo{Float8E5M2, "float8_e5m2", "e5m2", 1, Floating, Float32, 2, 5},
    DTypeInfo{Float16, "float16", "f16", 2, Floating, Float32, 10, 5},
    DTypeInfo{BFloat16, "bfloat16", "bf16", 2, Floating, Float32, 7, 8},
    DTypeInfo{Float32, "float32", "f32", 4, Floating, Float32, 23, 8},
    DTypeInfo{Float64, "float64", "f64", 8, Floating, Float64, 52, 11},
};

}  // namespace

std::span<const DTypeInfo> dtypes() { return kDTypes; }

const DTypeInfo& info(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)); }

std::optional<DType> dtype_named(std::string_view name) {
  for (const DTypeInfo& entry : kDTypes) {
    if (entry.name == name || entry.short_name == name) return entry.dtype;
  }
  return std::nullopt;
}

}  // namespace postlude::ir
