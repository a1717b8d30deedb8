#pragma once

#include <cstddef>

#include "codegen/plan.hpp"
#include "sizes/evaluator.hpp"

namespace postlude::runtime {

struct alignas(codegen::ParameterBlock::kAlignment) Line {
  std::byte bytes[codegen::ParameterBlock::kAlignment];
};

/// What a call brings to its kernels.
struct CallValues {
  std::span<const int64_t> sizes;
  std::span<const ir::KernelArgument> arguments;
  void* workspace;
};

/// A place in one of a plan's buffers.
class Address {
 public:
  Address(const codegen::Plan& plan, ir::BufferId buffer, const Size& byte_offset, sizes::Evaluator& evaluator);

  ir::KernelArgument in(const CallValues& call) const {
    const auto base = argument_ ? call.arguments[*argument_] : reinterpret_cast<ir::KernelArgument>(call.workspace);
    return base + call.sizes[offset_];
  }

 private:
  std::optional<ir::BufferId> argument_;  // empty for workspace
  sizes::Evaluator::Slot offset_;
};

/// A launch's sync buffer.
struct SyncBuffer {
  static std::optional<SyncBuffer> of(const codegen::Plan& plan, const codegen::Launch& launch,
                                      sizes::Evaluator& evaluator);

  Address address;
  sizes::Evaluator::Slot words;
};

/// Fills in a kernel's parameters for each call.
class ParameterPacker {
 public:
  ParameterPacker(const codegen::Plan& plan, const codegen::ParameterBlock& block, sizes::Evaluator& evaluator);

  /// The result lasts until this thread's next call.
  void* pack(const CallValues& call) const;

 private:
  using Slot = sizes::Evaluator::Slot;

  struct Number {
    std::size_t position;
    std::size_t bytes;
    Slot slot;
  };
  struct TensorMap {
    std::size_t position;
    Address address;
    codegen::TensorMapForm form;
    std::vector<Slot> extents, strides, box;
  };

  std::vector<std::byte> constants_;
  std::vector<Number> numbers_;
  std::vector<std::pair<std::size_t, Address>> addresses_;
  std::vector<TensorMap> tensor_maps_;
};

}  // namespace postlude::runtime
