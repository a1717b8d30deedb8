#include "ir/affine.hpp"

#include <vector>

#include "support/text.hpp"

namespace postlude::ir {

Size Affine::operator[](Axis axis) const {
  const auto term = terms.find(axis);
  return term == terms.end() ? 0 : term->second;
}

Axes Affine::axes() const {
  Axes axes;
  for (const auto& term : terms) axes.insert(term.first);
  return axes;
}

Affine Affine::operator+(const Affine& other) const {
  Affine sum{constant + other.constant, terms};
  for (const auto& [axis, coefficient] : other.terms) {
    if ((sum.terms[axis] += coefficient) == 0) sum.terms.erase(axis);
  }
  return sum;
}

Affine Affine::operator*(const Size& factor) const {
  if (factor == 0) return {};
  Affine product{constant * factor, terms};
  for (auto& term : product.terms) term.second *= factor;
  return product;
}

Affine Affine::substitute(const std::function<Affine(Axis)>& replacement) const {
  Affine result{constant};
  for (const auto& [axis, coefficient] : terms) result = result + replacement(axis) * coefficient;
  return result;
}

std::string to_string(const Affine& affine) {
  std::vector<std::string> terms;
  for (const auto& [axis, coefficient] : affine.terms) {
    terms.push_back(coefficient.example() == 1 ? text_of("i", axis) : text_of(coefficient.example(), " * i", axis));
  }
  if (affine.constant.example() != 0 || terms.empty()) terms.push_back(text_of(affine.constant.example()));
  return join(terms, " + ");
}

}  // namespace postlude::ir
