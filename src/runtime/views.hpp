#pragma once

#include <set>
#include <span>

#include "ir/signature.hpp"

namespace postlude::runtime {

/// Checks a view, and keeps what a plan may depend on.
ir::Buffer buffer_of(std::string name, const TensorView& view);

/// A float64 or int64 that is passed by value.
inline ir::Buffer number_buffer(std::string name, DType dtype) {
  return {std::move(name), dtype, {}, {}, ir::kFullAlignment, true};
}

/// The (argument, result) pairs that are the very same view. Throws an ArgumentError for any other overlap of a result
/// with anything, itself included, and for any overlap with an epilogue's operands.
std::vector<std::pair<ir::BufferId, ir::BufferId>> find_aliases(const ir::Signature& signature,
                                                                std::span<const ir::KernelArgument> arguments,
                                                                int operand_count);

/// Each of the `written` inputs, paired with each other input that may share memory with it.
std::vector<std::pair<ir::BufferId, ir::BufferId>> find_overlaps(const ir::Signature& signature,
                                                                 std::span<const ir::KernelArgument> arguments,
                                                                 const std::set<ir::BufferId>& written);

}  // namespace postlude::runtime
