#include "transforms/sharding/distribute.hpp"

#include "ir/rewriter.hpp"
#include "transforms/autodiff/differentiate.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/panels.hpp"
#include "transforms/partition.hpp"
#include "transforms/rounds.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

NodeId shared_node_of(const Graph& segment) {
  for (const NodeId id : segment.canonical_order(segment.results())) {
    if (segment[id].is_product()) return id;
  }
  return segment.results().at(0);
}

// With gradients off, every operation is detached, which hides patterns from the passes. The results' marks are enough.
Graph with_fewest_detaches(const Graph& traced) {
  const auto is_argument = [&](NodeId id) { return traced[id].kind == NodeKind::Argument; };
  if (std::ranges::any_of(receiving_from(traced, traced.results()), is_argument)) return traced;
  Graph graph = drop_detaches(traced);
  std::vector<NodeId> results = graph.results();
  for (NodeId& result : results) result = is_floating(graph[result].dtype) ? graph.detach(result) : result;
  graph.set_results(results);
  return graph;
}

}  // namespace

Segments::Segments(const Graph& traced) : graph(merge_sibling_products(for_deriving(with_fewest_detaches(traced)))) {
  NodeSet given;
  std::map<NodeId, NodeId> unrounded;
  for (const Segment& segment : partition(graph, false)) {
    NodeSet outputs = segment.operands;
    for (const ResultPiece& piece : segment.results) outputs.insert(piece.node);
    for (const NodeId id : segment.shared) outputs.insert(unrounded[id] = Expr(graph, id).unrounded().id());
    Subgraph& part = parts.emplace_back(extract(graph, {outputs.begin(), outputs.end()}, given));
    for (NodeId& id : part.inputs) id = unrounded.contains(id) ? unrounded[id] : id;
    given.insert(segment.operands.begin(), segment.operands.end());
    given.insert(segment.shared.begin(), segment.shared.end());
  }
}

std::vector<Candidate> candidates_of(const Graph& segment) {
  const NodeId id = shared_node_of(segment);
  const Node& node = segment[id];
  const int rank = length(node.shape);
  std::vector<Candidate> candidates;
  const auto add = [&](NodeId source, int dim, const Cut& cut) {
    for (const Origin& origin : origins_of(segment, source, dim)) candidates.push_back({origin, cut});
  };
  if (node.kind != NodeKind::MatMul) {
    for (int dim = 0; dim < rank; ++dim) add(id, dim, {dim, {node.shape[dim]}});
    return candidates;
  }
  Sizes widths;
  for (const NodeId panel : panels_of(segment, node.operands[1])) widths.push_back(segment[panel].shape.back());
  for (const int position : {0, 1}) {
    const NodeId operand = node.operands[position];
    for (int dim = 0; dim < rank; ++dim) {
      const Size extent = segment[operand].shape[dim];
      if (dim == rank - 1 - position) {
        add(operand, dim, {Cut::kAlongK, {extent}});
      } else if (extent == node.shape[dim]) {
        add(operand, dim, {dim, dim == rank - 1 ? widths : Sizes{extent}});
      }
    }
  }
  return candidates;
}

RankProgram distribute(const Graph& segment, const std::vector<Axis>& axes, const std::vector<int>& coordinates,
                       const std::vector<bool>& wanted) {
  Graph graph = merging_copy(segment);
  RankProgram program;
  const auto piece_of = [&](NodeId input, const Cuts& cuts) {
    Sizes shape = graph[input].shape;
    for (int axis = 0; axis < length(cuts); ++axis) {
      if (const auto& cut = cuts[axis]) shape[cut->dim] = axes[axis].window(coordinates[axis], shape[cut->dim]).count;
    }
    program.pieces.push_back({graph.placeholder(graph[input].dtype, shape), graph[input].index, cuts});
    return program.pieces.back().placeholder;
  };
  Shard::Place place{coordinates, piece_of};
  const std::vector<bool> connected = connected_to(graph, sources_of(graph, wanted));
  place.differentiated = receiving_from(graph, graph.results());
  std::erase_if(place.differentiated, [&](NodeId id) { return !connected[id]; });

  const Cutting cutting(graph, graph.results(), {shared_node_of(graph), axes});
  const Shard shard = make_shard(graph, cutting, place);
  program.results = shard.results;
  program.cuts = cutting.of_results();
  Dependences dependences;
  for (const Exchange& exchange : shard.exchanges) dependences[exchange.result] = {exchange.partial};
  const Rounds rounds(graph, shard.results, dependences);
  for (const std::vector<NodeId>& computed : rounds.computed) program.rounds.push_back({{}, extract(graph, computed)});
  for (const Exchange& exchange : shard.exchanges)
    program.rounds.at(rounds.of_node[exchange.result]).exchanges.push_back(exchange);
  return program;
}

}  // namespace postlude::transforms
