#include "transforms/autodiff/differentiate.hpp"

#include "ir/rewriter.hpp"
#include "ir/subgraph.hpp"
#include "support/invariant.hpp"
#include "transforms/autodiff/pull_back.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/panels.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// A derivative is recorded at a shape's examples. It is elementwise, so it holds for whatever those stand for.
Graph with_shape(const Graph& derivative, const Sizes& shape) {
  return rewrite(derivative, [&](Graph& rewritten, Node node) {
    if (element_count(node.shape) != 1) {
      expect(node.shape.examples() == shape.examples(), "an elementwise operation's derivative is elementwise");
      node.shape = shape;
    }
    return rewritten.add(std::move(node));
  });
}

bool is_checked_gather(const Expr& node) {
  const Graph& graph = node.graph();
  return is_pointwise(graph[node.id()], Op::Where) && node.operand(1)->kind == NodeKind::Gather &&
         graph[behind_views(graph, node->operands[0])].fault == Fault::Index;
}

class Differentiator {
 public:
  Differentiator(Graph& graph, const NodeSet& sources, const Conventions& conventions)
      : graph_(graph), conventions_(conventions), active_(graph.descendants(sources, [&](const Node& node) {
          return graph.carries_gradient(node) && (node.kind != NodeKind::Pointwise || !info(node.op).is_flat);
        })) {}

  void accumulate(NodeId id, const Expr& gradient) {
    if (!active_[id]) return;
    const auto [entry, is_first] = gradients.emplace(id, gradient);
    if (!is_first) entry->second = entry->second + gradient;
  }

  void pass_back(NodeId id) {
    if (!gradients.contains(id)) return;
    const Expr node(graph_, id);
    const Expr g = gradients.at(id);
    if (node->kind == NodeKind::Composite) return through_composite(node, g);
    // The forward pass has failed wherever an index was bad, so the gradient needs no mask there.
    if (is_checked_gather(node)) return accumulate(node->operands[1], g);
    if (node->is_product()) return through_product(node, g);
    for (int position = 0; position < length(node->operands); ++position) {
      if (active_[node->operands[position]])
        accumulate(node->operands[position], pull_back(node, position, g, conventions_));
    }
  }

  std::map<NodeId, Expr> gradients;

 private:
  void through_product(const Expr& node, const Expr& g) {
    const Expr a = node.operand(0);
    const Expr b = node.operand(1);
    if (active_[a.id()]) accumulate(a.id(), gradient_of_a(node, g, conventions_));
    if (!active_[b.id()]) return;
    // Each matrix of b takes a product of its own, which can then be written straight to that matrix's gradient.
    Size start = 0;
    for (const Expr& matrix : matrices_of(node)) {
      const Expr columns = g.slice(g.rank() - 1, start, matrix->shape.back());
      if (active_[matrix.id()]) accumulate(matrix.id(), gradient_of_b(node, matrix, columns, conventions_));
      start += matrix->shape.back();
    }
  }

  void through_composite(const Expr& node, const Expr& g) {
    if (node->value.integer() == kSurrogateRule) return accumulate(node->operands[1], g);
    std::vector<NodeId> arguments(node->operands.begin() + 1, node->operands.end());
    std::vector<int> wanted;
    for (int position = 0; position < length(arguments); ++position) {
      if (active_[arguments[position]]) wanted.push_back(position);
    }
    if (wanted.empty()) return;
    arguments.push_back(g.id());
    std::vector<Node> described;
    described.reserve(arguments.size());
    for (const NodeId id : arguments) described.push_back(graph_[id]);
    const std::optional<Graph> derivative = conventions_.derivative_of(node->value.integer(), described, wanted);
    if (!derivative) return accumulate(node->operands[0], g);
    const std::vector<NodeId> found = splice(graph_, with_shape(*derivative, node->shape), arguments);
    for (int i = 0; i < length(wanted); ++i) {
      const NodeId operand = arguments[wanted[i]];
      accumulate(operand, Expr(graph_, found.at(i)).relabel(graph_[operand].dtype));
    }
  }

  Graph& graph_;
  const Conventions& conventions_;
  std::vector<bool> active_;  // whether a node has a slope with respect to some source
};

}  // namespace

std::vector<NodeId> Derivatives::roots() const {
  std::vector<NodeId> all;
  for (const auto& entry : gradients) all.push_back(entry.second);
  return all;
}

Derivatives differentiate(Graph& graph, const std::vector<std::pair<NodeId, NodeId>>& seeds, const NodeSet& sources,
                          const Conventions& conventions) {
  Differentiator differentiator(graph, sources, conventions);
  std::vector<NodeId> results;
  for (const auto& [result, seed] : seeds) differentiator.accumulate(results.emplace_back(result), {graph, seed});
  const std::vector<NodeId> order = graph.canonical_order(results);
  std::for_each(order.rbegin(), order.rend(), [&](NodeId id) { differentiator.pass_back(id); });

  Derivatives derivatives;
  const NodeSet receiving = receiving_from(graph, results);
  for (const NodeId source : sources) {
    const auto found = differentiator.gradients.find(source);
    // What lies only behind flat operations has a gradient of zeros, as opposed to none.
    if (found != differentiator.gradients.end() || receiving.contains(source))
      derivatives.gradients[source] =
          (found == differentiator.gradients.end() ? Expr(graph, source).like(0) : found->second).id();
  }
  return derivatives;
}

NodeSet sources_of(const Graph& graph, const std::vector<bool>& wanted) {
  NodeSet sources;
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    if (node.kind == NodeKind::Argument && node.index < length(wanted) && wanted[node.index]) sources.insert(id);
  }
  return sources;
}

std::vector<bool> connected_to(const Graph& graph, const NodeSet& sources) {
  return graph.descendants(sources, [&](const Node& node) { return graph.carries_gradient(node); });
}

NodeSet receiving_from(const Graph& graph, const std::vector<NodeId>& results) {
  NodeSet stops;
  for (const NodeId id : graph.canonical_order(results)) {
    if (!graph.carries_gradient(graph[id])) stops.insert(id);
  }
  const std::vector<NodeId> reached = graph.canonical_order(results, stops);
  return {reached.begin(), reached.end()};
}

Graph as_derivative(const Graph& recorded) {
  return rewrite(for_deriving(recorded), [](Graph& rewritten, Node node) {
    return rewritten.is_detach(node) ? node.operands[0] : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::transforms
