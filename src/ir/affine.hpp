#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "sizes/arithmetic.hpp"

namespace postlude::ir {

/// A loop variable of a scalar program. It runs from zero to its extent.
using Axis = int;

/// A set of axes or of values, with `|`, `&` and `-`.
struct IdSet : std::set<int> {
  using set::set;
};
using Axes = IdSet;

/// A constant plus a multiple of each of some axes.
struct Affine {
  Size constant = 0;
  std::map<Axis, Size> terms{};  // no coefficient is zero

  static Affine of(Axis axis, const Size& coefficient = 1) { return Affine{0, {{axis, 1}}} * coefficient; }

  Size operator[](Axis axis) const;
  Axes axes() const;
  bool is_constant() const { return terms.empty(); }

  Affine operator+(const Affine& other) const;
  Affine operator*(const Size& factor) const;
  Affine substitute(const std::function<Affine(Axis)>& replacement) const;

  auto operator<=>(const Affine&) const = default;
};

inline IdSet operator|(IdSet x, const IdSet& y) {
  x.insert(y.begin(), y.end());
  return x;
}

inline IdSet operator-(IdSet x, const IdSet& y) {
  std::erase_if(x, [&](int id) { return y.contains(id); });
  return x;
}

inline IdSet operator&(const IdSet& x, const IdSet& y) { return x - (x - y); }

std::string to_string(const Affine& affine);

}  // namespace postlude::ir
