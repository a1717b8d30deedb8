#pragma once

#include "runtime/compilation.hpp"

namespace postlude::runtime {

/// A call's *numbers* are the extents and then the strides of each of its buffers in turn. Symbol i is number i.
Shape numbers_of(const std::vector<ir::Buffer>& buffers);

using Positions = std::set<int>;  // among a call's numbers

/// The extents that a first trace makes symbols of: those of the first array but for its last, as M and batches are,
/// and any in the others that could be the same.
Positions likely_to_vary(const std::vector<ir::Buffer>& inputs);

Positions all_extents(const std::vector<ir::Buffer>& inputs);

/// A traced function, with the calls that it holds for.
struct Traced {
  Request request;
  std::vector<std::optional<Size>> pattern;  // what each of such a call's numbers is, if that matters
  sizes::Guards guards;
};

/// Lives while a function is traced. It gives the inputs their symbols, and collects the guards.
class SymbolicCall {
 public:
  SymbolicCall(std::vector<ir::Buffer> inputs, Positions varying);

  const std::vector<ir::Buffer>& inputs() const { return inputs_; }

  /// `request` has the graph, and the inputs followed by any arrays that the function made. `outputs` may be empty.
  Traced finish(Request request, std::vector<ir::Buffer> outputs);

 private:
  void add_symbols(ir::Buffer& buffer);

  sizes::GuardScope scope_;
  std::vector<ir::Buffer> inputs_;
  Positions varying_;
  Shape numbers_;
  std::vector<std::optional<Size>> pattern_;
};

/// The same request, with each size rewritten.
Request with_sizes(Request request, sizes::Substitution substitute);

/// The same request, with these numbers as its symbols' examples. Its guards must hold for them.
Request with_examples(const Request& request, const Shape& numbers);

}  // namespace postlude::runtime
