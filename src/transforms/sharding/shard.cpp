#include "transforms/sharding/shard.hpp"

#include "ir/reductions.hpp"
#include "transforms/autodiff/pull_back.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Reduces over the rows of tables that have one row for each shard.
class RowAlgebra final : public Algebra {
 public:
  explicit RowAlgebra(Graph& graph) : graph_(graph) {}

  DType type_of(int value) const override { return graph_[value].dtype; }
  int constant(Scalar value, DType type) override { return graph_.constant(value, type); }
  int size(const Size& value) override { return graph_.size(value); }
  int convert(int value, DType type) override { return graph_.relabel(value, type); }

  int apply(Op op, std::vector<int> operands) override {
    std::vector<Expr> values;
    values.reserve(operands.size());
    for (const int operand : operands) values.emplace_back(graph_, operand);
    return ir::apply(op, values).id();
  }

  // An extreme is only a shift here. One that has a gradient of its own is merged by `shared_extreme`.
  int reduce(Op op, int value) override {
    if (op == Op::Add || op == Op::Mul)
      return graph_.reduce(op == Op::Add ? Reduction::Sum : Reduction::Product, value, {0});
    return graph_.reduce(op == Op::Maximum ? Reduction::Max : Reduction::Min, graph_.detach(value), {0});
  }

 private:
  Graph& graph_;
};

class Localiser {
 public:
  Localiser(Graph& graph, const Cutting& cutting, const Shard::Place& place)
      : graph_(graph), cutting_(cutting), place_(place) {}

  Shard run() {
    for (const Cutting::Demand& demand : cutting_.demands()) locals_[{demand.node, demand.cuts}] = localise(demand);
    for (int i = 0; i < length(cutting_.results()); ++i)
      shard_.results.push_back(locals_.at({cutting_.results()[i], cutting_.of_results()[i]}));
    return std::move(shard_);
  }

 private:
  using Along = std::map<int, Cut>;  // by axis, the cuts along the dimensions that a node works across

  Window window(int axis, const Size& extent) const {
    return cutting_.axis(axis).window(place_.coordinates[axis], extent);
  }

  Expr offset(int axis, const Cut& cut) const {
    if (cut.runs.size() > 1) throw NotLocal{axis, "positions along it are needed, and a shard's are not consecutive"};
    return {graph_, graph_.size(window(axis, cut.runs[0]).start)};
  }

  NodeId localise(const Cutting::Demand& demand) {
    if (cutting_.is_input(demand.node)) return place_.piece_of(demand.node, demand.cuts);
    Node node = graph_[demand.node];
    if (demand.node == cutting_.shared_node() && place_.shared_node)
      return graph_.relabel(*place_.shared_node, node.dtype);
    for (int position = 0; position < length(node.operands); ++position)
      node.operands[position] = locals_.at({node.operands[position], demand.of_operands[position]});
    Along along;
    for (int axis = 0; axis < length(demand.cuts); ++axis) {
      if (const std::optional<Cut>& cut = demand.cuts[axis]) {
        node.shape[cut->dim] = window(axis, node.shape[cut->dim]).count;
        // Indices of other shards' places fall out of range, and so are left out.
        if (node.is_scatter() && cut->dim == node.dims[0])
          node.operands.back() = (Expr(graph_, node.operands.back()) - offset(axis, *cut)).id();
      }
      const std::optional<Cut>& source = node.operands.empty() ? demand.cuts[axis] : demand.of_operands[0][axis];
      const bool is_k = node.is_product() && source && source->dim == length(node.shape) - 1;
      if (source && (is_k || node.operands.empty() || contains(node.dims, source->dim))) along.emplace(axis, *source);
    }
    if (node.is_product() && node.operands != graph_[demand.node].operands) node.index = place_.phase;
    if (along.empty()) return graph_.add(std::move(node));

    const auto& [axis, cut] = *along.begin();
    if (node.kind == NodeKind::Slice && node.step == 1) node.start = window(axis, node.start).count;
    const Expr local(graph_, graph_.add(node));
    switch (node.kind) {
      case NodeKind::Iota: return (local + offset(axis, cut)).id();
      case NodeKind::Scatter:
      case NodeKind::MatMul: return exchanged(local.unrounded(), along, true).relabel(node.dtype).id();
      case NodeKind::Gather: return gathered(local, along).relabel(node.dtype).reshape(node.shape).id();
      case NodeKind::Reduce: return reduced(demand.node, local, along).relabel(node.dtype).reshape(node.shape).id();
      default: return local.id();
    }
  }

  Expr exchanged(const Expr& partial, const Along& along, bool is_sum) {
    Sizes shape = partial->shape;
    std::vector<int> axes;
    for (const auto& entry : along) {
      axes.push_back(entry.first);
      if (!is_sum) shape[0] *= cutting_.axis(entry.first).shard_count();
    }
    const NodeId result = graph_.placeholder(partial->dtype, shape);
    shard_.exchanges.push_back({result, partial.id(), axes, is_sum});
    return {graph_, result};
  }

  Expr rows_of(const Expr& partial, const Along& along) {
    return exchanged(partial.unrounded().reshape({1, partial.count()}), along, false);
  }

  // Each shard offers the elements that it has, and zero for the rest.
  Expr gathered(const Expr& local, const Along& along) {
    const auto& [axis, cut] = *along.begin();
    const Expr source = local.operand(0);
    const Expr indices = local.operand(1) - offset(axis, cut);
    const Expr inside = minimum(maximum(indices, 0), source.size(source->shape[cut.dim] - 1));
    const Expr offered = where(eq(inside, indices), {graph_, graph_.gather(source.id(), cut.dim, inside.id())}, 0);
    return rows_of(local->dtype == DType::Bool ? offered.relabel(DType::Int32) : offered, along).sum({0});
  }

  Expr reduced(NodeId whole, const Expr& local, const Along& along) {
    const bool is_extreme = local->reduction == Reduction::Max || local->reduction == Reduction::Min;
    if (is_extreme && place_.differentiated.contains(whole)) return shared_extreme(local, along);
    Summary summary = summary_nodes(graph_, local.id());
    if (needs_positions(local->reduction)) summary.back() = position_in_whole(whole, local, along).id();
    for (int& entry : summary) entry = rows_of({graph_, entry}, along).id();
    RowAlgebra algebra(graph_);
    return {graph_, Combiner(algebra, compute_dtype(local->dtype)).merge(local->reduction, summary).back()};
  }

  // Tied elements share the gradient evenly, so each shard's share is in proportion to how many it has.
  Expr shared_extreme(const Expr& local, const Along& along) {
    const Expr extremes = rows_of(local, along);
    const Expr counts = rows_of(winners_of(local).relabel(DType::Int64).sum(local->dims), along);
    const Expr extreme = extremes.reduce(local->reduction, {0});
    const Expr ties = where(winners_of(extreme), counts, 0).relabel(extremes->dtype);
    const Expr surrogate = (extremes * (ties / ties.sum({0}))).sum({0});
    Node composite{NodeKind::Composite, extreme->dtype, extreme->shape, {extreme.detach().id(), surrogate.id()}};
    composite.value = Scalar::of_integer(kSurrogateRule);
    return {graph_, graph_.add(std::move(composite))};
  }

  Expr position_in_whole(NodeId whole, const Expr& local, const Along& along) const {
    Expr position = local.size(0);
    Expr rest = local;
    Size stride = 1;
    std::for_each(local->dims.rbegin(), local->dims.rend(), [&](int dim) {
      const Expr extent = local.size(local.operand(0)->shape[dim]);
      Expr own = fmod(rest, extent);
      for (const auto& [axis, cut] : along) own = cut.dim == dim ? own + offset(axis, cut) : own;
      position = position + own * local.size(stride);
      rest = trunc_divide(rest, extent);
      stride *= graph_[graph_[whole].operands[0]].shape[dim];
    });
    return position;
  }

  Graph& graph_;
  const Cutting& cutting_;
  const Shard::Place& place_;
  std::map<std::pair<NodeId, Cuts>, NodeId> locals_;
  Shard shard_;
};

}  // namespace

Shard make_shard(Graph& graph, const Cutting& cutting, const Shard::Place& place) {
  return Localiser(graph, cutting, place).run();
}

}  // namespace postlude::transforms
