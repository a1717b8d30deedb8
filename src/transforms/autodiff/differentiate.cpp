#include "transforms/autodiff/differentiate.hpp"

#include "ir/rewriter.hpp"
#include "ir/subgraph.hpp"
#include "support/invariant.hpp"
#include "transforms/autodiff/pull_back.hpp"
#include "transforms/graph_passes.hpp"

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
    if (node->kind == NodeKind::Gather && !node->is_single_gather()) return through_gather(node, g);
    if (node->is_product()) return through_product(node, g);
    for (int position = 0; position < length(node->operands); ++position) {
      if (active_[node->operands[position]])
        accumulate(node->operands[position], pull_back(node, position, g, conventions_));
    }
  }

  std::map<NodeId, Expr> gradients;
  std::vector<ExternalSum> external_sums;

 private:
  Expr external(ExternalSum sum, DType dtype, const Sizes& shape) {
    sum.result = graph_.placeholder(dtype, shape);
    return {graph_, external_sums.emplace_back(std::move(sum)).result};
  }

  void through_gather(const Expr& node, const Expr& g) {
    const Expr source = node.operand(0);
    const Expr indices = node.operand(1)->kind == NodeKind::Broadcast ? node.operand(1).operand(0) : node.operand(1);
    const Expr terms = g.unrounded();
    const Expr total = external({ExternalSum::Kind::Scatter, 0, {indices.id(), terms.id()}, node->dims[0]},
                                terms->dtype, source->shape);
    accumulate(source.id(), total.relabel(source->dtype));
  }

  void through_product(const Expr& node, const Expr& g) {
    const Expr a = node.operand(0);
    const Expr b = node.operand(1);
    if (active_[a.id()]) accumulate(a.id(), gradient_of_a(node, g, conventions_));
    if (!active_[b.id()]) return;
    if (node->kind == NodeKind::GroupedMatMul) {
      std::vector<NodeId> operands = {a.id(), for_multiplying(g, a->dtype).id(), node->operands[2]};
      Sizes shape = b->shape;
      const bool by_columns = is_stored_by_columns(b, conventions_);
      if (by_columns) std::swap(operands[0], operands[1]);
      if (by_columns) std::swap(shape[1], shape[2]);
      const Expr sums = external({ExternalSum::Kind::Grouped, 0, operands}, b->dtype, shape);
      return accumulate(b.id(), by_columns ? sums.transposed() : sums);
    }
    // Each matrix of b takes a product of its own, which can then be written straight to that matrix's gradient.
    Size start = 0;
    for (const Expr& matrix : matrices_of(b)) {
      const Expr columns = g.slice(g.rank() - 1, start, matrix->shape.back());
      if (active_[matrix.id()]) accumulate(matrix.id(), gradient_of_b(a, matrix, columns, conventions_));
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
  for (const ExternalSum& sum : external_sums) std::ranges::copy(sum.operands, std::back_inserter(all));
  return all;
}

Dependences Derivatives::dependences() const {
  Dependences all;
  for (const ExternalSum& sum : external_sums) all[sum.result] = sum.operands;
  return all;
}

Derivatives differentiate(Graph& graph, const std::vector<std::pair<NodeId, NodeId>>& seeds, const NodeSet& sources,
                          const Conventions& conventions) {
  Differentiator differentiator(graph, sources, conventions);
  std::vector<NodeId> results;
  for (const auto& [result, seed] : seeds) differentiator.accumulate(results.emplace_back(result), {graph, seed});
  const std::vector<NodeId> order = graph.canonical_order(results);
  std::for_each(order.rbegin(), order.rend(), [&](NodeId id) { differentiator.pass_back(id); });

  Derivatives derivatives{{}, std::move(differentiator.external_sums)};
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
