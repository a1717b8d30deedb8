#include "export/totals.hpp"

namespace postlude::exporting {
namespace {

using namespace ir;

class Extender {
 public:
  Extender(Graph& graph, const Node& reduction, NodeId terms_before, NodeId terms)
      : graph_(graph), reduction_(reduction), before_(graph.broadcast(terms_before, reduction.shape)), terms_(terms) {}

  Total run(const Total& old) {
    const Total own = summarise();
    Total total = merge(old, own);
    const NodeId is_first = apply(Op::Eq, {before_, graph_.constant({}, DType::Int64, reduction_.shape)});
    for (int i = 0; i < length(total); ++i) total[i] = apply(Op::Where, {is_first, own[i], total[i]});
    return total;
  }

 private:
  NodeId apply(Op op, std::vector<NodeId> operands) { return graph_.pointwise(op, std::move(operands)); }

  NodeId reduce(Reduction reduction, std::optional<DType> dtype = std::nullopt) {
    const NodeId value = graph_.reduce(reduction, terms_, reduction_.dims, dtype);
    return graph_.relabel(value, compute_dtype(graph_[value].dtype));
  }

  // A size, and no constant, so that chunks of every height share their kernels.
  NodeId own_count() {
    int64_t count = 1;
    for (const int dim : reduction_.dims) count *= graph_[terms_].shape[dim];
    return graph_.relabel(graph_.broadcast(graph_.size(count), reduction_.shape), compute_dtype(reduction_.dtype));
  }

  Total summarise() {
    const NodeId value = reduce(reduction_.reduction, reduction_.dtype);
    switch (reduction_.reduction) {
      case Reduction::SquaredDeviation: return {apply(Op::Div, {reduce(Reduction::Sum), own_count()}), value};
      case Reduction::ShiftedExpSum: return {reduce(Reduction::Max), value};
      case Reduction::ArgMax: return {reduce(Reduction::Max), apply(Op::Add, {value, before_})};
      case Reduction::ArgMin: return {reduce(Reduction::Min), apply(Op::Add, {value, before_})};
      default: return {value};
    }
  }

  Total merge(const Total& old, const Total& own) {
    switch (reduction_.reduction) {
      case Reduction::Sum: return {apply(Op::Add, {old[0], own[0]})};
      case Reduction::Product: return {apply(Op::Mul, {old[0], own[0]})};
      case Reduction::Max: return {apply(Op::Maximum, {old[0], own[0]})};
      case Reduction::Min: return {apply(Op::Minimum, {old[0], own[0]})};
      case Reduction::LogSumExp: return {log_add_exp(old[0], own[0])};
      case Reduction::ShiftedExpSum: return merge_exp_sums(old, own);
      case Reduction::ShiftedDot: break;  // an export is cut into chunks before any pass runs
      case Reduction::SquaredDeviation: return merge_deviations(old, own);
      case Reduction::ArgMax: return keep_better(old, own, Op::Gt);
      case Reduction::ArgMin: return keep_better(old, own, Op::Lt);
    }
    return {};
  }

  // Two equal infinities have no difference.
  NodeId exp_of_difference(NodeId x, NodeId y) {
    const NodeId zero = graph_.constant({}, graph_[x].dtype, reduction_.shape);
    return apply(Op::Exp, {apply(Op::Where, {apply(Op::Eq, {x, y}), zero, apply(Op::Sub, {x, y})})});
  }

  NodeId log_add_exp(NodeId x, NodeId y) {
    const NodeId high = apply(Op::Maximum, {x, y});
    return apply(Op::Add, {high, apply(Op::Log1p, {exp_of_difference(apply(Op::Minimum, {x, y}), high)})});
  }

  Total merge_exp_sums(const Total& old, const Total& own) {
    const NodeId peak = apply(Op::Maximum, {old[0], own[0]});
    const auto rescaled = [&](const Total& part) {
      return apply(Op::Mul, {part[1], graph_.relabel(exp_of_difference(part[0], peak), graph_[part[1]].dtype)});
    };
    return {peak, apply(Op::Add, {rescaled(old), rescaled(own)})};
  }

  Total merge_deviations(const Total& old, const Total& own) {
    const NodeId before = graph_.relabel(before_, compute_dtype(reduction_.dtype));
    const NodeId gap = apply(Op::Sub, {own[0], old[0]});
    const NodeId shift = apply(Op::Mul, {gap, apply(Op::Div, {own_count(), apply(Op::Add, {before, own_count()})})});
    const NodeId between = apply(Op::Mul, {apply(Op::Mul, {gap, shift}), before});
    return {apply(Op::Add, {old[0], shift}), apply(Op::Add, {apply(Op::Add, {old[1], own[1]}), between})};
  }

  // A tie goes to the earlier chunk, and so does the first NaN.
  Total keep_better(const Total& old, const Total& own, Op beats) {
    const NodeId first_nan = apply(Op::And, {apply(Op::IsNan, {own[0]}), apply(Op::Eq, {old[0], old[0]})});
    const NodeId wins = apply(Op::Or, {apply(beats, {own[0], old[0]}), first_nan});
    return {apply(Op::Where, {wins, own[0], old[0]}), apply(Op::Where, {wins, own[1], old[1]})};
  }

  Graph& graph_;
  const Node& reduction_;
  NodeId before_;
  NodeId terms_;
};

}  // namespace

std::vector<DType> total_dtypes(const Node& reduction, DType terms) {
  const DType own = compute_dtype(reduction.dtype);
  switch (reduction.reduction) {
    case Reduction::SquaredDeviation: return {own, own};
    case Reduction::ShiftedExpSum:
    case Reduction::ArgMax:
    case Reduction::ArgMin: return {compute_dtype(terms), own};
    default: return {own};
  }
}

std::optional<Scalar> empty_total(const Node& reduction) {
  switch (reduction.reduction) {
    case Reduction::Sum:
    case Reduction::ShiftedExpSum:
    case Reduction::SquaredDeviation: return Scalar{};
    case Reduction::Product: return scalar_of(1, compute_dtype(reduction.dtype));
    case Reduction::LogSumExp: return lowest(compute_dtype(reduction.dtype));
    default: return std::nullopt;
  }
}

Total extend_total(Graph& graph, const Node& reduction, const Total& old, NodeId terms_before, NodeId terms) {
  return Extender(graph, reduction, terms_before, terms).run(old);
}

}  // namespace postlude::exporting
