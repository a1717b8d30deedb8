#include "transforms/joint_products.hpp"

#include "ir/rewriter.hpp"
#include "ir/subgraph.hpp"
#include "transforms/addends.hpp"
#include "transforms/dequantisation.hpp"
#include "transforms/gathered_rows.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMaxMembers = 4;
// Each further accumulator narrows the tile, which slows the whole mainloop. Past this much K in all, a third or a
// fourth costs more than storing a product does.
constexpr int64_t kDeepestThree = 8192;
constexpr int64_t kDeepestFour = 2048;

Size depth_of(const Graph& graph, NodeId product) { return graph[graph[product].operands[0]].shape.back(); }

std::optional<std::string> obstacle_in(const Graph& graph, const Node& product) {
  if (product.is_grouped()) return "one is grouped";
  if (is_joint(product)) return "one kernel is better with fewer accumulators";
  if (is_floating(product.dtype) && may_be_quantised(graph, product.operands[1])) return "one is quantised";
  if (std::ranges::any_of(product.operands, [&](NodeId id) { return as_gathered_rows(graph, id).has_value(); }))
    return "the rows of an operand are gathered";
  return std::nullopt;
}

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), meetings_(meeting_products(graph)) {
    // Phases are there to keep products apart, so that is no obstacle to report.
    std::erase_if(meetings_, [&](const auto& pair) { return graph[pair.first].index != graph[pair.second].index; });
  }

  /// The members of each joint product. None needs a later one, so joining them all makes no cycle.
  std::vector<std::vector<NodeId>> find() {
    std::vector<std::vector<NodeId>> found;
    NodeSet unavailable;  // the members so far, and all that they need
    const auto is_unavailable = [&](NodeId id) { return unavailable.contains(id); };
    for (const auto& [x, y] : meetings_) {
      if (is_unavailable(x) || is_unavailable(y) || obstacle_between(x, y)) continue;
      const std::vector<NodeId> members = with_others({x, y});
      if (std::ranges::any_of(members, is_unavailable)) continue;
      for (const NodeId id : graph_.canonical_order(members, unavailable)) unavailable.insert(id);
      found.push_back(members);
    }
    return found;
  }

  void list_obstacles(std::vector<std::string>& obstacles) {
    for (const auto& [x, y] : meetings_) {
      // A residual meets the next product in every layer, and the report already says that it is stored for that.
      if (needs(x, y) || needs(y, x)) continue;
      if (const auto reason = obstacle_between(x, y); reason && !contains(obstacles, *reason))
        obstacles.push_back(*reason);
    }
  }

 private:
  bool needs(NodeId later, NodeId earlier) {
    const auto [entry, fresh] = descendants_.try_emplace(earlier);
    if (fresh) entry->second = graph_.descendants({earlier});
    return entry->second[later];
  }

  std::optional<std::string> obstacle_between(NodeId first, NodeId second) {
    if (needs(first, second) || needs(second, first)) return "one is computed from the other";
    const Node& x = graph_[first];
    const Node& y = graph_[second];
    for (const Node* product : {&x, &y}) {
      if (auto reason = obstacle_in(graph_, *product)) return reason;
    }
    if (graph_[x.operands[0]].dtype != graph_[y.operands[0]].dtype) return "their operands have different dtypes";
    if (!std::equal(x.shape.begin(), x.shape.end() - 1, y.shape.begin(), y.shape.end() - 1))
      return "their rows or batches differ";
    return std::nullopt;
  }

  std::vector<NodeId> with_others(std::vector<NodeId> members) {
    for (const auto& [x, y] : meetings_) {
      if (length(members) == kMaxMembers || contains(members, x) == contains(members, y)) continue;
      const NodeId other = contains(members, x) ? y : x;
      if (std::ranges::any_of(members, [&](NodeId id) { return obstacle_between(id, other).has_value(); })) continue;
      Size depth = depth_of(graph_, other);
      for (const NodeId id : members) depth += depth_of(graph_, id);
      if (depth <= (members.size() == 2 ? kDeepestThree : kDeepestFour)) members.push_back(other);
    }
    return members;
  }

  const Graph& graph_;
  std::set<std::pair<NodeId, NodeId>> meetings_;
  std::map<NodeId, std::vector<bool>> descendants_;
};

// `slices` gets the part of it that takes each member's place.
void add_joint(Graph& graph, std::vector<NodeId> members, std::map<NodeId, NodeId>& slices) {
  const auto deepest_addend = [&](NodeId id) { return graph[addends_of(graph, graph[id])[0].a].shape.back(); };
  std::ranges::stable_sort(members, [&](NodeId x, NodeId y) { return deepest_addend(x) > deepest_addend(y); });
  Node joint = graph[members[0]];
  for (int i = 1; i < length(members); ++i) {
    std::ranges::copy(graph[members[i]].operands, std::back_inserter(joint.operands));
    joint.shape.back() += graph[members[i]].shape.back();
  }
  const NodeId whole = graph.add(joint);
  Size start = 0;
  for (const NodeId id : members) {
    slices[id] = graph.slice(whole, length(joint.shape) - 1, start, graph[id].shape.back(), 1);
    start += graph[id].shape.back();
  }
}

}  // namespace

std::set<std::pair<NodeId, NodeId>> meeting_products(const Graph& graph) {
  std::set<std::pair<NodeId, NodeId>> meetings;
  std::vector<NodeSet> sources(graph.node_count());  // the products that a node has an element of for each of its own
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    if (node.is_product()) sources[id] = {id};
    const bool is_view = node.is_layout() && node.kind != NodeKind::Broadcast;
    if (!is_view && !node.is_elementwise() && node.kind != NodeKind::Reduce) continue;
    NodeSet seen;
    for (const NodeId operand : node.operands) {
      for (const NodeId product : sources[operand]) {
        if (seen.contains(product)) continue;
        for (const NodeId other : seen) {
          if (!sources[operand].contains(other)) meetings.emplace(std::min(product, other), std::max(product, other));
        }
      }
      seen.insert(sources[operand].begin(), sources[operand].end());
    }
    if (node.kind != NodeKind::Reduce) sources[id] = std::move(seen);
  }
  return meetings;
}

Graph join_products(const Graph& graph, std::vector<std::string>& obstacles) {
  for (Graph current = graph;;) {
    Matcher matcher(current);
    const std::vector<std::vector<NodeId>> joints = matcher.find();
    if (joints.empty()) {
      matcher.list_obstacles(obstacles);
      return current;
    }
    std::map<NodeId, NodeId> slices;
    for (const std::vector<NodeId>& members : joints) add_joint(current, members, slices);
    current = with_replacements(current, slices);
  }
}

std::vector<Node> members_of(const Graph& graph, const Node& product) {
  if (!is_joint(product)) return {product};
  std::vector<Node> members;
  for (int i = 0; i < length(product.operands); i += 2) {
    Node& member = members.emplace_back(product);
    member.operands = {product.operands[i], product.operands[i + 1]};
    member.shape.back() = graph[member.operands[1]].shape.back();
  }
  return members;
}

// All that reads a joint product is a slice of one whole member.
Graph separate_members(const Graph& graph, const NodeSet& products) {
  const Graph separated = rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    if (original.operands.empty() || !products.contains(original.operands[0])) return rewritten.add(std::move(node));
    const std::vector<Node> members = members_of(rewritten, rewritten[node.operands[0]]);
    int index = 0;
    for (Size start = 0; start != node.start; ++index) start += members.at(index).shape.back();
    return rewritten.add(members.at(index));
  });
  return merging_copy(separated);
}

}  // namespace postlude::transforms
