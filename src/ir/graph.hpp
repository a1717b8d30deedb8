#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "ir/fault.hpp"
#include "ir/operation.hpp"
#include "ir/shape.hpp"
#include "sizes/substitution.hpp"

namespace postlude::ir {

constexpr int kMaxOperations = 65536;
constexpr int kMaxProducts = 4096;
constexpr int kMaxChain = 4096;   // operations that each read the one before, with no product among them
constexpr int kMaxChunks = 4096;  // that one operation joins, or cuts a tensor into
constexpr int kMaxArguments = 4096;
constexpr int kMaxResults = 256;
constexpr int kMaxRank = 8;
constexpr int kMaxPanels = 16;  // matrices that lie side by side as one product's b

/// The rule of a composite node that is computed in one way, and differentiated as if it were its only other operand.
constexpr int64_t kSurrogateRule = 0;

using NodeId = int;
using NodeSet = std::set<NodeId>;

/// While a graph is planned, a `MatMul` may have further pairs of operands: see transforms/joint_products.hpp.
enum class NodeKind : std::uint8_t {
  Argument,   // the call's input number `index`, or a placeholder if that is negative
  Constant,   // `value` everywhere
  Size,       // a 0-d int64 `size` that comes from a shape, which kernels take at run time
  Iota,       // 0, 1, 2 and so on, along one dimension
  Pointwise,  // `op`, over operands of one shape
  Cast,       // a conversion that the user wrote, which rounds
  Relabel,    // a conversion that promotion implies: into a float, it only changes the declared dtype. See `detach`
  Bitcast,    // the same bits as another dtype of the same width. One of the two is floating
  Reshape,
  Permute,      // result dimension i is the operand's `dims[i]`
  Slice,        // the operand at `start + i * step` along `dims[0]`
  Concatenate,  // along `dims[0]`
  Broadcast,    // stretches dimensions of extent 1
  Reduce,       // `reduction` over `dims`, which stay with extent 1
  Gather,       // the first operand, at the second along `dims[0]`. Indices are in range; other extents agree
  Scatter,      // the sums of the first operand, each at its index in the second along `dims[0]`. See `scatter`
  LastWriter,   // for each place that its operand's indices could name, the last position that names it, or -1
  TopK,    // the positions along `dims[0]` of the first values in the order of `reduction`, max or min. See `top_k`
  MatMul,  // of two matrices of one rank and dtype, each rounded to that dtype. A batch extent of 1 broadcasts
  GroupedMatMul,   // of (M, K) by (G, K, N), with a third operand that says where each group's rows end
  KGroupedMatMul,  // of (1, M, K) by (1, K, N), giving (G, M, N): the third operand says where each group's K ends
  RowGroup,        // from the ends of groups of rows, each row's group; the last, for rows past every end
  Check,           // the second operand, a bool. Where it is false the call fails with `fault`, and reports the first
  Composite,       // the first operand. Its gradient goes to the others instead, by the framework's rule number `value`
};

/// The shifted reductions are over `x - shift`. The shift is the greatest `x`, or zero if that is infinite, and counts
/// as a constant in a gradient. They take one pass, where a maximum and a sum that uses it would take two.
/// Their nodes may be float64 over float32 terms, and then their sums are too. Only passes make those with weights.
enum class Reduction : std::uint8_t {
  Sum,
  Product,
  Max,
  Min,
  LogSumExp,
  ShiftedExpSum,       // of exp(x - shift)
  ShiftedDot,          // the sum of (x - shift) times a weight, which is the second operand
  ShiftedExpDot,       // the sum of exp(x - shift) times a weight
  ShiftedExpMoment,    // the sum of exp(x - shift) (x - shift) times a weight. A zero weight leaves out an x of -inf
  ShiftedCrossMoment,  // the sum of exp(x - shift) (y - its own shift) times a weight. y is the third operand
  SquaredDeviation,    // the sum of squares about the mean
  ArgMax,              // the row-major position, among the reduced dimensions, of the first maximum or NaN
  ArgMin,
};

/// Whether a reduction has a second operand.
constexpr bool has_weights(Reduction reduction) {
  return reduction == Reduction::ShiftedDot || reduction == Reduction::ShiftedExpDot ||
         reduction == Reduction::ShiftedExpMoment || reduction == Reduction::ShiftedCrossMoment;
}

std::string_view name_of(NodeKind kind);
std::string_view name_of(Reduction reduction);

struct Node {
  NodeKind kind{};
  DType dtype{};  // as declared; see `compute_dtype` for what it is computed in
  Sizes shape{};
  std::vector<NodeId> operands{};
  Op op{};
  Reduction reduction{};
  std::vector<int> dims{};
  Size start = 0;
  int64_t step = 0;
  int index = 0;              // for a product, its phase: lower phases run first, and two phases never share a launch
  bool is_out_dtype = false;  // for a relabel: plain code gives a product in this dtype, and never rounds it first
  Scalar value{};
  Fault fault{};
  Size size{};

  bool is_elementwise() const {
    return kind == NodeKind::Pointwise || kind == NodeKind::Cast || kind == NodeKind::Relabel ||
           kind == NodeKind::Check;
  }
  /// Whether it is a view of its operand.
  bool is_layout() const {
    return kind == NodeKind::Reshape || kind == NodeKind::Permute || kind == NodeKind::Slice ||
           kind == NodeKind::Broadcast;
  }
  bool is_product() const { return kind == NodeKind::MatMul || is_grouped(); }
  bool is_grouped() const { return kind == NodeKind::GroupedMatMul || kind == NodeKind::KGroupedMatMul; }
  bool is_scatter() const { return kind == NodeKind::Scatter || kind == NodeKind::LastWriter; }
  /// Whether it gathers one element from each line, which a kernel folds as it does a reduction.
  bool is_single_gather() const { return kind == NodeKind::Gather && shape[dims[0]] == 1; }
  auto operator<=>(const Node&) const = default;
};

/// What a product of such operands is declared as.
DType accumulator_dtype(DType operands);

/// A typed DAG. A node's operands always come before it, so ids are in topological order.
class Graph {
 public:
  /// An empty graph that holds equal nodes once, so that two derivations of one value have the same id.
  static Graph merging();

  /// Checks `node` against its operands, so that a bad one fails where it is made.
  NodeId add(Node node);
  void set_results(std::vector<NodeId> results) { results_ = std::move(results); }

  NodeId argument(int index, DType dtype, Sizes shape);
  /// A new value that is supplied when the graph is run, and is none of the call's inputs.
  NodeId placeholder(DType dtype, Sizes shape) { return argument(-1 - node_count(), dtype, std::move(shape)); }
  NodeId constant(Scalar value, DType dtype, Sizes shape = {});
  NodeId size(const Size& value);
  NodeId pointwise(Op op, std::vector<NodeId> operands);
  NodeId cast(NodeId x, DType dtype);
  NodeId relabel(NodeId x, DType dtype);
  /// The same values, through which no gradient flows: a relabel to the dtype that `x` has.
  NodeId detach(NodeId x);
  NodeId reshape(NodeId x, Sizes shape);
  NodeId permute(NodeId x, std::vector<int> dims);
  /// Swaps the last two dimensions.
  NodeId transpose(NodeId x);
  NodeId slice(NodeId x, int dim, Size start, const Size& count, int64_t step);
  NodeId concatenate(std::vector<NodeId> pieces, int dim);
  /// Adds leading dimensions as needed.
  NodeId broadcast(NodeId x, const Sizes& shape);
  NodeId reduce(Reduction reduction, NodeId x, std::vector<int> dims, std::optional<DType> dtype = std::nullopt);
  NodeId gather(NodeId x, int dim, NodeId indices);
  /// `indices` broadcast to `terms` along the other dimensions, and the result has `extent` along `dim`. A term whose
  /// index is out of range is left out.
  NodeId scatter(NodeId terms, int dim, NodeId indices, const Size& extent);
  NodeId last_writer(NodeId indices, int dim, const Size& extent);
  /// NaN is greatest, and of equal values the earlier comes first. The values themselves are a gather of `x`.
  NodeId top_k(NodeId x, int dim, const Size& k, bool largest);
  NodeId check(Fault fault, NodeId index, NodeId condition);
  NodeId matmul(NodeId a, NodeId b);
  NodeId grouped_matmul(NodeId a, NodeId b, NodeId ends);
  /// `a` is (M, K) and `b` is (K, N).
  NodeId k_grouped_matmul(NodeId a, NodeId b, NodeId ends);

  /// The same nodes under the same ids, with each size rewritten.
  Graph with_sizes(sizes::Substitution substitute) const;
  /// The indices of the symbols that the results depend on.
  std::set<int> symbols() const;

  const Node& operator[](NodeId id) const { return nodes_.at(id); }
  bool is_detach(const Node& node) const {
    return node.kind == NodeKind::Relabel && node.dtype == nodes_.at(node.operands[0]).dtype;
  }
  bool carries_gradient(const Node& node) const {
    return is_floating(node.dtype) && !is_detach(node) && node.kind != NodeKind::Bitcast;
  }
  /// Whether a node gives a top-k's positions, or gathers its values.
  bool is_top_k(const Node& node) const {
    if (node.kind != NodeKind::Gather) return node.kind == NodeKind::TopK;
    const Node& indices = nodes_.at(node.operands[1]);
    return indices.kind == NodeKind::TopK && indices.operands[0] == node.operands[0] && indices.dims == node.dims;
  }
  /// Whether a node folds its operand into fewer elements, or is a top-k.
  bool reduces(const Node& node) const {
    if (is_top_k(node)) return true;
    return (node.kind == NodeKind::Reduce || node.is_single_gather()) &&
           element_count(node.shape) < element_count(nodes_.at(node.operands[0]).shape);
  }
  /// Whether a node is a product, or is computed from one.
  bool is_from_product(NodeId id) const { return origins_.at(id) != Origin::Inputs; }
  /// The same for a product that plain code rounds to 16 bits, and so is far less exact about than any kernel.
  bool is_from_coarse_product(NodeId id) const { return origins_.at(id) == Origin::CoarseProduct; }
  int node_count() const { return length(nodes_); }
  const std::vector<NodeId>& results() const { return results_; }

  /// What `roots` need, operands first. The order depends on structure alone, never on how the graph was built.
  /// Nodes that are `given` are listed, and what lies behind them is not.
  std::vector<NodeId> canonical_order(const std::vector<NodeId>& roots, const NodeSet& given = {}) const;

  /// For each node, how often it is a result, or an operand of something that the results need.
  std::vector<int> count_uses() const;

  /// For each node, whether a path leads to it from a source through nodes that `passes`.
  template <class Source, class Passes>
  std::vector<bool> reached_from(Source is_source, Passes passes) const {
    std::vector<bool> reached(nodes_.size());
    for (NodeId id = 0; id < node_count(); ++id) {
      const Node& node = nodes_[id];
      const bool fed = std::ranges::any_of(node.operands, [&](NodeId operand) -> bool { return reached[operand]; });
      reached[id] = is_source(node) || (fed && passes(node));
    }
    return reached;
  }

  /// The same, from the nodes that are listed.
  std::vector<bool> descendants(const NodeSet& sources, const std::function<bool(const Node&)>& passes = {}) const;

 private:
  enum class Origin : std::uint8_t { Inputs, Product, CoarseProduct };

  std::deque<Node> nodes_;  // a deque, so that a reference to a node outlives the adding of others
  std::vector<Origin> origins_;
  std::optional<std::map<Node, NodeId>> known_;  // in a merging graph
  std::vector<NodeId> results_;
};

/// Throws unless `node` is well formed in `graph`.
void verify(const Graph& graph, const Node& node);

}  // namespace postlude::ir
