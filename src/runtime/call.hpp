#pragma once

#include "ir/graph.hpp"
#include "ir/signature.hpp"
#include "postlude/fused.hpp"

namespace postlude::runtime {

/// A C++ call's arguments as one list. Those of an epilogue start with a, the matrices of b, and any ends of groups.
struct Arguments {
  Arguments(std::vector<Argument> values, bool is_epilogue);
  Arguments(const TensorView& a, const Matrices& b, const std::vector<Argument>& others, bool is_epilogue);

  int operand_count() const { return matrix_count == 0 ? 0 : 1 + matrix_count + (is_grouped ? 1 : 0); }
  /// `names` are those of the arguments that follow the operands, as far as they are known.
  std::string name_of(int index, const std::vector<std::string>& names) const;

  /// Records the function on inputs like `buffers`.
  ir::Graph trace(const detail::Function& function, const std::vector<ir::Buffer>& buffers) const;

  std::vector<Argument> values;
  int matrix_count = 0;  // zero unless they are an epilogue's
  bool is_grouped = false;
};

/// A call's tensors and numbers, checked and in the order of a signature.
struct Call {
  Call(Arguments given, const std::vector<TensorView>& outputs, const std::vector<std::string>& names);

  /// Equal for two calls that differ at most in their extents, strides and aliases.
  Shape key() const;

  Arguments arguments;
  Device device;
  ir::Signature signature;  // with as many results as the call was given
  std::vector<ir::KernelArgument> kernel_arguments;
};

}  // namespace postlude::runtime
