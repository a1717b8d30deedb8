#include "transforms/indexed_writes.hpp"

#include "ir/expr.hpp"
#include "support/overlap.hpp"
#include "support/text.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

struct Assignment {
  std::pair<NodeId, int> origin;  // the node that makes it, and for a concatenation which of its pieces
  NodeId values;
  int dim;
  std::optional<NodeId> writers;  // none if it fills the whole destination, as an assignment to a slice does
  BufferView destination;
};

// Says that a node's value is what `view` of the argument holds once `assignments` have been made in its memory.
struct Contents {
  BufferView view;
  std::vector<Assignment> assignments{};
  int first_inside = 0;  // assignments before this one may also reach outside the view
};

// The same elements in another shape, if strides can give it.
std::optional<BufferView> reshaped(const BufferView& view, const Sizes& shape) {
  std::vector<std::pair<Size, Size>> runs;  // the extent and stride of dimensions that are walked as one
  for (int dim = 0; dim < length(view.shape); ++dim) {
    if (view.shape[dim] == 1) continue;
    if (!runs.empty() && runs.back().second == view.shape[dim] * view.strides[dim]) {
      runs.back() = {runs.back().first * view.shape[dim], view.strides[dim]};
    } else {
      runs.emplace_back(view.shape[dim], view.strides[dim]);
    }
  }
  BufferView result{shape, Sizes(shape.size()), view.offset};
  for (int dim = length(shape) - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    auto& [left, stride] = runs.back();
    if (left % shape[dim] != 0) return std::nullopt;
    result.strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
    if (left == 1) runs.pop_back();
  }
  return result;
}

// For two views of one rank, each of which has all of the elements of a node.
bool step_alike(const BufferView& x, const BufferView& y) {
  for (int dim = 0; dim < length(x.shape); ++dim) {
    if (y.shape[dim] > 1 && x.strides[dim] != y.strides[dim]) return false;
  }
  return true;
}

bool may_overlap(const BufferView& x, const BufferView& y) {
  std::vector<Multiples> terms;
  for (int dim = 0; dim < length(x.shape); ++dim)
    terms.push_back({x.strides[dim].value(), 0, x.shape[dim].value() - 1});
  for (int dim = 0; dim < length(y.shape); ++dim)
    terms.push_back({y.strides[dim].value(), 1 - y.shape[dim].value(), 0});
  return can_sum_to(terms, (y.offset - x.offset).value()) != false;
}

// Follows an argument through views, assignments, and the concatenations that put a written slice back.
class Follower {
 public:
  Follower(const Graph& graph, BufferId input, const Buffer& buffer)
      : graph_(graph), input_(input), whole_{buffer.shape, buffer.strides} {}

  /// The assignments that turn the argument into the last of `nodes`, which are in order. It may have none.
  std::vector<Assignment> run(const std::vector<NodeId>& nodes) {
    for (const NodeId id : nodes) {
      if (std::optional<Contents> contents = follow(id)) known_.emplace(id, std::move(*contents));
    }
    const std::optional<Contents> last = strided(nodes.back());
    const bool is_whole = last && last->view.offset == 0 && step_alike(last->view, whole_);
    return is_whole ? last->assignments : std::vector<Assignment>{};
  }

 private:
  // With a view that has the node's own shape.
  std::optional<Contents> strided(NodeId id) const {
    if (!known_.contains(id)) return std::nullopt;
    Contents contents = known_.at(id);
    const std::optional<BufferView> view = reshaped(contents.view, graph_[id].shape);
    if (!view) return std::nullopt;
    contents.view = *view;
    return contents;
  }

  std::optional<Contents> follow(NodeId id) const {
    const Node& node = graph_[id];
    if (node.kind == NodeKind::Argument && node.index == input_) return Contents{whole_};
    if (node.kind == NodeKind::Concatenate) {
      std::optional<Contents> contents = joined(node);
      return contents ? contents : with_slices_assigned(id);
    }
    if (node.operands.empty() || !known_.contains(node.operands.back())) return std::nullopt;
    if (node.kind == NodeKind::Reshape) return known_.at(node.operands[0]);
    if (node.kind == NodeKind::Pointwise && node.op == Op::Where) return assigned(id);
    if (node.kind != NodeKind::Permute && node.kind != NodeKind::Slice) return std::nullopt;
    std::optional<Contents> contents = strided(node.operands[0]);
    if (!contents) return std::nullopt;
    BufferView& view = contents->view;
    view.shape = node.shape;
    if (node.kind == NodeKind::Permute) {
      const Sizes strides = view.strides;
      for (int dim = 0; dim < length(strides); ++dim) view.strides[dim] = strides[node.dims[dim]];
    } else {
      view.offset += node.start * view.strides[node.dims[0]];
      view.strides[node.dims[0]] *= node.step;
      contents->first_inside = length(contents->assignments);
    }
    return contents;
  }

  // The `LastWriter` node, if `id` is `op` of it and zero.
  std::optional<NodeId> writers_under(NodeId id, Op op) const {
    while (graph_[id].kind == NodeKind::Broadcast) id = graph_[id].operands[0];
    const Node& node = graph_[id];
    if (node.kind != NodeKind::Pointwise || node.op != op) return std::nullopt;
    const Node& zero = graph_[node.operands[1]];
    const bool matches = graph_[node.operands[0]].kind == NodeKind::LastWriter && zero.kind == NodeKind::Constant &&
                         zero.value.bits == 0;
    return matches ? std::optional(node.operands[0]) : std::nullopt;
  }

  // The front end writes an assignment as where(writers >= 0, gather(values, maximum(writers, 0)), old).
  std::optional<Contents> assigned(NodeId id) const {
    const Node& node = graph_[id];
    const Node& gather = graph_[node.operands[1]];
    const std::optional<NodeId> writers = writers_under(node.operands[0], Op::Ge);
    if (!writers || gather.kind != NodeKind::Gather || writers_under(gather.operands[1], Op::Maximum) != writers ||
        gather.dims != graph_[*writers].dims)
      return std::nullopt;
    Contents contents = strided(node.operands[2]).value_or(known_.at(node.operands[2]));
    contents.assignments.push_back({{id, 0}, gather.operands[0], gather.dims[0], writers, contents.view});
    return contents;
  }

  // The pieces must be neighbours in memory. What one has and the others lack must have been assigned inside it.
  std::optional<Contents> joined(const Node& node) const {
    std::vector<Contents> pieces;
    for (const NodeId operand : node.operands) {
      std::optional<Contents> piece = strided(operand);
      if (!piece) return std::nullopt;
      pieces.push_back(std::move(*piece));
    }
    Contents result = pieces[0];
    std::vector<Assignment>& assignments = result.assignments;
    for (const Contents& piece : pieces) {
      const auto ends =
          std::ranges::mismatch(assignments, piece.assignments, {}, &Assignment::origin, &Assignment::origin);
      assignments.erase(ends.in1, assignments.end());
    }
    const int shared = result.first_inside = length(assignments);
    const int dim = node.dims[0];
    BufferView& view = result.view;
    if (view.shape[dim] == 1) view.strides[dim] = pieces.at(1).view.offset - view.offset;
    view.shape = node.shape;
    Size offset = view.offset;
    for (const Contents& piece : pieces) {
      if (piece.first_inside > shared || piece.view.offset != offset || !step_alike(view, piece.view))
        return std::nullopt;
      offset += piece.view.shape[dim] * view.strides[dim];
      assignments.insert(assignments.end(), piece.assignments.begin() + shared, piece.assignments.end());
    }
    return result;
  }

  // The front end writes `x[3:7] = y` as x's other slices with y between them. Where those are the smaller part, it
  // costs little to store them too.
  std::optional<Contents> with_slices_assigned(NodeId id) const {
    const Node& node = graph_[id];
    const int dim = node.dims[0];
    std::optional<NodeId> base;
    std::vector<std::pair<int, Size>> assigned;  // pieces, and where they start
    Size start = 0;
    Size unchanged = 0;
    for (int i = 0; i < length(node.operands); ++i) {
      const Node& piece = graph_[node.operands[i]];
      const bool stays = piece.kind == NodeKind::Slice && piece.dims[0] == dim && piece.step == 1 &&
                         known_.contains(piece.operands[0]) && piece.operands[0] == base.value_or(piece.operands[0]) &&
                         piece.start == start && graph_[piece.operands[0]].shape == node.shape;
      if (stays) {
        base = piece.operands[0];
        unchanged += piece.shape[dim];
      } else {
        assigned.emplace_back(i, start);
      }
      start += piece.shape[dim];
    }
    std::optional<Contents> contents = base && unchanged * 2 > start ? strided(*base) : std::nullopt;
    if (!contents) return std::nullopt;
    for (const auto& [i, first] : assigned) {
      const BufferView& view = contents->view;
      const BufferView slice{graph_[node.operands[i]].shape, view.strides, view.offset + first * view.strides[dim]};
      contents->assignments.push_back({{id, i}, node.operands[i], dim, std::nullopt, slice});
    }
    return contents;
  }

  const Graph& graph_;
  BufferId input_;
  BufferView whole_;
  std::map<NodeId, Contents> known_;
};

// Only then may writes to one result run in any order, or in one kernel.
bool are_disjoint(const std::vector<Assignment>& assignments) {
  for (auto one = assignments.begin(); one != assignments.end(); ++one) {
    const auto overlaps = [&](const Assignment& other) { return may_overlap(one->destination, other.destination); };
    if (std::any_of(assignments.begin(), one, overlaps)) return false;
  }
  return true;
}

NodeId add_scatter(Graph& graph, const Assignment& assignment) {
  const int dim = assignment.dim;
  const bool is_bool = graph[assignment.values].dtype == DType::Bool;  // which a scatter's terms cannot be
  const NodeId values = is_bool ? graph.relabel(assignment.values, DType::Int32) : assignment.values;
  if (!assignment.writers)
    return graph.scatter(values, dim, Expr(graph, values).positions(dim).id(), graph[values].shape[dim]);
  const Node& writers = graph[*assignment.writers];
  return graph.scatter(values, dim, writers.operands[0], writers.shape[dim]);
}

bool reads(const Graph& graph, const std::vector<NodeId>& nodes, BufferId input) {
  return std::ranges::any_of(
      nodes, [&](NodeId id) { return graph[id].kind == NodeKind::Argument && graph[id].index == input; });
}

}  // namespace

IndexedWrites find_indexed_writes(const Graph& graph, const Signature& signature) {
  if (signature.aliases.empty()) return {graph};
  // The copy does not merge equal nodes, so each write gets a node of its own.
  IndexedWrites found{};
  Graph& copy = found.graph;
  for (NodeId id = 0; id < graph.node_count(); ++id) copy.add(graph[id]);
  std::vector<NodeId> results = graph.results();
  for (const auto& [input, result] : signature.aliases) {
    const int position = result - signature.result(0);
    const std::vector<NodeId> nodes = copy.canonical_order({results[position]});
    if (!reads(copy, nodes, input)) continue;
    const std::vector<Assignment> assignments = Follower(copy, input, signature.buffers[input]).run(nodes);
    if (assignments.empty() && std::ranges::any_of(nodes, [&](NodeId id) { return copy[id].is_scatter(); })) {
      found.missed.push_back(
          text_of("all of ", signature.buffers[input].name, ": it changes other than by assignments through indices"));
    }
    const bool keeps_order = !are_disjoint(assignments);
    for (const Assignment& assignment : assignments) {
      const NodeId id = add_scatter(copy, assignment);
      (&assignment == assignments.data() ? results[position] : results.emplace_back()) = id;
      found.by_node.emplace(id, IndexedWrite{result, assignment.destination, keeps_order});
    }
  }
  copy.set_results(results);
  const std::vector<NodeId> needed = copy.canonical_order(results);
  for (const auto& [input, result] : signature.aliases) {
    for (auto& [id, write] : found.by_node) {
      if (write.buffer == result && reads(copy, needed, input)) write.is_last = true;
    }
  }
  return found;
}

}  // namespace postlude::transforms
