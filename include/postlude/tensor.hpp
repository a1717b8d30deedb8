#pragma once

#include <cstdint>
#include <vector>

namespace postlude {

enum class DType : std::uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float8E4M3,
  Float8E5M2,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

using Shape = std::vector<std::int64_t>;

struct Device {
  enum class Kind : std::uint8_t { Cpu, Cuda };

  Kind kind = Kind::Cpu;
  int index = 0;

  static Device cuda(int index = 0) { return {Kind::Cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// A view of memory that the caller owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Shape shape{};
  Shape strides{};  ///< In elements. Leave it empty for a contiguous, row-major tensor.
  Device device{};
};

struct TensorSpec {
  DType dtype = DType::Float32;
  Shape shape{};

  bool operator==(const TensorSpec&) const = default;
};

}  // namespace postlude
