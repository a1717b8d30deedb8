#include "sizes/substitution.hpp"

#include "sizes/arithmetic.hpp"
#include "support/invariant.hpp"

namespace postlude::sizes {
namespace {

using Solution = std::pair<int, Size>;

// The latest symbol that `zero` can be solved for.
std::optional<Solution> solution_of(const Size& zero) {
  std::set<int> symbols;
  add_symbols(zero, symbols);
  const std::vector<Term> terms = Polynomial::terms_of(zero);
  // A product of extents that must equal a number comes from a reshape with its sizes written out. Fixing them all
  // keeps the graph from having both a symbol and a constant for one extent, which would hide that two values line up.
  if (terms.size() == 2 && terms[1].factors.empty() && has_only_symbols(zero))
    return Solution{terms[0].factors.back()->index, terms[0].factors.back()->example};
  std::optional<Solution> found;
  for (const Term& term : terms) {
    if (term.factors.size() != 1 || term.factors[0]->kind != Atom::Kind::Symbol) continue;
    const Atom& unknown = *term.factors[0];
    const Size rest = zero - Polynomial::sum({term});
    std::set<int> others;
    add_symbols(rest, others);
    if (others.contains(unknown.index) || std::abs(term.coefficient) != 1) continue;
    // The first symbol is the one that a caller thinks of as M, so it never becomes a formula in later ones.
    if (unknown.index != *symbols.begin() || others.empty()) found = {unknown.index, -term.coefficient * rest};
  }
  return found;
}

}  // namespace

Substitution Substitution::with_examples(Shape numbers) {
  return Substitution([numbers = std::move(numbers)](int index, int64_t) { return symbol(index, numbers.at(index)); });
}

Substitution Substitution::with_constants(Shape numbers) {
  return Substitution([numbers = std::move(numbers)](int index, int64_t) { return numbers.at(index); });
}

Substitution Substitution::of_examples() {
  return Substitution([](int, int64_t example) { return example; });
}

Size Substitution::rewritten(const Atom& atom) {
  // The sign of a divisor has been guarded already.
  const GuardScope discarded;
  const Sizes operands = (*this)(atom.operands);
  switch (atom.kind) {
    case Atom::Kind::Symbol: return replacement_(atom.index, atom.example);
    case Atom::Kind::Quotient: return floor_div(operands[0], operands[1]);
    case Atom::Kind::Least: return min(operands[0], operands[1]);
    case Atom::Kind::Greatest: return max(operands[0], operands[1]);
    case Atom::Kind::PowerOfTwo: return power_of_two_from(operands[0]);
    case Atom::Kind::Choice: break;
  }
  throw InternalError("only plans have choices, and a plan is never rewritten");
}

Size Substitution::operator()(const Size& size) {
  if (size.is_constant()) return size;
  const auto remembered = [&](std::uint64_t hash, const auto& make) {
    if (const auto found = known_.find(hash); found != known_.end()) return found->second;
    return known_.emplace(hash, make()).first->second;
  };
  return remembered(Polynomial::hash_of(size), [&] {
    Size total;
    for (const Term& term : Polynomial::terms_of(size)) {
      Size product = term.coefficient;
      for (const auto& factor : term.factors) product *= remembered(factor->hash, [&] { return rewritten(*factor); });
      total += product;
    }
    return total;
  });
}

Sizes Substitution::operator()(Sizes sizes) {
  for (Size& size : sizes) size = (*this)(size);
  return sizes;
}

Substitution solve(Guards& guards) {
  std::map<int, Size> solved;
  const auto replacing = [](std::map<int, Size> values) {
    return Substitution([values = std::move(values)](int index, int64_t example) {
      return values.contains(index) ? values.at(index) : symbol(index, example);
    });
  };
  for (int next = 0; next < length(guards); ++next) {
    if (guards[next].relation != Guard::Relation::Zero) continue;
    const std::optional<Solution> solution = solution_of(guards[next].size);
    if (!solution) continue;
    Substitution eliminate = replacing({*solution});
    for (auto& entry : solved) entry.second = eliminate(entry.second);
    solved.insert(*solution);
    GuardScope rewritten;
    // What relied on the symbol's own bound now relies on its formula's.
    if (!is_at_least(solution->second, kLeastSymbol))
      rewritten.add({solution->second - kLeastSymbol, Guard::Relation::NotNegative});
    for (const Guard& guard : guards) rewritten.add({eliminate(guard.size), guard.relation, guard.branch});
    guards = rewritten.guards();
    next = -1;
  }
  return replacing(std::move(solved));
}

Guards plain_equalities(Guards guards) {
  std::erase_if(guards, [](const Guard& guard) {
    return guard.relation != Guard::Relation::Zero || !has_only_symbols(guard.size);
  });
  return guards;
}

void add_symbols(const Size& size, std::set<int>& symbols) {
  if (size.is_constant()) return;
  for (const Term& term : Polynomial::terms_of(size)) {
    for (const auto& factor : term.factors) {
      if (factor->kind == Atom::Kind::Symbol) symbols.insert(factor->index);
      for (const Size& operand : factor->operands) add_symbols(operand, symbols);
    }
  }
}

}  // namespace postlude::sizes
