#include "sizes/evaluator.hpp"

#include "sizes/arithmetic.hpp"

namespace postlude::sizes {

Evaluator::Evaluator(const Guards& guards) {
  for (const Guard& guard : guards) require(guard);
}

Evaluator::Slot Evaluator::append(Opcode opcode, int x, int y) {
  steps_.push_back({opcode, length(constants_), x, y});
  constants_.push_back(0);
  return steps_.back().result;
}

Evaluator::Slot Evaluator::add(const Atom& atom) {
  if (const auto found = known_.find(atom.hash); found != known_.end()) return found->second;
  const std::vector<Slot> operands = add(atom.operands);
  Slot& slot = known_[atom.hash];
  switch (atom.kind) {
    case Atom::Kind::Symbol: return slot = append(Opcode::Number, atom.index);
    case Atom::Kind::Quotient: return slot = append(Opcode::Quotient, operands[0], operands[1]);
    case Atom::Kind::Least: return slot = append(Opcode::Least, operands[0], operands[1]);
    case Atom::Kind::Greatest: return slot = append(Opcode::Greatest, operands[0], operands[1]);
    case Atom::Kind::PowerOfTwo: return slot = append(Opcode::PowerOfTwo, operands[0]);
    case Atom::Kind::Choice: choices_.push_back({atom.chooser, operands}); break;
  }
  return slot = append(Opcode::Choice, length(choices_) - 1, atom.index);
}

Evaluator::Slot Evaluator::add(const Size& size) {
  const std::uint64_t hash = Polynomial::hash_of(size);
  if (const auto found = known_.find(hash); found != known_.end()) return found->second;
  if (size.is_constant()) {
    constants_.push_back(size.example());
    return known_[hash] = length(constants_) - 1;
  }
  std::optional<Slot> total;
  for (const Term& term : Polynomial::terms_of(size)) {
    std::optional<Slot> product;
    if (term.coefficient != 1 || term.factors.empty()) product = add(Size(term.coefficient));
    for (const auto& factor : term.factors) {
      const Slot next = add(*factor);
      product = product ? append(Opcode::Product, *product, next) : next;
    }
    total = total ? append(Opcode::Sum, *total, product.value()) : product;
  }
  return known_[hash] = total.value();
}

std::vector<Evaluator::Slot> Evaluator::add(const Sizes& sizes) {
  std::vector<Slot> slots;
  slots.reserve(sizes.size());
  for (const Size& size : sizes) slots.push_back(add(size));
  return slots;
}

void Evaluator::require(const Guard& guard) {
  append(Opcode::Require, add(guard.size), static_cast<int>(guard.relation));
}

void Evaluator::require_number(int index, const Size& size) {
  const Size own = symbol(index, size.example());
  require(identical(own, size) ? Guard{own - kLeastSymbol, Guard::Relation::NotNegative}
                               : Guard{own - size, Guard::Relation::Zero});
}

std::optional<Shape> Evaluator::run(std::span<const int64_t> numbers, Choices& choices) const {
  Shape values = constants_;
  for (const auto& [opcode, slot, x, y] : steps_) {
    int64_t& result = values[slot];
    switch (opcode) {
      case Opcode::Number: result = numbers[x]; break;
      case Opcode::Sum:
        if (__builtin_add_overflow(values[x], values[y], &result)) return std::nullopt;
        break;
      case Opcode::Product:
        if (__builtin_mul_overflow(values[x], values[y], &result)) return std::nullopt;
        break;
      case Opcode::Quotient:
        if (values[y] <= 0) return std::nullopt;
        result = floor_div(values[x], values[y]);
        break;
      case Opcode::Least: result = std::min(values[x], values[y]); break;
      case Opcode::Greatest: result = std::max(values[x], values[y]); break;
      case Opcode::PowerOfTwo: result = power_of_two_from(values[x]); break;
      case Opcode::Choice: {
        const auto [made, fresh] = choices.try_emplace(choices_[x].chooser->identity);
        if (fresh) {
          Shape inputs(choices_[x].inputs.size());
          std::ranges::transform(choices_[x].inputs, inputs.begin(), [&](Slot input) { return values[input]; });
          made->second = choices_[x].chooser->choose(inputs);
        }
        result = made->second.at(y);
        break;
      }
      case Opcode::Require:
        if (!Guard{{}, static_cast<Guard::Relation>(y)}.holds_for(values[x])) return std::nullopt;
    }
  }
  return values;
}

std::optional<Shape> Evaluator::run(std::span<const int64_t> numbers) const {
  Choices choices;
  return run(numbers, choices);
}

}  // namespace postlude::sizes
