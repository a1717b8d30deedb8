#include "transforms/addends.hpp"

#include "ir/rewriter.hpp"
#include "transforms/dequantisation.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {

using namespace ir;

std::vector<Addend> addends_of(const Graph& graph, const Node& product) {
  const Addend whole{product.operands[0], panels_of(graph, product.operands[1])};
  const Node& a = graph[whole.a];
  const int last = length(a.shape) - 1;
  if (product.kind != NodeKind::MatMul || !is_floating(a.dtype) || a.kind != NodeKind::Concatenate ||
      a.dims[0] != last || length(a.operands) > kMaxAddends || may_be_quantised(graph, product.operands[1]))
    return {whole};
  const auto is_cut_alike = [&](NodeId panel) {
    const Node& b = graph[panel];
    return b.kind == NodeKind::Concatenate && b.dims[0] == last - 1 &&
           std::ranges::equal(a.operands, b.operands,
                              [&](NodeId x, NodeId y) { return graph[x].shape[last] == graph[y].shape[last - 1]; });
  };
  if (!std::ranges::all_of(whole.panels, is_cut_alike)) return {whole};

  std::vector<Addend> addends;
  for (int piece = 0; piece < length(a.operands); ++piece) {
    Addend& addend = addends.emplace_back(Addend{a.operands[piece], whole.panels});
    for (NodeId& panel : addend.panels) panel = graph[panel].operands[piece];
  }
  std::ranges::stable_sort(
      addends, [&](const Addend& x, const Addend& y) { return graph[x.a].shape[last] > graph[y.a].shape[last]; });
  return addends;
}

Graph split_addends(const Graph& graph, const NodeSet& products) {
  std::set<const Node*> chosen;
  for (const NodeId id : products) chosen.insert(&graph[id]);
  return rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    if (!chosen.contains(&original)) return rewritten.add(std::move(node));
    std::optional<NodeId> sum;
    for (const Addend& addend : addends_of(rewritten, node)) {
      node.operands = {addend.a, rewritten.concatenate(addend.panels, length(node.shape) - 1)};
      const NodeId term = rewritten.add(node);
      sum = sum ? rewritten.pointwise(Op::Add, {*sum, term}) : term;
    }
    return sum.value();
  });
}

}  // namespace postlude::transforms
