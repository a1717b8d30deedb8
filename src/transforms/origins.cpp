#include "transforms/origins.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

Size count_before(const Sizes& shape, int dim) { return element_count({shape.begin(), shape.begin() + dim}); }

std::vector<int> dims_behind(const Graph& graph, const Node& node, int position, int dim) {
  const Sizes& source = graph[node.operands[position]].shape;
  const bool is_along = contains(node.dims, dim);
  bool has_it = true;
  switch (node.kind) {
    case NodeKind::Permute: return {node.dims[dim]};
    case NodeKind::Reshape: {
      const Size outer = count_before(node.shape, dim);
      std::vector<int> dims;
      for (int other = 0; other < length(source); ++other) {
        const Size before = count_before(source, other);
        if (source[other] > 1 && before >= outer && before < outer * node.shape[dim]) dims.push_back(other);
      }
      return dims;
    }
    case NodeKind::MatMul: has_it = dim != length(source) - 1 - position && source[dim] == node.shape[dim]; break;
    case NodeKind::GroupedMatMul: has_it = position == 0 && dim == 0; break;
    case NodeKind::KGroupedMatMul: has_it = dim == position + 1; break;
    case NodeKind::RowGroup: has_it = false; break;
    case NodeKind::Broadcast: has_it = source[dim] == node.shape[dim]; break;
    case NodeKind::Concatenate: has_it = !is_along || position == 0; break;
    case NodeKind::TopK:
    case NodeKind::Reduce: has_it = !is_along; break;
    case NodeKind::Scatter:
    case NodeKind::LastWriter: has_it = !is_along && source[dim] == node.shape[dim]; break;
    case NodeKind::Gather: has_it = !is_along || position == 1; break;
    default: break;
  }
  return has_it ? std::vector{dim} : std::vector<int>{};
}

}  // namespace

std::vector<Origin> origins_of(const Graph& graph, NodeId id, int dim) {
  std::vector<Origin> origins;
  std::set<std::pair<NodeId, int>> seen;
  for (std::vector<std::pair<NodeId, int>> pending = {{id, dim}}; !pending.empty();) {
    const auto [at, along] = pending.back();
    pending.pop_back();
    if (!seen.emplace(at, along).second) continue;
    const Node& node = graph[at];
    if (node.kind == NodeKind::Argument && node.index >= 0) origins.push_back({node.index, along});
    for (int position = length(node.operands) - 1; position >= 0; --position) {
      const std::vector<int> dims = dims_behind(graph, node, position, along);
      std::for_each(dims.rbegin(), dims.rend(),
                    [&](int behind) { pending.emplace_back(node.operands[position], behind); });
    }
  }
  return origins;
}

}  // namespace postlude::transforms
