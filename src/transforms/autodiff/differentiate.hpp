#pragma once

#include "ir/expr.hpp"

namespace postlude::transforms {

/// What only the calling framework knows about gradients.
struct Conventions {
  /// A composite node's derivative: a graph from its operands and then its own gradient, to the gradients of the
  /// operands that are `wanted`. It is empty if the framework has none, and the decomposition's is then the only one.
  std::function<std::optional<ir::Graph>(int64_t rule, const std::vector<ir::Node>& arguments,
                                         const std::vector<int>& wanted)>
      derivative_of;
  /// The part of a gradient that goes to a value which equals a clamp's bound. The rest goes to the bound.
  std::function<double(bool bound_is_number)> share_at_bound;
  /// The inputs that are stored by columns. Their gradients are computed in that layout, which spares a copy.
  std::set<int> transposed_inputs{};
};

struct Derivatives {
  std::map<ir::NodeId, ir::NodeId> gradients;  // of each source that the results depend on

  /// All that must be computed.
  std::vector<ir::NodeId> roots() const;
};

/// Reverse-mode differentiation, which adds its nodes to `graph`. `seeds` pairs results with their gradients.
Derivatives differentiate(ir::Graph& graph, const std::vector<std::pair<ir::NodeId, ir::NodeId>>& seeds,
                          const ir::NodeSet& sources, const Conventions& conventions);

/// The arguments whose flags are set.
ir::NodeSet sources_of(const ir::Graph& graph, const std::vector<bool>& wanted);

/// For each node, whether it has a gradient with respect to `sources`, even if that is zero, as a floor's is.
std::vector<bool> connected_to(const ir::Graph& graph, const ir::NodeSet& sources);

/// The nodes that a gradient of `results` arrives at, as no detach or integer lies in its way.
ir::NodeSet receiving_from(const ir::Graph& graph, const std::vector<ir::NodeId>& results);

/// A derivative that a framework's autograd has recorded, as `Conventions::derivative_of` gives it. Autograd detaches
/// what it saves, and restores the history by means that a trace does not see, so this drops the detaches.
ir::Graph as_derivative(const ir::Graph& recorded);

}  // namespace postlude::transforms
