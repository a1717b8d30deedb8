#pragma once

#include <compare>
#include <concepts>
#include <cstdint>
#include <memory>
#include <vector>

#include "postlude/tensor.hpp"

namespace postlude {

namespace sizes {
struct Polynomial;
}

/// An extent, a stride or a count: a constant, or a formula in the sizes that vary between calls.
///
/// Arithmetic builds formulas. A comparison gives its answer for the call that is being compiled, and leaves a guard,
/// so that the compiled code serves only those calls that would get the same answer.
class Size {
 public:
  Size() = default;
  template <std::integral Integer>
  Size(Integer number) : example_(static_cast<std::int64_t>(number)) {}  // NOLINT(google-explicit-constructor)

  /// The number itself. It leaves a guard, so a call at another size is compiled again.
  std::int64_t value() const;
  /// The number in the call that is being compiled, with no guard. It is for messages, and never for decisions.
  std::int64_t example() const { return example_; }
  bool is_constant() const { return formula_ == nullptr; }

 private:
  friend struct sizes::Polynomial;

  std::int64_t example_ = 0;
  std::shared_ptr<const sizes::Polynomial> formula_;
};

Size operator+(const Size& x, const Size& y);
Size operator-(const Size& x, const Size& y);
Size operator*(const Size& x, const Size& y);
/// As for C++'s integers, these round towards zero.
Size operator/(const Size& x, const Size& y);
Size operator%(const Size& x, const Size& y);
inline Size operator-(const Size& x) { return x * -1; }
inline Size& operator+=(Size& x, const Size& y) { return x = x + y; }
inline Size& operator-=(Size& x, const Size& y) { return x = x - y; }
inline Size& operator*=(Size& x, const Size& y) { return x = x * y; }
inline Size& operator/=(Size& x, const Size& y) { return x = x / y; }

bool operator==(const Size& x, const Size& y);
bool operator<(const Size& x, const Size& y);
inline bool operator>(const Size& x, const Size& y) { return y < x; }
inline bool operator<=(const Size& x, const Size& y) { return !(y < x); }
inline bool operator>=(const Size& x, const Size& y) { return !(x < y); }

/// Orders the keys of a table, in which a missed match does no harm. It leaves a guard only where it finds a match.
std::strong_ordering operator<=>(const Size& x, const Size& y);

/// These leave no guard.
Size min(const Size& x, const Size& y);
Size max(const Size& x, const Size& y);

/// A shape or its strides.
struct Sizes : std::vector<Size> {
  using vector::vector;
  Sizes() = default;
  Sizes(const Shape& numbers) : vector(numbers.begin(), numbers.end()) {}  // NOLINT(google-explicit-constructor)

  /// As `Size` has them, for each.
  Shape values() const;
  Shape examples() const;
};

}  // namespace postlude
