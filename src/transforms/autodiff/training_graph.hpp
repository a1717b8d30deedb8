#pragma once

#include "ir/subgraph.hpp"
#include "transforms/autodiff/differentiate.hpp"

namespace postlude::transforms {

/// A backward pass. Its caller keeps a table of arrays by node, which starts with the inputs, the seeds and what is
/// kept.
struct BackwardPass {
  struct Gradient {
    int input;
    ir::NodeId node;
    bool is_transposed;  // whether the node has the gradient's last two dimensions swapped
  };

  std::vector<ir::Subgraph> rounds;  // the caller frees what no later one reads
  std::vector<Gradient> gradients;
  std::vector<ir::NodeId> aligned{};  // if any, the first round's outputs, which the caller stores with aligned rows
};

/// A function's graph, to which its derivatives are added as they are planned.
struct TrainingGraph {
  /// `wanted` says which inputs need a gradient.
  TrainingGraph(const ir::Graph& traced, const std::vector<bool>& wanted, Conventions conventions);

  bool is_forward(ir::NodeId id) const { return id < length(is_connected); }
  /// The inputs that `roots` read, other than through the nodes that are `given`.
  std::set<int> inputs_of(const std::vector<ir::NodeId>& roots, const ir::NodeSet& given) const;
  /// The inputs' gradients, each in the layout that its input has.
  std::vector<BackwardPass::Gradient> as_stored(const Derivatives& derivatives);

  ir::Graph graph;
  ir::NodeSet sources;             // the inputs that need a gradient
  std::vector<bool> is_connected;  // for each of the function's own nodes, whether it has a gradient
  Conventions conventions;
};

}  // namespace postlude::transforms
