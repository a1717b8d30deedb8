#include "sizes/arithmetic.hpp"

#include <numeric>
#include <ostream>

#include "sizes/polynomial.hpp"

namespace postlude {

using namespace sizes;

namespace {

// `x` has no term that `divisor` divides.
Size divided_by_number(const Size& x, int64_t divisor) {
  std::vector<Term> terms = Polynomial::terms_of(x);
  int64_t common = divisor;
  for (const Term& term : terms) common = term.factors.empty() ? common : std::gcd(common, term.coefficient);
  for (Term& term : terms) term.coefficient = floor_div(term.coefficient, common);
  divisor /= common;
  // Whole multiples leave the constant term, so that quotients which differ by a constant share an atom.
  const int64_t whole = terms.back().factors.empty() ? floor_div(terms.back().coefficient, divisor) : 0;
  const Size rest = Polynomial::sum(std::move(terms)) - whole * divisor;
  const std::optional<int64_t> least = lower_bound(rest);
  return whole + Polynomial::of({.kind = Atom::Kind::Quotient,
                                 .operands = {rest, divisor},
                                 .example = floor_div(rest.example(), divisor),
                                 .lower_bound = least ? std::optional(floor_div(*least, divisor)) : std::nullopt});
}

Size extreme(Atom::Kind kind, const Size& x, const Size& y) {
  const bool is_least = kind == Atom::Kind::Least;
  if (is_at_least(x - y, 0)) return is_least ? y : x;
  if (is_at_least(y - x, 0)) return is_least ? x : y;
  const auto pick = [&](auto first, auto second) {
    return is_least ? std::min(first, second) : std::max(first, second);
  };
  const bool in_order = Polynomial::hash_of(x) < Polynomial::hash_of(y);
  return Polynomial::of({.kind = kind,
                         .operands = in_order ? Sizes{x, y} : Sizes{y, x},
                         .example = pick(x.example(), y.example()),
                         .lower_bound = pick(lower_bound(x), lower_bound(y))});
}

}  // namespace

Size symbol(int index, int64_t example) {
  return Polynomial::of({.kind = Atom::Kind::Symbol, .index = index, .example = example, .lower_bound = kLeastSymbol});
}

Size floor_div(const Size& x, const Size& y) {
  if (y == 0) return 0;  // as in a kernel. Whoever could meet this has refused it first
  if (x.is_constant() && y.is_constant()) return floor_div(x.example(), y.example());
  if (y < 0) return floor_div(-x, -y);
  const auto [quotient, rest] = divide_terms(x, y);
  if (y.is_constant())
    return quotient + (rest.is_constant() ? floor_div(rest, y) : divided_by_number(rest, y.example()));
  for (const int more : {0, -1}) {
    if (is_at_least(rest - more * y, 0) && is_at_least((more + 1) * y - 1 - rest, 0)) return quotient + more;
  }
  return Polynomial::of({.kind = Atom::Kind::Quotient,
                         .operands = {x, y},
                         .example = floor_div(x.example(), y.example()),
                         .lower_bound = is_at_least(x, 0) ? std::optional(0) : std::nullopt});
}

Size ceil_div(const Size& x, const Size& y) {
  if (x.is_constant() && y.is_constant()) return ceil_div(x.example(), y.example());
  return y < 0 ? ceil_div(-x, -y) : floor_div(x - 1, y) + 1;
}

Size operator/(const Size& x, const Size& y) { return (x < 0) == (y < 0) ? floor_div(x, y) : ceil_div(x, y); }

Size operator%(const Size& x, const Size& y) {
  // Scheduling asks about alignment for every tile that it weighs, and long division is slow.
  const auto is_multiple = [&](const Term& term) { return term.coefficient % y.example() == 0; };
  const bool may_divide_terms = !x.is_constant() && y.is_constant() && y.example() > 0;
  return may_divide_terms && std::ranges::all_of(Polynomial::terms_of(x), is_multiple) ? 0 : x - x / y * y;
}

Size min(const Size& x, const Size& y) {
  return x.is_constant() && y.is_constant() ? std::min(x.example(), y.example()) : extreme(Atom::Kind::Least, x, y);
}

Size max(const Size& x, const Size& y) {
  return x.is_constant() && y.is_constant() ? std::max(x.example(), y.example()) : extreme(Atom::Kind::Greatest, x, y);
}

Size power_of_two_from(const Size& x) {
  const int64_t example = power_of_two_from(x.example());
  if (x.is_constant()) return example;
  return Polynomial::of({.kind = Atom::Kind::PowerOfTwo, .operands = {x}, .example = example, .lower_bound = 1});
}

int alignment_of(const Size& x, int most) {
  while (x % most != 0) most /= 2;
  return most;
}

std::ostream& operator<<(std::ostream& stream, const Size& size) { return stream << size.value(); }

Shape Sizes::values() const {
  Shape numbers(size());
  std::ranges::transform(*this, numbers.begin(), &Size::value);
  return numbers;
}

Shape Sizes::examples() const {
  Shape numbers(size());
  std::ranges::transform(*this, numbers.begin(), &Size::example);
  return numbers;
}

}  // namespace postlude
