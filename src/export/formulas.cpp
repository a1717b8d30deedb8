#include "export/formulas.hpp"

#include <array>

#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::exporting {

using namespace sizes;

std::string Formulas::factor(const Atom& atom) {
  expect(atom.kind != Atom::Kind::Choice, "an export's choices are constants");
  if (atom.kind == Atom::Kind::Symbol) return "m";
  if (names_.contains(atom.hash)) return names_.at(atom.hash);
  constexpr std::array kFunctions = {"", "divided_down", "smaller", "larger", "power_of_two_from"};
  std::string call = text_of(kFunctions.at(static_cast<int>(atom.kind)), "(",
                             join(atom.operands, ", ", [&](const Size& operand) { return sum(operand); }), ")");
  if (!names_atoms_) return call;
  const std::string name = text_of("n", names_.size());
  definitions_ += text_of("const int64_t ", name, " = ", call, ";\n");
  return names_[atom.hash] = name;
}

std::string Formulas::sum(const Size& size) {
  std::string text;
  for (const Term& term : Polynomial::terms_of(size)) {
    std::vector<std::string> factors;
    if (std::abs(term.coefficient) != 1 || term.factors.empty()) factors.push_back(text_of(std::abs(term.coefficient)));
    for (const auto& atom : term.factors) factors.push_back(factor(*atom));
    text += term.coefficient < 0 ? (text.empty() ? "-" : " - ") : text.empty() ? "" : " + ";
    text += join(factors, " * ");
  }
  return text.empty() ? "0" : text;
}

std::string Formulas::operator()(const Size& size) {
  return Polynomial::terms_of(size).size() > 1 ? text_of("(", sum(size), ")") : sum(size);
}

std::string Formulas::operator()(const Sizes& sizes) {
  return join(sizes, ", ", [&](const Size& size) { return (*this)(size); });
}

// The negative terms go to the right, so that it reads as `m >= 32` and not as `m - 32 >= 0`.
std::string Formulas::operator()(const Guard& guard) {
  std::vector<Term> positive = Polynomial::terms_of(guard.size);
  std::erase_if(positive, [](const Term& term) { return term.coefficient < 0; });
  const Size left = Polynomial::sum(std::move(positive));
  const std::string text = text_of(sum(left), std::array{" == ", " != ", " >= "}.at(static_cast<int>(guard.relation)));
  return text + sum(left - guard.size);
}

}  // namespace postlude::exporting
