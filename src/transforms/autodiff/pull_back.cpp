#include "transforms/autodiff/pull_back.hpp"

#include <cmath>

namespace postlude::transforms {
namespace {

using namespace ir;

bool is_number(Expr x) {
  while (x->kind == NodeKind::Broadcast || x->kind == NodeKind::Reshape || x->kind == NodeKind::Relabel ||
         x->kind == NodeKind::Cast)
    x = x.operand(0);
  const bool is_run_time_number =
      x->kind == NodeKind::Argument && x->shape.empty() && (x->dtype == DType::Float64 || x->dtype == DType::Int64);
  return is_run_time_number || x->kind == NodeKind::Constant;
}

// The operation table has the formulas.
std::vector<Expr> pointwise_gradients(const Expr& r, const Expr& g, const Conventions& conventions) {
  const auto operand = [&](int position) { return r.operand(std::min(position, length(r->operands) - 1)); };
  const Expr x = operand(0);
  const Expr y = operand(1);
  const auto tied = [&](const Expr& gradient, const Expr& bound) {
    const double share = conventions.share_at_bound(is_number(bound));
    return share == 0 ? gradient.like(0) : gradient * share;
  };
  switch (r->op) {
#define POSTLUDE_LIST(...) __VA_ARGS__
#define POSTLUDE_OPERATION(Id, name, arity, typing, real, integer, code, gradients) \
  case Op::Id:                                                                      \
    return {POSTLUDE_LIST gradients};
#include "postlude/detail/operations.def"  // NOLINT(bugprone-branch-clone)
#undef POSTLUDE_OPERATION
#undef POSTLUDE_LIST
  }
  return {};
}

Expr padded(const Expr& x, int dim, const Size& before, const Size& extent) {
  const auto zeros = [&](const Size& count) { return x.full(with_extents(x->shape, dim, {count}), 0); };
  return concatenate({zeros(before), x, zeros(extent - before - x->shape[dim])}, dim);
}

// Undoes a slice.
Expr among_zeros(const Expr& g, int dim, const Size& start, int64_t step, const Size& extent) {
  const Size count = g->shape[dim];
  if (step < 0) return among_zeros(g.slice(dim, count - 1, count, -1), dim, start + (count - 1) * step, -step, extent);
  if (step == 1) return padded(g, dim, start, extent);
  const Size first = start - start % step;
  const Expr rows = padded(g.reshape(with_extents(g->shape, dim, {count, 1})), dim + 1, start % step, step);
  const Expr spread = rows.reshape(with_extents(g->shape, dim, {count * step}));
  return padded(spread.slice(dim, 0, min(count * step, extent - first)), dim, first, extent);
}

Expr unpermuted(const Expr& g, const std::vector<int>& dims) {
  std::vector<int> inverse(dims.size());
  for (int dim = 0; dim < length(dims); ++dim) inverse[dims[dim]] = dim;
  if (g->kind == NodeKind::Permute && g->dims == dims) return g.operand(0);
  return {g.graph(), g.graph().permute(g.id(), inverse)};
}

// The terms as a shifted reduction takes them.
Expr shifted(const Expr& x, const std::vector<int>& dims) {
  const Expr peak = x.detach().reduce(Reduction::Max, dims);
  return x - where(eq(abs(peak), HUGE_VAL), 0, peak);
}

// Zeros, infinities and NaNs cannot be divided out of a product, so they are counted instead.
Expr product_of_others(const Expr& x, const std::vector<int>& dims) {
  const std::vector<std::pair<Expr, double>> kinds = {{eq(x, 0), 0}, {eq(abs(x), HUGE_VAL), HUGE_VAL}, {isnan(x), NAN}};
  const Expr factors = where(kinds[0].first | kinds[1].first | kinds[2].first, where(x < 0, -1, x.like(1)), x);
  Expr product = factors.reduce(Reduction::Product, dims) / factors;
  for (const auto& [flags, factor] : kinds) {
    const Expr counts = flags.relabel(DType::Int64);
    product = where(eq(counts.sum(dims) - counts, 0), product, product * factor);
  }
  return product;
}

Expr through_reduction(const Expr& node, int position, const Expr& g) {
  const Expr x = node.operand(0);
  const std::vector<int>& dims = node->dims;
  switch (node->reduction) {
    case Reduction::Sum: return g.broadcast(x->shape);
    case Reduction::Product: return g * product_of_others(x, dims);
    // A shard's part of a line may be all masked. It then has no weight, which must not become NaN.
    case Reduction::LogSumExp: return g * exp(x - where(eq(node, -HUGE_VAL) & eq(g, 0), 0, node));
    case Reduction::ShiftedExpSum: return g * exp(shifted(x, dims));
    case Reduction::ShiftedDot: return g * (position == 0 ? node.operand(1) : shifted(x, dims));
    case Reduction::ShiftedExpDot: {
      const Expr of_weights = g * exp(shifted(x, dims));
      return position == 0 ? of_weights * node.operand(1) : of_weights;
    }
    case Reduction::ShiftedExpMoment: {
      const Expr gap = shifted(x, dims);
      const Expr finite_gap = where(eq(gap, -HUGE_VAL) & eq(node.operand(1), 0), 0, gap);
      return g * exp(gap) * (position == 0 ? node.operand(1) * (finite_gap + 1) : finite_gap);
    }
    case Reduction::ShiftedCrossMoment: {
      const Expr of_weights = g * exp(shifted(x, dims));
      const Expr factor = position == 1 ? of_weights : of_weights * node.operand(1);
      return position == 2 ? factor : factor * shifted(node.operand(2), dims);
    }
    case Reduction::SquaredDeviation:
      return 2 * g * (x - x.sum(dims) / x.size(x.count() / node.count()).relabel(x->dtype));
    default: {
      const Expr wins = winners_of(node);
      return where(wins, g / wins.relabel(x->dtype).sum(dims), 0);
    }
  }
}

// A few indices on each line are compared with every position, which fuses into the kernels on both sides.
Expr through_gather(const Expr& node, const Expr& g) {
  constexpr int kFewIndices = 8;
  const int dim = node->dims[0];
  const Expr x = node.operand(0);
  const Expr indices = node.operand(1);
  const Size& count = node->shape[dim];
  const bool is_spread = indices->kind == NodeKind::Broadcast;
  if (node->is_single_gather() || (!is_spread && count.is_constant() && count <= kFewIndices)) {
    const auto term = [&](int64_t i) {
      return where(eq(x.positions(dim), indices.slice(dim, i, 1)), g.slice(dim, i, 1), 0);
    };
    Expr sum = term(0);
    for (int64_t i = 1; i < count.value(); ++i) sum = sum + term(i);
    return sum;
  }
  const Expr compact = is_spread ? indices.operand(0) : indices;
  const Expr lines = compact.broadcast(with_extents(compact->shape, dim, {count}));
  return {x.graph(), x.graph().scatter(g.id(), dim, lines.id(), x->shape[dim])};
}

Expr through_scatter(const Expr& node, const Expr& g) {
  const int dim = node->dims[0];
  const Expr indices = node.operand(1);
  const Expr clamped = minimum(maximum(indices, 0), indices.size(node->shape[dim] - 1));
  const NodeId found = g.graph().gather(g.id(), dim, clamped.broadcast(node.operand(0)->shape).id());
  // With a plain constant for a fill, the rows are still seen as gathered, and a product loads them so.
  const NodeId zeros = g.graph().constant({}, g->dtype, node.operand(0)->shape);
  return where(eq(clamped, indices), {g.graph(), found}, {g.graph(), zeros});
}

}  // namespace

Expr pull_back(const Expr& node, int position, const Expr& g, const Conventions& conventions) {
  const Expr x = node.operand(position);
  switch (node->kind) {
    case NodeKind::Pointwise: return x.like(pointwise_gradients(node, g, conventions).at(position));
    case NodeKind::Reshape: return g.reshape(x->shape);
    case NodeKind::Permute: return unpermuted(g, node->dims);
    case NodeKind::Broadcast: return g.sum_to(x->shape);
    case NodeKind::Slice: return among_zeros(g, node->dims[0], node->start, node->step, x->shape[node->dims[0]]);
    case NodeKind::Concatenate: {
      const int dim = node->dims[0];
      Size start = 0;
      for (int earlier = 0; earlier < position; ++earlier) start += node.operand(earlier)->shape[dim];
      return g.slice(dim, start, x->shape[dim]);
    }
    case NodeKind::Gather: return through_gather(node, g);
    case NodeKind::Scatter: return through_scatter(node, g);
    case NodeKind::Reduce: return through_reduction(node, position, g.relabel(x->dtype));
    default: return g.relabel(x->dtype);
  }
}

// Another kernel may round the terms differently, so equality alone could find no winner.
Expr winners_of(const Expr& extreme) {
  const Expr x = extreme.operand(0);
  const Expr first =
      x.reduce(extreme->reduction == Reduction::Max ? Reduction::ArgMax : Reduction::ArgMin, extreme->dims);
  Expr position = first.full({}, 0);
  Size stride = x.count() / max(extreme.count(), 1);
  for (const int dim : extreme->dims) {
    stride /= max(x->shape[dim], 1);
    position = position + x.positions(dim) * x.size(stride);
  }
  return eq(x, extreme) | eq(first, position);
}

}  // namespace postlude::transforms
