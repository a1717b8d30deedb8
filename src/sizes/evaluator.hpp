#pragma once

#include <map>

#include "sizes/guards.hpp"

namespace postlude::sizes {

/// The choices that have been made for one call's numbers.
using Choices = std::map<std::uint64_t, Shape>;

/// Formulas and guards as straight-line code, so that a new size costs little. Each value has a slot.
class Evaluator {
 public:
  using Slot = int;

  Evaluator() = default;
  explicit Evaluator(const Guards& guards);

  Slot add(const Size& size);
  std::vector<Slot> add(const Sizes& sizes);
  void require(const Guard& guard);
  /// Requires the call's number `index` to be `size`.
  void require_number(int index, const Size& size);

  /// Every slot's value, unless a guard fails or a value overflows.
  std::optional<Shape> run(std::span<const int64_t> numbers, Choices& choices) const;
  std::optional<Shape> run(std::span<const int64_t> numbers) const;

 private:
  enum class Opcode : std::uint8_t { Number, Sum, Product, Quotient, Least, Greatest, PowerOfTwo, Choice, Require };

  struct Step {
    Opcode opcode;
    Slot result;
    int x;  // a slot, or the index of a number or of a choice
    int y;  // a slot, the index of a choice's result, or a guard's relation
  };
  struct Choice {
    std::shared_ptr<const Chooser> chooser;
    std::vector<Slot> inputs;
  };

  Slot add(const Atom& atom);
  Slot append(Opcode opcode, int x, int y = 0);

  std::vector<Step> steps_;
  std::vector<Choice> choices_;
  Shape constants_;  // what the slots start with
  std::map<std::uint64_t, Slot> known_;
};

}  // namespace postlude::sizes
