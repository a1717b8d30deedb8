#include "sizes/substitution.hpp"

#include <utility>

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

Substitution replacing(std::map<int, Size> values) {
  return Substitution([values = std::move(values)](int index, int64_t example) {
    return values.contains(index) ? values.at(index) : symbol(index, example);
  });
}

// A deep function has thousands of symbols, so eliminating one rewrites only the formulas that mention it.
class Solver {
 public:
  explicit Solver(const Guards& guards) {
    for (const Guard& guard : guards) add(guard);
  }

  Substitution run(Guards& guards) {
    while (!untried_.empty()) {
      const Guard& guard = guards_[untried_.extract(untried_.begin()).value()];
      if (const std::optional<Solution> solution = solution_of(guard.size)) eliminate(*solution);
    }
    GuardScope distinct;
    for (const Guard& guard : guards_) distinct.add(guard);
    guards = distinct.guards();
    return replacing(std::move(solved_));
  }

 private:
  using Mentions = std::map<int, std::set<int>>;  // by symbol

  static void note(Mentions& mentions, const Size& size, int place) {
    std::set<int> symbols;
    add_symbols(size, symbols);
    for (const int index : symbols) mentions[index].insert(place);
  }

  void add(const Guard& guard) {
    guards_.push_back(guard);
    note_guard(length(guards_) - 1);
  }

  void note_guard(int place) {
    const Guard& guard = guards_[place];
    note(in_guards_, guard.size, place);
    if (guard.relation == Guard::Relation::Zero && !guard.size.is_constant()) untried_.insert(place);
  }

  void eliminate(const Solution& solution) {
    const auto& [index, formula] = solution;
    Substitution substitute = replacing({solution});
    for (const int other : std::exchange(in_solved_[index], {}))
      note(in_solved_, solved_[other] = substitute(solved_[other]), other);
    note(in_solved_, solved_[index] = formula, index);
    for (const int place : std::exchange(in_guards_[index], {})) {
      Guard& guard = guards_[place];
      GuardScope simplified;
      simplified.add({substitute(guard.size), guard.relation, guard.branch});
      guard.size = simplified.guards().empty() ? 0 : simplified.guards()[0].size;  // a constant is dropped at the end
      untried_.erase(place);
      note_guard(place);
    }
    // What relied on the symbol's own bound now relies on its formula's.
    if (!is_at_least(formula, kLeastSymbol)) add({formula - kLeastSymbol, Guard::Relation::NotNegative});
  }

  Guards guards_;
  std::set<int> untried_;  // the places of the equalities that may have a solution
  std::map<int, Size> solved_;
  Mentions in_guards_;  // the places of the guards that mention each symbol
  Mentions in_solved_;  // and the solved symbols whose formulas do
};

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

Substitution solve(Guards& guards) { return Solver(guards).run(guards); }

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
