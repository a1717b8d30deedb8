#include "sizes/polynomial.hpp"

#include <map>
#include <numeric>
#include <tuple>

namespace postlude::sizes {
namespace {

// As in a kernel, integers wrap. `element_count` refuses the shapes for which they would.
int64_t wrapped(Int128 number) { return static_cast<int64_t>(number); }

bool comes_first(const std::shared_ptr<const Atom>& x, const std::shared_ptr<const Atom>& y) {
  return std::tie(x->kind, x->index, x->hash) < std::tie(y->kind, y->index, y->hash);
}

// Multiplying two terms by a third keeps this order, which long division relies on.
bool leads(const Factors& x, const Factors& y) {
  return x.size() != y.size() ? x.size() > y.size() : std::ranges::lexicographical_compare(x, y, comes_first);
}

Term product(const Term& x, const Term& y) {
  Term result{wrapped(Int128{x.coefficient} * y.coefficient), {}};
  std::ranges::merge(x.factors, y.factors, std::back_inserter(result.factors), comes_first);
  return result;
}

std::optional<Term> exact_quotient(const Term& x, const Term& y) {
  if (x.coefficient % y.coefficient != 0 || !std::ranges::includes(x.factors, y.factors, comes_first))
    return std::nullopt;
  Term result{x.coefficient / y.coefficient, {}};
  std::ranges::set_difference(x.factors, y.factors, std::back_inserter(result.factors), comes_first);
  return result;
}

}  // namespace

std::uint64_t mix(std::uint64_t hash, std::uint64_t more) {
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  const auto scrambled = [](std::uint64_t x) {
    x = (x ^ x >> 32) * kOdd;
    x = (x ^ x >> 29) * kOdd;
    return x ^ x >> 32;
  };
  return scrambled(scrambled(hash + kOdd) + more);
}

Size Polynomial::sum(std::vector<Term> terms) {
  std::ranges::sort(terms, leads, &Term::factors);
  Polynomial collected;
  for (Term& term : terms) {
    if (collected.terms.empty() || leads(collected.terms.back().factors, term.factors)) {
      collected.terms.push_back(std::move(term));
    } else {
      collected.terms.back().coefficient = wrapped(Int128{collected.terms.back().coefficient} + term.coefficient);
    }
  }
  std::erase_if(collected.terms, [](const Term& term) { return term.coefficient == 0; });
  Size size;
  for (const Term& term : collected.terms) {
    int64_t example = term.coefficient;
    collected.hash = mix(mix(collected.hash, term.factors.size()), term.coefficient);
    for (const auto& factor : term.factors) {
      example = wrapped(Int128{example} * factor->example);
      collected.hash = mix(collected.hash, factor->hash);
    }
    size.example_ = wrapped(Int128{size.example_} + example);
  }
  if (!collected.terms.empty() && !collected.terms[0].factors.empty())
    size.formula_ = std::make_shared<const Polynomial>(std::move(collected));
  return size;
}

Size Polynomial::of(Atom atom) {
  atom.hash = mix(mix(static_cast<int>(atom.kind), atom.index), atom.chooser ? atom.chooser->identity : 0);
  for (const Size& operand : atom.operands) atom.hash = mix(atom.hash, hash_of(operand));
  return sum({{1, {std::make_shared<const Atom>(std::move(atom))}}});
}

std::vector<Term> Polynomial::terms_of(const Size& size) {
  if (size.formula_) return size.formula_->terms;
  return size.example_ == 0 ? std::vector<Term>{} : std::vector<Term>{{size.example_, {}}};
}

std::uint64_t Polynomial::hash_of(const Size& size) {
  return size.formula_ ? size.formula_->hash : mix(1, size.example_);
}

bool has_only_symbols(const Size& size) {
  return std::ranges::all_of(Polynomial::terms_of(size), [](const Term& term) {
    return term.factors.empty() || term.factors.back()->kind == Atom::Kind::Symbol;
  });
}

// Each atom is written as its own bound plus something that is not negative. If no term is then negative, the constant
// one is a bound. That shows `b * t - t` to be at least 2, where bounding each term apart shows nothing.
std::optional<int64_t> lower_bound(const Size& size) {
  if (size.is_constant()) return size.example();
  std::map<std::vector<std::uint64_t>, Int128> shifted = {{{}, 0}};
  for (const Term& term : Polynomial::terms_of(size)) {
    std::vector<std::pair<std::vector<std::uint64_t>, Int128>> expansion = {{{}, term.coefficient}};
    for (const auto& factor : term.factors) {
      if (!factor->lower_bound) return std::nullopt;
      for (int i = 0, count = length(expansion); i < count; ++i) {
        expansion.push_back(expansion[i]);
        expansion.back().first.push_back(factor->hash);
        expansion[i].second *= *factor->lower_bound;
      }
    }
    for (const auto& [factors, coefficient] : expansion) shifted[factors] += coefficient;
  }
  const Int128 bound = shifted.begin()->second;
  const bool only_grows = std::all_of(std::next(shifted.begin()), shifted.end(), [](auto& x) { return x.second >= 0; });
  return only_grows && bound == wrapped(bound) ? std::optional(wrapped(bound)) : std::nullopt;
}

std::pair<Size, Size> divide_terms(const Size& x, const Size& y) {
  const Term leading = Polynomial::terms_of(y).at(0);
  Size quotient;
  std::vector<Term> left_over;
  for (Size rest = x; !identical(rest, 0);) {
    const Term first = Polynomial::terms_of(rest)[0];
    if (const std::optional<Term> times = exact_quotient(first, leading)) {
      quotient += Polynomial::sum({*times});
      rest -= Polynomial::sum({*times}) * y;
    } else {
      rest -= Polynomial::sum({left_over.emplace_back(first)});
    }
  }
  return {quotient, Polynomial::sum(left_over)};
}

Size without_common_factors(const Size& size) {
  if (size.is_constant()) return size;
  std::vector<Term> terms = Polynomial::terms_of(size);
  Term common{0, terms[0].factors};
  std::erase_if(common.factors, [](const auto& factor) { return factor->lower_bound.value_or(0) <= 0; });
  for (const Term& term : terms) {
    Factors shared;
    std::ranges::set_intersection(common.factors, term.factors, std::back_inserter(shared), comes_first);
    common = {std::gcd(common.coefficient, term.coefficient), std::move(shared)};
  }
  for (Term& term : terms) term = exact_quotient(term, common).value();
  return Polynomial::sum(std::move(terms));
}

}  // namespace postlude::sizes

namespace postlude {

using sizes::Polynomial;
using sizes::Term;

Size operator+(const Size& x, const Size& y) {
  if (x.is_constant() && y.is_constant()) return sizes::wrapped(Int128{x.example()} + y.example());
  if (sizes::identical(x, 0) || sizes::identical(y, 0)) return x.is_constant() ? y : x;
  std::vector<Term> terms = Polynomial::terms_of(x);
  std::ranges::move(Polynomial::terms_of(y), std::back_inserter(terms));
  return Polynomial::sum(std::move(terms));
}

Size operator-(const Size& x, const Size& y) { return x + -y; }

Size operator*(const Size& x, const Size& y) {
  if (x.is_constant() && y.is_constant()) return sizes::wrapped(Int128{x.example()} * y.example());
  if (sizes::identical(x, 1) || sizes::identical(y, 1)) return x.is_constant() ? y : x;
  std::vector<Term> terms;
  const std::vector<Term> others = Polynomial::terms_of(y);
  for (const Term& term : Polynomial::terms_of(x)) {
    for (const Term& other : others) terms.push_back(sizes::product(term, other));
  }
  return Polynomial::sum(std::move(terms));
}

}  // namespace postlude
