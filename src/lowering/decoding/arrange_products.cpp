#include "lowering/decoding/arrange_products.hpp"

#include <numeric>

#include "ir/rewriter.hpp"
#include "lowering/decoding/bit_field.hpp"
#include "lowering/decoding/recognise.hpp"
#include "transforms/panels.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

constexpr int kFewColumns = 64;  // beside more, scaled bytes on the left are more likely activations than a weight
constexpr int kRunOfK = 32;      // that stays together, so that it still shares its scale

// Views the `from_end`-th dimension from the end as `outer` by `inner` runs, and swaps those two.
NodeId swap_runs(Graph& graph, NodeId x, int from_end, const Size& outer, const Size& inner) {
  const Sizes shape = graph[x].shape;
  const int dim = length(shape) - from_end;
  Sizes split = shape;
  split[dim] /= outer * inner;
  split.insert(split.begin() + dim, {outer, inner});
  std::vector<int> order(split.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim], order[dim + 1]);
  return graph.reshape(graph.permute(graph.reshape(x, split), order), shape);
}

class Arranger {
 public:
  Arranger(Graph& graph, const Signature& signature) : graph_(graph), lowering_(graph, signature), fresh_(lowering_) {}

  NodeId arrange(const Node& original) {
    Node product = original;
    NodeId a = product.operands[0];
    NodeId b = product.operands[1];
    const bool transposes =
        !is_weight(b, 1) && is_weight(a, 0) && (graph_[b].shape.back() <= kFewColumns || !has_bytes(a));
    if (transposes) std::tie(a, b) = std::pair(graph_.transpose(b), graph_.transpose(a));
    const auto multiply = [&](NodeId left, NodeId right) {
      product.operands = {left, right};
      product.shape.end()[-2] = graph_[left].shape.end()[-2];
      product.shape.back() = graph_[right].shape.back();
      return graph_.add(product);
    };
    const std::optional<NodeId> result =
        has_distant_fields(transforms::panels_of(graph_, b)[0], 1) ? interleave(a, b, multiply) : multiply(a, b);
    // What no order makes decodable is no weight after all. It may be activations under a mask.
    if (!result) return graph_.add(original);
    return transposes ? graph_.transpose(*result) : *result;
  }

 private:
  std::variant<SharedDecoding, std::string> recognise(NodeId operand, int side) {
    if (graph_.is_from_product(operand) || graph_[transforms::behind_views(graph_, operand)].operands.empty())
      return "";
    fresh_.restore();
    lowering_.from_accumulator.resize(graph_.node_count());
    return as_decoding(lowering_, operand, side);
  }

  bool has_distant_fields(NodeId operand, int side) {
    const auto found = recognise(operand, side);
    return std::holds_alternative<std::string>(found) && std::get<std::string>(found) == kDistantFields;
  }

  bool has_bytes(NodeId a) {
    const auto found = recognise(a, 0);
    return std::holds_alternative<SharedDecoding>(found) && std::get<SharedDecoding>(found)->bits == 8;
  }

  // A plain cast of bytes is as likely to be data, and a mainloop may well load that as it is.
  bool is_weight(NodeId operand, int side) {
    const auto found = recognise(side == 1 ? transforms::panels_of(graph_, operand)[0] : operand, side);
    const auto* decoding = std::get_if<SharedDecoding>(&found);
    if (decoding == nullptr) return std::get<std::string>(found) == kDistantFields;
    return side == 1 || (*decoding)->bits < 8 ||
           ((*decoding)->scale && !(*decoding)->factors.variance((*decoding)->scale->value).empty());
  }

  template <class Multiply>
  std::optional<NodeId> interleave(NodeId a, NodeId b, Multiply multiply) {
    const std::vector<NodeId> panels = transforms::panels_of(graph_, b);
    const auto is_decoded = [&](NodeId id) { return std::holds_alternative<SharedDecoding>(recognise(id, 1)); };
    const Size k = graph_[a].shape.back();
    const Size n = graph_[b].shape.back();
    for (const int pieces : {2, 4, 8}) {
      if (const Size runs = k / (pieces * kRunOfK); k % (pieces * kRunOfK) == 0) {
        std::vector<NodeId> permuted = panels;
        for (NodeId& panel : permuted) panel = swap_runs(graph_, panel, 2, pieces, runs);
        if (std::ranges::all_of(permuted, is_decoded))
          return multiply(swap_runs(graph_, a, 1, pieces, runs),
                          graph_.concatenate(permuted, length(graph_[b].shape) - 1));
      }
      if (panels.size() > 1 || n % pieces != 0) continue;
      if (const NodeId permuted = swap_runs(graph_, b, 1, pieces, n / pieces); is_decoded(permuted))
        return swap_runs(graph_, multiply(a, permuted), 1, n / pieces, pieces);
    }
    return std::nullopt;
  }

  Graph& graph_;
  Lowering lowering_;
  Checkpoint fresh_;
};

}  // namespace

Graph arrange_products(const Graph& graph, const Signature& signature) {
  std::optional<Arranger> arranger;
  return rewrite(graph, [&](Graph& rewritten, Node node) {
    if (!arranger) arranger.emplace(rewritten, signature);
    const bool may_decode = node.kind == NodeKind::MatMul && is_floating(rewritten[node.operands[0]].dtype);
    return may_decode ? arranger->arrange(node) : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::lowering
