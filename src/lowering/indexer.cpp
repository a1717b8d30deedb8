#include "lowering/indexer.hpp"

#include <bit>

namespace postlude::lowering {

using namespace ir;

Index Indexer::sweep(const Size& extent) {
  return extent == 1 ? Index{} : Index{Affine::of(program_.add_axis(extent))};
}

Affine Indexer::resolve(const Affine& affine) const {
  if (splits_.empty()) return affine;
  return affine.substitute([&](Axis axis) {
    const auto split = splits_.find(axis);
    return split == splits_.end() ? Affine::of(axis) : resolve(split->second);
  });
}

Point Indexer::resolve(Point point) const {
  for (Index& index : point) index.affine = resolve(index.affine);
  return point;
}

Axes Indexer::axes_of(const Point& point) const {
  Axes axes;
  for (const Index& index : point) {
    axes = std::move(axes) | resolve(index.affine).axes();
    if (!index.computed) continue;
    for (const Axis axis : program_.variance(*index.computed))
      axes = std::move(axes) | resolve(Affine::of(axis)).axes();
  }
  return axes;
}

std::pair<Size, Size> Indexer::range(const Affine& affine) const {
  Size low = affine.constant;
  Size high = affine.constant;
  for (const auto& [axis, coefficient] : affine.terms)
    (coefficient < 0 ? low : high) += coefficient * (program_.extents[axis] - 1);
  return {low, high};
}

ValueId Indexer::value_of(const Index& index) {
  if (index.computed && index.affine == Affine{}) return *index.computed;
  const ValueId affine = program_.iota(index.affine);
  return index.computed ? program_.apply(Op::Add, {affine, *index.computed}) : affine;
}

Index Indexer::scaled(const Index& index, const Size& factor, const Size& offset) {
  Index result{index.affine * factor + Affine{offset}};
  if (index.computed && factor != 0) {
    result.computed = factor == 1 ? *index.computed : program_.apply(Op::Mul, {*index.computed, program_.size(factor)});
  }
  return result;
}

Index Indexer::dot(const Point& point, const Sizes& strides) {
  Index total;
  for (int dim = 0; dim < length(point); ++dim) {
    const Index term = scaled(point[dim], strides[dim]);
    total.affine = total.affine + term.affine;
    if (term.computed)
      total.computed = total.computed ? program_.apply(Op::Add, {*total.computed, *term.computed}) : *term.computed;
  }
  return total;
}

std::optional<std::pair<Index, Index>> Indexer::divide_affine(const Affine& affine, const Size& divisor) const {
  Affine quotient;
  Affine remainder{affine.constant};
  for (const auto& [axis, coefficient] : affine.terms) {
    if (coefficient % divisor == 0) {
      quotient.terms[axis] = coefficient / divisor;
    } else {
      remainder.terms[axis] = coefficient;
    }
  }
  const auto [low, high] = range(remainder);
  quotient.constant = floor_div(low, divisor);
  if (floor_div(high, divisor) != quotient.constant) return std::nullopt;
  remainder.constant -= quotient.constant * divisor;
  return std::pair{Index{quotient}, Index{remainder}};
}

void Indexer::split_axes(const Affine& affine, const Size& divisor) {
  for (const auto& [axis, coefficient] : affine.terms) {
    const Size extent = program_.extents[axis];
    const Size inner = divisor / abs(coefficient);
    if (divisor % coefficient != 0 || inner == 1 || inner >= extent) continue;
    if (kind_ == Splits::Even && extent % inner != 0) continue;
    const Axis outer_axis = program_.add_axis(kind_ == Splits::Even ? extent / inner : ceil_div(extent, inner));
    splits_[axis] = Affine::of(outer_axis, inner) + Affine::of(program_.add_axis(inner));
  }
}

std::pair<Index, Index> Indexer::divide(const Index& index, const Size& divisor, const std::optional<Size>& bound) {
  if (divisor == 1) return {index, {}};
  if (!index.computed) {
    if (auto exact = divide_affine(resolve(index.affine), divisor)) return *exact;
    split_axes(resolve(index.affine), divisor);
    if (auto exact = divide_affine(resolve(index.affine), divisor)) return *exact;
  }
  const std::vector operands = {value_of(index), program_.size(divisor)};
  constexpr int kIndexBits = 31;
  if (multiplies_ && divisor.is_constant() && bound && *bound <= int64_t{1} << kIndexBits) {
    // The reciprocal is rounded up to 32 bits. Its error then never reaches a 31-bit index's quotient.
    const int shift = kIndexBits + static_cast<int>(std::bit_width(static_cast<std::uint64_t>(divisor.value() - 1)));
    const ValueId reciprocal = program_.size(ceil_div(int64_t{1} << shift, divisor.value()));
    const ValueId quotient =
        program_.apply(Op::ShiftRight, {program_.apply(Op::Mul, {operands[0], reciprocal}), program_.size(shift)});
    return {{{}, quotient},
            {{}, program_.apply(Op::Sub, {operands[0], program_.apply(Op::Mul, {quotient, operands[1]})})}};
  }
  return {{{}, program_.apply(Op::TruncDivide, operands)}, {{}, program_.apply(Op::Fmod, operands)}};
}

Index Indexer::clamped(const Index& index, const Size& extent) {
  if (extent == 1) return {};
  const ValueId raised = program_.apply(Op::Maximum, {value_of(index), program_.number(0, DType::Int64)});
  return {{}, program_.apply(Op::Minimum, {raised, program_.size(extent - 1)})};
}

// Runs of dimensions with equal products are taken one by one, so that trouble in one leaves the others affine.
Point Indexer::before_reshape(const Point& point, const Sizes& shape, const Sizes& source) {
  Point result(source.size());
  for (int dim = length(shape), source_dim = length(source); dim > 0 && source_dim > 0;) {
    const int source_end = source_dim;
    Sizes strides(shape.size());
    Size count = 1;
    Size source_count = source[--source_dim];
    while (count != source_count) {
      if (count < source_count) {
        strides[--dim] = count;
        count *= shape[dim];
      } else {
        source_count *= source[--source_dim];
      }
    }
    Index flat = dot(point, strides);
    for (int inner = source_end - 1; inner > source_dim; --inner)
      std::tie(flat, result[inner]) = divide(flat, source[inner], count);
    result[source_dim] = flat;
  }
  return result;
}

Sizes steps_of(const Program& program, ValueId offset) {
  const Instruction& instruction = program[offset];
  const auto is = [&](Op op) { return instruction.opcode == Opcode::Apply && instruction.op == op; };
  if (instruction.opcode == Opcode::Size) return {instruction.index.constant};
  if (instruction.opcode == Opcode::Constant) return {instruction.value.integer()};
  if (is(Op::Mul) && program[instruction.operands[1]].opcode == Opcode::Size)
    return steps_of(program, instruction.operands[1]);
  if (!is(Op::Add)) return {1};
  Sizes steps = steps_of(program, instruction.operands[0]);
  for (const Size& step : steps_of(program, instruction.operands[1])) steps.push_back(step);
  return steps;
}

}  // namespace postlude::lowering
