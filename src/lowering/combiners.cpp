#include "lowering/combiners.hpp"

#include <limits>

namespace postlude::lowering {

using namespace ir;

bool needs_positions(Reduction reduction) { return reduction == Reduction::ArgMax || reduction == Reduction::ArgMin; }

bool needs_companions(Reduction reduction) { return needs_positions(reduction) || reduction == Reduction::ShiftedDot; }

DType position_type(int64_t count) {
  return count < std::numeric_limits<std::int32_t>::max() ? DType::Int32 : DType::Int64;
}

std::vector<DType> summary_types(Reduction reduction, DType values, DType positions, DType result) {
  switch (reduction) {
    case Reduction::ArgMax:
    case Reduction::ArgMin: return {values, positions};
    case Reduction::ShiftedExpSum: return {values, result};             // the peak first
    case Reduction::ShiftedDot:                                         // the peak and the total weight first
    case Reduction::SquaredDeviation: return {result, result, result};  // the count and the mean first
    default: return {result};
  }
}

ValueId Combiner::reduce(Op op, ValueId value) {
  const DType type = program_[value].type;
  const DType total = long_sums_ && op == Op::Add && is_floating(type) && !over_.empty() ? DType::Float64 : type;
  return program_.convert(program_.reduce(op, program_.convert(value, total), over_), type);
}

ValueId Combiner::reduce(Op op, const std::vector<Term>& terms, const std::function<ValueId(Term)>& map) {
  ValueId combined = map(terms[0]);
  for (int i = 1; i < length(terms); ++i) combined = program_.apply(op, {combined, map(terms[i])});
  return reduce(op, combined);
}

// A finite shift keeps a span of -inf, or one with +inf in it, from giving inf - inf.
ValueId Combiner::shift_for(ValueId peak) {
  Program& p = program_;
  const DType type = p[peak].type;
  const ValueId is_infinite = p.apply(Op::Eq, {p.apply(Op::Abs, {peak}), p.constant(highest(type), type)});
  return p.apply(Op::Where, {is_infinite, p.number(0, type), peak});
}

ValueId Combiner::square_of_difference(ValueId x, ValueId y) {
  const ValueId difference = program_.apply(Op::Sub, {x, y});
  return program_.apply(Op::Mul, {difference, difference});
}

Summary Combiner::summarise(Reduction reduction, const std::vector<Term>& terms, std::optional<int64_t> count) {
  Program& p = program_;
  const DType type = p[terms[0].value].type;
  const auto plain = [&](Op op) { return reduce(op, terms, [](Term term) { return term.value; }); };
  const auto shifted = [&](ValueId x, ValueId peak) { return p.apply(Op::Sub, {x, shift_for(peak)}); };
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
      const ValueId peak = plain(Op::Maximum);
      const auto weight = [&](Term term) { return p.convert(p.apply(Op::Exp, {shifted(term.value, peak)}), result_); };
      return {peak, reduce(Op::Add, terms, weight)};
    }
    case Reduction::ShiftedDot: {
      const ValueId peak = plain(Op::Maximum);
      const auto product = [&](Term term) { return p.apply(Op::Mul, {shifted(term.value, peak), term.companion}); };
      return {peak, reduce(Op::Add, terms, [](Term term) { return term.companion; }), reduce(Op::Add, terms, product)};
    }
    case Reduction::SquaredDeviation: {
      const ValueId weight = count ? p.convert(p.size(*count), type) : reduce(Op::Add, p.number(length(terms), type));
      // A warp's rows may all be padding.
      const ValueId divisor = count ? weight : p.apply(Op::Maximum, {weight, p.number(1, type)});
      const ValueId mean = p.apply(Op::Div, {plain(Op::Add), divisor});
      return {weight, mean, reduce(Op::Add, terms, [&](Term term) { return square_of_difference(term.value, mean); })};
    }
    case Reduction::ArgMax:
    case Reduction::ArgMin: {
      const ValueId best = plain(reduction == Reduction::ArgMax ? Op::Maximum : Op::Minimum);
      const DType positions = p[terms[0].companion].type;
      const auto candidate = [&](Term term) {
        ValueId wins = p.apply(Op::Eq, {term.value, best});
        if (is_floating(type)) wins = p.apply(Op::Or, {wins, p.apply(Op::IsNan, {term.value})});
        return p.apply(Op::Where, {wins, term.companion, p.constant(highest(positions), positions)});
      };
      return {best, reduce(Op::Minimum, terms, candidate)};
    }
  }
  return {};
}

Summary Combiner::merge(Reduction reduction, const Summary& partial) {
  Program& p = program_;
  switch (reduction) {
    case Reduction::ShiftedExpSum: {
      const ValueId peak = reduce(Op::Maximum, partial[0]);
      const ValueId scale = p.apply(Op::Exp, {p.apply(Op::Sub, {partial[0], shift_for(peak)})});
      return {peak, reduce(Op::Add, p.apply(Op::Mul, {partial[1], p.convert(scale, result_)}))};
    }
    case Reduction::ShiftedDot: {
      const ValueId peak = reduce(Op::Maximum, partial[0]);
      const ValueId gap = p.apply(Op::Sub, {shift_for(partial[0]), shift_for(peak)});
      const ValueId moved = p.apply(Op::Add, {partial[2], p.apply(Op::Mul, {partial[1], gap})});
      return {peak, reduce(Op::Add, partial[1]), reduce(Op::Add, moved)};
    }
    case Reduction::SquaredDeviation: {
      const ValueId weight = reduce(Op::Add, partial[0]);
      const ValueId mean = p.apply(Op::Div, {reduce(Op::Add, p.apply(Op::Mul, {partial[0], partial[1]})), weight});
      // The weight goes in before the square, which could overflow for a slot that holds nothing.
      const ValueId gap = p.apply(Op::Sub, {partial[1], mean});
      const ValueId between = p.apply(Op::Mul, {p.apply(Op::Mul, {partial[0], gap}), gap});
      return {weight, mean, reduce(Op::Add, p.apply(Op::Add, {partial[2], between}))};
    }
    default: return summarise(reduction, {{partial.front(), partial.back()}});
  }
}

}  // namespace postlude::lowering
