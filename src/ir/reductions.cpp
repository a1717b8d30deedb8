#include "ir/reductions.hpp"

#include <limits>

namespace postlude::ir {

bool needs_positions(Reduction reduction) { return reduction == Reduction::ArgMax || reduction == Reduction::ArgMin; }

bool needs_companions(Reduction reduction) { return needs_positions(reduction) || has_weights(reduction); }

DType position_type(const Size& count) {
  return count < std::numeric_limits<std::int32_t>::max() ? DType::Int32 : DType::Int64;
}

std::vector<DType> summary_types(Reduction reduction, DType values, DType positions, DType result) {
  switch (reduction) {
    case Reduction::ArgMax:
    case Reduction::ArgMin: return {values, positions};
    case Reduction::ShiftedExpSum:
    case Reduction::ShiftedExpDot: return {values, result};  // the peak first
    case Reduction::ShiftedDot:
    case Reduction::ShiftedExpMoment: return {values, result, result};            // the peak and the total weight first
    case Reduction::ShiftedCrossMoment: return {values, result, values, result};  // the same, and then the peak of y
    case Reduction::SquaredDeviation: return {result, result, result};            // the count and the mean first
    default: return {result};
  }
}

Summary summary_nodes(Graph& graph, NodeId reduction) {
  const Node& node = graph[reduction];
  const NodeId terms = node.operands[0];
  const auto extreme = [&](Reduction which) { return graph.reduce(which, graph.detach(terms), node.dims); };
  switch (node.reduction) {
    case Reduction::ArgMin: return {extreme(Reduction::Min), reduction};
    case Reduction::ArgMax:
    case Reduction::ShiftedExpSum:
    case Reduction::ShiftedExpDot: return {extreme(Reduction::Max), reduction};
    case Reduction::ShiftedDot: {
      const NodeId weights = graph.relabel(node.operands[1], node.dtype);
      return {extreme(Reduction::Max), graph.reduce(Reduction::Sum, weights, node.dims), reduction};
    }
    case Reduction::ShiftedExpMoment: {
      Node mass = node;
      mass.reduction = Reduction::ShiftedExpDot;
      return {extreme(Reduction::Max), graph.add(std::move(mass)), reduction};
    }
    case Reduction::ShiftedCrossMoment: {
      Node mass = node;
      mass.reduction = Reduction::ShiftedExpDot;
      mass.operands.pop_back();
      return {extreme(Reduction::Max), graph.add(std::move(mass)),
              graph.reduce(Reduction::Max, graph.detach(node.operands[2]), node.dims), reduction};
    }
    case Reduction::SquaredDeviation: {
      const Size span = element_count(graph[terms].shape) / element_count(node.shape);
      const NodeId count = graph.broadcast(graph.relabel(graph.size(span), node.dtype), node.shape);
      return {count, graph.pointwise(Op::Div, {graph.reduce(Reduction::Sum, terms, node.dims), count}), reduction};
    }
    default: return {reduction};
  }
}

Scalar empty_reduction(const Node& reduction) {
  switch (reduction.reduction) {
    case Reduction::Product: return scalar_of(1, reduction.dtype);
    case Reduction::Max:
    case Reduction::LogSumExp: return lowest(reduction.dtype);
    case Reduction::Min: return highest(reduction.dtype);
    default: return {};
  }
}

int Combiner::reduce(Op op, const std::vector<Term>& terms, const std::function<int(Term)>& map) {
  int combined = map(terms[0]);
  for (int i = 1; i < length(terms); ++i) combined = algebra_.apply(op, {combined, map(terms[i])});
  return reduce(op, combined);
}

// A finite shift keeps a span of -inf, or one with +inf in it, from giving inf - inf.
int Combiner::shift_for(int peak) {
  Algebra& p = algebra_;
  const DType type = p.type_of(peak);
  const int is_infinite = p.apply(Op::Eq, {p.apply(Op::Abs, {peak}), p.constant(highest(type), type)});
  return p.apply(Op::Where, {is_infinite, number(0, type), peak});
}

int Combiner::square_of_difference(int x, int y) {
  const int difference = algebra_.apply(Op::Sub, {x, y});
  return algebra_.apply(Op::Mul, {difference, difference});
}

Summary Combiner::summarise(Reduction reduction, const std::vector<Term>& terms, const std::optional<Size>& count) {
  Algebra& p = algebra_;
  const DType type = p.type_of(terms[0].value);
  const auto plain = [&](Op op) { return reduce(op, terms, [](Term term) { return term.value; }); };
  const auto shifted = [&](int x, int peak) { return p.apply(Op::Sub, {x, shift_for(peak)}); };
  const auto total = [&](const std::function<int(Term)>& map) { return reduce(Op::Add, terms, map); };
  // Factors are widened before they are multiplied, so that sums which later cancel have lost nothing.
  const auto weight_of = [&](Term term) { return p.convert(term.companion, result_); };
  const auto gap_of = [&](Term term, int peak) { return p.convert(shifted(term.value, peak), result_); };
  const auto exp_of = [&](Term term, int peak) {
    return p.convert(p.apply(Op::Exp, {shifted(term.value, peak)}), result_);
  };
  const auto mass_of = [&](Term term, int peak) { return p.apply(Op::Mul, {exp_of(term, peak), weight_of(term)}); };
  switch (reduction) {
    case Reduction::Sum: return {plain(Op::Add)};
    case Reduction::Product: return {plain(Op::Mul)};
    case Reduction::Max: return {plain(Op::Maximum)};
    case Reduction::Min: return {plain(Op::Minimum)};
    case Reduction::LogSumExp: {
      const Summary pair = summarise(Reduction::ShiftedExpSum, terms);
      return {p.apply(Op::Add, {pair[0], p.apply(Op::Log, {pair[1]})})};
    }
    case Reduction::ShiftedExpSum: {
      const int peak = plain(Op::Maximum);
      return {peak, total([&](Term term) { return exp_of(term, peak); })};
    }
    case Reduction::ShiftedDot: {
      const int peak = plain(Op::Maximum);
      const auto product = [&](Term term) { return p.apply(Op::Mul, {gap_of(term, peak), weight_of(term)}); };
      return {peak, total(weight_of), total(product)};
    }
    case Reduction::ShiftedExpDot: {
      const int peak = plain(Op::Maximum);
      return {peak, total([&](Term term) { return mass_of(term, peak); })};
    }
    case Reduction::ShiftedExpMoment: {
      const Summary dot = summarise(Reduction::ShiftedExpDot, terms);
      const auto moment = [&](Term term) {
        const int is_left_out = p.apply(Op::Eq, {term.companion, number(0, type)});
        const int gap = p.apply(Op::Where, {is_left_out, number(0, type), shifted(term.value, dot[0])});
        return p.apply(Op::Mul, {mass_of(term, dot[0]), p.convert(gap, result_)});
      };
      return {dot[0], dot[1], total(moment)};
    }
    case Reduction::ShiftedCrossMoment: {
      const Summary dot = summarise(Reduction::ShiftedExpDot, terms);
      const int peak = reduce(Op::Maximum, terms, [](Term term) { return term.other; });
      const auto moment = [&](Term term) {
        return p.apply(Op::Mul, {mass_of(term, dot[0]), gap_of({term.other}, peak)});
      };
      return {dot[0], dot[1], peak, total(moment)};
    }
    case Reduction::SquaredDeviation: {
      const int weight = count ? p.convert(p.size(*count), type) : reduce(Op::Add, number(length(terms), type));
      // A warp's rows may all be padding.
      const int divisor = count ? weight : p.apply(Op::Maximum, {weight, number(1, type)});
      const int mean = p.apply(Op::Div, {plain(Op::Add), divisor});
      return {weight, mean, reduce(Op::Add, terms, [&](Term term) { return square_of_difference(term.value, mean); })};
    }
    case Reduction::ArgMax:
    case Reduction::ArgMin: {
      const int best = plain(reduction == Reduction::ArgMax ? Op::Maximum : Op::Minimum);
      const DType positions = p.type_of(terms[0].companion);
      const auto candidate = [&](Term term) {
        int wins = p.apply(Op::Eq, {term.value, best});
        if (is_floating(type)) wins = p.apply(Op::Or, {wins, p.apply(Op::IsNan, {term.value})});
        return p.apply(Op::Where, {wins, term.companion, p.constant(highest(positions), positions)});
      };
      return {best, reduce(Op::Minimum, terms, candidate)};
    }
  }
  return {};
}

Summary Combiner::merge(Reduction reduction, const Summary& partial) {
  Algebra& p = algebra_;
  const auto rescaled = [&](int sum, int peak) {
    const int scale = p.apply(Op::Exp, {p.apply(Op::Sub, {partial[0], shift_for(peak)})});
    return p.apply(Op::Mul, {sum, p.convert(scale, result_)});
  };
  // A sum of weights times (x - shift), as it would be with the shift of `peak`. `own` is where its own peak is.
  const auto moved = [&](int sum, int weight, int peak, int own = 0) {
    const int gap =
        p.apply(Op::Sub, {p.convert(shift_for(partial[own]), result_), p.convert(shift_for(peak), result_)});
    return p.apply(Op::Add, {sum, p.apply(Op::Mul, {weight, gap})});
  };
  switch (reduction) {
    case Reduction::ShiftedExpSum:
    case Reduction::ShiftedExpDot: {
      const int peak = reduce(Op::Maximum, partial[0]);
      return {peak, reduce(Op::Add, rescaled(partial[1], peak))};
    }
    case Reduction::ShiftedExpMoment: {
      // The scale goes in before the gap, whose product with the weight could overflow for a masked part.
      const int peak = reduce(Op::Maximum, partial[0]);
      const int weight = rescaled(partial[1], peak);
      return {peak, reduce(Op::Add, weight), reduce(Op::Add, moved(rescaled(partial[2], peak), weight, peak))};
    }
    case Reduction::ShiftedCrossMoment: {
      const int peak = reduce(Op::Maximum, partial[0]);
      const int other = reduce(Op::Maximum, partial[kOtherPeak]);
      const int weight = rescaled(partial[1], peak);
      return {peak, reduce(Op::Add, weight), other,
              reduce(Op::Add, moved(rescaled(partial[3], peak), weight, other, kOtherPeak))};
    }
    case Reduction::ShiftedDot: {
      const int peak = reduce(Op::Maximum, partial[0]);
      return {peak, reduce(Op::Add, partial[1]), reduce(Op::Add, moved(partial[2], partial[1], peak))};
    }
    case Reduction::SquaredDeviation: {
      const int weight = reduce(Op::Add, partial[0]);
      const int mean = p.apply(Op::Div, {reduce(Op::Add, p.apply(Op::Mul, {partial[0], partial[1]})), weight});
      // The weight goes in before the square, which could overflow for a slot that holds nothing.
      const int gap = p.apply(Op::Sub, {partial[1], mean});
      const int between = p.apply(Op::Mul, {p.apply(Op::Mul, {partial[0], gap}), gap});
      return {weight, mean, reduce(Op::Add, p.apply(Op::Add, {partial[2], between}))};
    }
    default: return summarise(reduction, {{partial.front(), partial.back()}});
  }
}

}  // namespace postlude::ir
