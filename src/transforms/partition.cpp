#include "transforms/partition.hpp"

#include <tuple>

#include "transforms/addends.hpp"
#include "transforms/dequantisation.hpp"
#include "transforms/gathered_rows.hpp"
#include "transforms/joint_products.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kNoSegment = -1;

// A product runs as early as it can, so that what it reads can be freed. It never runs before its phase.
std::vector<NodeId> ordered_products(const Graph& graph, const std::vector<NodeId>& nodes) {
  std::vector<std::pair<int, int>> ranks(graph.node_count());  // the latest phase behind a node, and then its depth
  std::vector<NodeId> products;
  for (const NodeId id : nodes) {
    for (const NodeId operand : graph[id].operands) ranks[id] = std::max(ranks[id], ranks[operand]);
    if (!graph[id].is_product()) continue;
    ranks[id] = graph[id].index > ranks[id].first ? std::pair(graph[id].index, 1)
                                                  : std::pair(ranks[id].first, ranks[id].second + 1);
    products.push_back(id);
  }
  std::ranges::stable_sort(products, {}, [&](NodeId id) { return ranks[id]; });
  return products;
}

class Partitioner {
 public:
  Partitioner(const Graph& graph, const NodeSet& last)
      : graph_(graph), uses_(graph.count_uses()), owners_(graph.node_count(), kNoSegment) {
    const std::vector<NodeId> nodes = graph.canonical_order(graph.results());
    for (const NodeId product : ordered_products(graph, nodes)) {
      owners_[product] = length(segments_);
      segments_.push_back({product});
    }
    if (segments_.empty()) segments_.emplace_back();
    for (const NodeId id : nodes) {
      for (const NodeId operand : graph[id].operands) owners_[id] = std::max(owners_[id], owners_[operand]);
    }
    for (const NodeId id : last) owners_[id] = length(segments_) - 1;
  }

  std::vector<Segment> run(bool splits_results) {
    for (int i = 0; i < length(graph_.results()); ++i) {
      const NodeId id = graph_.results()[i];
      place({id, i, Sizes(graph_[id].shape.size())}, splits_results);
    }
    for (int segment = length(segments_) - 1; segment > 0; --segment) find_inputs(segment);
    return std::move(segments_);
  }

 private:
  // The first segment whose epilogue a value that depends on no product should be computed in.
  int segment_beside(NodeId id) const {
    for (int segment = 0; segment < length(segments_); ++segment) {
      const std::optional<NodeId> product = segments_[segment].product;
      if (!product || graph_[*product].shape != graph_[id].shape) continue;
      NodeSet large;
      for (const NodeId source : graph_.canonical_order({id})) {
        const Node& node = graph_[source];
        if (node.kind == NodeKind::Argument && element_count(node.shape) >= element_count(graph_[id].shape))
          large.insert(source);
      }
      const std::vector<bool> reads = graph_.descendants(large, [](const Node& node) { return !node.is_product(); });
      for (NodeId user = *product; user < graph_.node_count(); ++user) {
        if (owners_[user] == segment && reads[user]) return segment;
      }
    }
    return kNoSegment;
  }

  void place(ResultPiece piece, bool splits) {
    const Node& node = graph_[piece.node];
    const int owner = owners_[piece.node];
    if (const int beside = owner == kNoSegment && splits ? segment_beside(piece.node) : kNoSegment;
        beside != kNoSegment) {
      piece.is_beside = true;
      segments_[beside].results.push_back(std::move(piece));
      return;
    }
    const auto is_earlier = [&](NodeId operand) { return owners_[operand] != kNoSegment && owners_[operand] < owner; };
    if (!splits || node.kind != NodeKind::Concatenate || std::ranges::none_of(node.operands, is_earlier)) {
      (owner == kNoSegment ? segments_.back() : segments_[owner]).results.push_back(std::move(piece));
      return;
    }
    for (const NodeId operand : node.operands) {
      place({operand, piece.result, piece.corner}, false);
      piece.corner[node.dims[0]] += graph_[operand].shape[node.dims[0]];
    }
  }

  // Views cost nothing to take again, so it is their source that is stored, unless a slice is all that is needed of it.
  NodeId worth_storing(NodeId id) const {
    while (graph_[id].is_layout() && (graph_[id].kind != NodeKind::Slice || uses_[graph_[id].operands[0]] > 1))
      id = graph_[id].operands[0];
    return id;
  }

  void find_inputs(int segment) {
    const Segment& own = segments_[segment];
    const Node& product = graph_[*own.product];
    const auto multiply = [&](NodeId id) {
      if (owners_[id] != kNoSegment) segments_[owners_[id]].operands.insert(id);
    };
    // Where both operands are fp8 and scales, those are what is stored, and the product scales its sums.
    const std::optional<Dequantisation> a = as_dequantisation(graph_, product.operands[0]);
    const bool keeps_codes = a && graph_[a->codes].kind == NodeKind::Cast && owners_[a->codes] != kNoSegment &&
                             as_dequantisation(graph_, panels_of(graph_, product.operands[1])[0]);
    std::vector<NodeId> pending(own.shared.begin(), own.shared.end());
    const auto multiply_source = [&](NodeId id) {
      const GatheredRows rows = as_gathered_rows(graph_, id).value_or(GatheredRows{id, {}});
      multiply(worth_storing(rows.source));
      pending.insert(pending.end(), rows.selectors.begin(), rows.selectors.end());
    };
    for (const Node& member : members_of(graph_, product)) {
      for (const Addend& addend : addends_of(graph_, member)) {
        keeps_codes ? multiply(a->codes) : multiply_source(addend.a);
        std::ranges::for_each(addend.panels, multiply_source);
      }
    }
    if (product.is_grouped()) multiply(product.operands[2]);

    if (keeps_codes) pending.insert(pending.end(), a->scales.begin(), a->scales.end());
    pending.insert(pending.end(), own.operands.begin(), own.operands.end());
    for (const ResultPiece& piece : own.results) pending.push_back(piece.node);
    NodeSet seen = {*own.product};
    while (!pending.empty()) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (owners_[id] == kNoSegment || !seen.insert(id).second) continue;
      if (owners_[id] < segment) {
        segments_[owners_[id]].shared.insert(worth_storing(id));
      } else {
        pending.insert(pending.end(), graph_[id].operands.begin(), graph_[id].operands.end());
      }
    }
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<int> owners_;  // each node's segment
  std::vector<Segment> segments_;
};

}  // namespace

std::vector<Segment> partition(const Graph& graph, bool splits_results, const NodeSet& last) {
  return Partitioner(graph, last).run(splits_results);
}

}  // namespace postlude::transforms
