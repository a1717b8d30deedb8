#pragma once

#include <map>

#include "sizes/guards.hpp"

namespace postlude::sizes {

/// Rewrites formulas, with each symbol replaced. A choice cannot be rewritten.
class Substitution {
 public:
  explicit Substitution(std::function<Size(int index, int64_t example)> replacement)
      : replacement_(std::move(replacement)) {}

  /// Keeps every symbol, and gives it its example from another call's `numbers`.
  static Substitution with_examples(Shape numbers);
  /// Makes every symbol the constant that it is in `numbers`.
  static Substitution with_constants(Shape numbers);
  /// Makes every symbol the constant that its example is.
  static Substitution of_examples();

  Size operator()(const Size& size);
  Sizes operator()(Sizes sizes);

 private:
  Size rewritten(const Atom& atom);

  std::function<Size(int, int64_t)> replacement_;
  std::map<std::uint64_t, Size> known_;
};

/// Eliminates the symbols that guards fix, or equate with a formula in the others, such as the rows of a residual. It
/// keeps the earliest symbols, and rewrites `guards` in terms of those.
Substitution solve(Guards& guards);

/// The guards that say that a polynomial in the symbols alone is zero.
Guards plain_equalities(Guards guards);

/// Adds the index of each symbol in a formula.
void add_symbols(const Size& size, std::set<int>& symbols);

}  // namespace postlude::sizes
