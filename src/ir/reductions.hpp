#pragma once

// The one definition of each reduction: the state that summarises some terms, how terms make it, and how several
// states merge. Tiles, finishing kernels, a backward pass's chunks and a mesh's ranks all go by it.

#include "ir/graph.hpp"

namespace postlude::ir {

/// The operations that reductions are written in. Its values are a scalar program's instructions, or a graph's nodes.
class Algebra {
 public:
  virtual ~Algebra() = default;

  virtual DType type_of(int value) const = 0;
  virtual int constant(Scalar value, DType type) = 0;
  virtual int size(const Size& value) = 0;
  virtual int convert(int value, DType type) = 0;
  virtual int apply(Op op, std::vector<int> operands) = 0;
  /// Over the terms or the states, by add, mul, maximum or minimum.
  virtual int reduce(Op op, int value) = 0;
};

struct Term {
  int value = 0;
  int companion = 0;  // its position for argmax and argmin, or its weight
  int other = 0;      // a cross moment's y
};

/// What is known of some of a reduction's terms. The last entry is the reduction's value over those terms.
using Summary = std::vector<int>;

/// Where a cross moment's summary has the greatest y.
constexpr int kOtherPeak = 2;

bool needs_positions(Reduction reduction);
bool needs_companions(Reduction reduction);

/// The narrowest type for positions below `count`.
DType position_type(const Size& count);

std::vector<DType> summary_types(Reduction reduction, DType values, DType positions, DType result);

/// The summary of all of a reduction node's terms, as nodes that have its shape.
Summary summary_nodes(Graph& graph, NodeId reduction);

/// The reduction of no terms at all.
Scalar empty_reduction(const Node& reduction);

/// Writes every reduction in terms of the four that targets know: sum, product, maximum and minimum. Those that
/// need more make two passes over their terms, which is as steady under a large mean as a running update, and cheaper.
class Combiner {
 public:
  /// `result` is the compute dtype of the reduction's value.
  Combiner(Algebra& algebra, DType result) : algebra_(algebra), result_(result) {}

  /// Reduces all of `terms`, each at every point of the algebra's axes. `count` is how many that makes, if known.
  Summary summarise(Reduction reduction, const std::vector<Term>& terms,
                    const std::optional<Size>& count = std::nullopt);

  /// Reduces summaries, one at every point of the axes.
  Summary merge(Reduction reduction, const Summary& partial);

 private:
  int number(double value, DType type) { return algebra_.constant(scalar_of(value, type), type); }
  int reduce(Op op, int value) { return algebra_.reduce(op, value); }
  int reduce(Op op, const std::vector<Term>& terms, const std::function<int(Term)>& map);
  int shift_for(int peak);
  int square_of_difference(int x, int y);

  Algebra& algebra_;
  DType result_;
};

}  // namespace postlude::ir
