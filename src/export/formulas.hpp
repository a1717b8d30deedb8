#pragma once

#include <map>

#include "sizes/guards.hpp"

namespace postlude::exporting {

/// Prints sizes as C++ expressions in `m`, which is their only symbol. They need native/kernel/sizes.hpp.
class Formulas {
 public:
  /// With `names_atoms`, each quotient or extreme becomes a variable, which keeps a long chain of them short.
  explicit Formulas(bool names_atoms = false) : names_atoms_(names_atoms) {}

  /// It can be an operand of a product.
  std::string operator()(const Size& size);
  std::string operator()(const Sizes& sizes);
  std::string operator()(const sizes::Guard& guard);

  /// Of the variables that have been used so far.
  const std::string& definitions() const { return definitions_; }

 private:
  std::string sum(const Size& size);
  std::string factor(const sizes::Atom& atom);

  bool names_atoms_;
  std::map<std::uint64_t, std::string> names_;
  std::string definitions_;
};

}  // namespace postlude::exporting
