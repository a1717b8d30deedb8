#pragma once

#include <optional>

#include "ir/graph.hpp"
#include "ir/signature.hpp"
#include "postlude/value.hpp"

namespace postlude {

Sizes shape_of(const Value& value);

}  // namespace postlude

namespace postlude::frontend {

/// For a user's function. Graphs that are derived from one have no such limits.
void require_within_limits(int arguments, int results);

/// A trace's random numbers.
struct Draws {
  int count = 0;                     // so far, which is the number of the next stream
  std::optional<Value> call_seed{};  // for a draw that names no seed. Only Python has a generator to take one from
  bool uses_call_seed = false;
};

/// Records one run of a function. While it lives, operations on `Value`s in this thread add to its graph.
class Trace {
 public:
  /// `default_float` is what integers become where an operation needs floats.
  explicit Trace(DType default_float = DType::Float32);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace& current();

  /// One that is passed by value is weakly typed.
  Value argument(int index, const ir::Buffer& buffer);
  /// Stands for a null tensor. It has shape (1,), so that it promotes as a tensor with dimensions does, unless a
  /// scalar product would then gain a dimension.
  Value missing(DType dtype, double fill, bool is_scalar = false);
  ir::Graph finish(const std::vector<Value>& results);

  ir::Graph& graph() { return graph_; }
  DType default_float() const { return default_float_; }

  ir::NodeId node_of(const Value& value);
  static bool is_weak(const Value& value) { return value.weak_; }
  static bool is_literal(const Value& value) { return value.trace_ == 0; }

  /// Wraps what an operation has made, and counts it against the limit.
  Value record(ir::NodeId node, bool weak = false);
  /// Wraps a node that the user did not ask for by name, and that therefore does not count.
  Value wrap(ir::NodeId node, bool weak = false) const;

  Draws& draws() { return draws_; }
  /// Refuses the draw if the caller has given none.
  Value call_seed();

 private:
  ir::Graph graph_;
  std::uint64_t id_;
  Trace* outer_;
  DType default_float_;
  int operation_count_ = 0;
  Draws draws_;
  std::vector<int> chains_;  // for each node, the most operations on a path to it that has no product
  int product_count_ = 0;
};

}  // namespace postlude::frontend
