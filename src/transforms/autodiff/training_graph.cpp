#include "transforms/autodiff/training_graph.hpp"

#include "transforms/autodiff/move_row_factors.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

bool swaps_last_two(Graph& graph, NodeId id) {
  return graph[id].kind == NodeKind::Permute && graph.transpose(id) == graph[id].operands[0];
}

}  // namespace

TrainingGraph::TrainingGraph(const Graph& traced, const std::vector<bool>& wanted, Conventions conventions)
    : graph(move_row_factors(for_deriving(traced))),
      sources(sources_of(graph, wanted)),
      is_connected(connected_to(graph, sources)),
      conventions(std::move(conventions)) {}

std::set<int> TrainingGraph::inputs_of(const std::vector<NodeId>& roots, const NodeSet& given) const {
  std::set<int> inputs;
  for (const NodeId id : graph.canonical_order(roots, given)) {
    if (graph[id].kind == NodeKind::Argument && graph[id].index >= 0) inputs.insert(graph[id].index);
  }
  return inputs;
}

std::vector<BackwardPass::Gradient> TrainingGraph::as_stored(const Derivatives& derivatives) {
  std::vector<BackwardPass::Gradient> gradients;
  for (const auto& [source, gradient] : derivatives.gradients) {
    const int input = graph[source].index;
    const bool is_transposed = conventions.transposed_inputs.contains(input) && swaps_last_two(graph, gradient);
    gradients.push_back({input, is_transposed ? graph[gradient].operands[0] : gradient, is_transposed});
  }
  return gradients;
}

}  // namespace postlude::transforms
