#include "lowering/combiners.hpp"

#include <limits>

namespace postlude::lowering {

using namespace ir;

bool needs_positions(Reduction reduction) { return reduction == Reduction::ArgMax || reduction == Reduction::ArgMin; }

DType position_type(int64_t count) {
  return count < std::numeric_limits<std::int32_t>::max() ? DType::Int32 : DType::Int64;
}

std::vector<DType> summary_types(Reduction reduction, DType values, DType positions, DType result) {
  if (needs_positions(reduction)) return {values, positions};
  return std::vector<DType>(reduction == Reduction::SquaredDeviation ? 3 : 1, result);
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

ValueId Combiner::square_of_difference(ValueId x, ValueId y) {
  const ValueId difference = program_.apply(Op::Sub, {x, y});
  return program_.apply(Op::Mul, {difference, difference});
}

Summary Combiner::summarise(Reduction reduction, const std::vector<Term>& terms, std::optional<int64_t> count) {
  Program& p = program_;
  const DType type = p[terms[0].value].type;
  const auto plain = [&](Op op) { return reduce(op, terms, [](Term term) { return term.value; }); };
  switch (reduction) {
    case Reduction::Sum: return {plain(Op::Add)};
    case Reduction::Product: return {plain(Op::Mul)};
    case Reduction::Max: return {plain(Op::Maximum)};
    case Reduction::Min: return {plain(Op::Minimum)};
    case Reduction::LogSumExp: {
      // A finite shift keeps a span of -inf, or one with +inf in it, from giving inf - inf.
      const double largest =
          type == DType::Float64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
      const ValueId floored = p.apply(Op::Maximum, {plain(Op::Maximum), p.number(-largest, type)});
      const ValueId shift = p.apply(Op::Minimum, {floored, p.number(largest, type)});
      const ValueId total = reduce(Op::Add, terms, [&](Term term) {
        return p.convert(p.apply(Op::Exp, {p.apply(Op::Sub, {term.value, shift})}), result_);
      });
      // The peak's own term is 1, and what the others add to it may be tiny.
      const ValueId others = p.convert(p.apply(Op::Sub, {total, p.number(1, result_)}), type);
      return {p.apply(Op::Add, {p.convert(shift, result_), p.convert(p.apply(Op::Log1p, {others}), result_)})};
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
      const DType positions = p[terms[0].position].type;
      const auto candidate = [&](Term term) {
        ValueId wins = p.apply(Op::Eq, {term.value, best});
        if (is_floating(type)) wins = p.apply(Op::Or, {wins, p.apply(Op::IsNan, {term.value})});
        return p.apply(Op::Where, {wins, term.position, p.constant(highest(positions), positions)});
      };
      return {best, reduce(Op::Minimum, terms, candidate)};
    }
  }
  return {};
}

Summary Combiner::merge(Reduction reduction, const Summary& partial) {
  if (reduction != Reduction::SquaredDeviation) return summarise(reduction, {{partial.front(), partial.back()}});
  Program& p = program_;
  const ValueId weight = reduce(Op::Add, partial[0]);
  const ValueId mean = p.apply(Op::Div, {reduce(Op::Add, p.apply(Op::Mul, {partial[0], partial[1]})), weight});
  // The weight goes in before the square, which could overflow for a slot that holds nothing.
  const ValueId gap = p.apply(Op::Sub, {partial[1], mean});
  const ValueId between = p.apply(Op::Mul, {p.apply(Op::Mul, {partial[0], gap}), gap});
  return {weight, mean, reduce(Op::Add, p.apply(Op::Add, {partial[2], between}))};
}

}  // namespace postlude::lowering
