#pragma once

#include <functional>
#include <optional>
#include <span>

#include "postlude/size.hpp"
#include "support/numeric.hpp"

namespace postlude::sizes {

/// A symbol is never less than this. An extent of 0 or 1 changes what a function does, so it is always a constant.
constexpr int64_t kLeastSymbol = 2;

/// A function of sizes that no formula describes, such as a cost model's choice. Its results are never negative.
struct Chooser {
  std::function<Shape(std::span<const int64_t> inputs)> choose;
  std::uint64_t identity;  // equal for choosers that give the same results
};

/// A factor that arithmetic cannot take apart.
struct Atom {
  enum class Kind : std::uint8_t {
    Symbol,    // the call's number `index`
    Quotient,  // of two operands, rounded down
    Least,
    Greatest,
    PowerOfTwo,  // the first that is no less than the operand
    Choice,      // result number `index` of `chooser`, for the operands
  };

  Kind kind{};
  int index = 0;
  Sizes operands{};
  std::shared_ptr<const Chooser> chooser{};
  int64_t example = 0;
  std::optional<int64_t> lower_bound{};
  std::uint64_t hash = 0;  // stands for the whole of its structure
};

using Factors = std::vector<std::shared_ptr<const Atom>>;

struct Term {
  int64_t coefficient;
  Factors factors;  // in a fixed order
};

/// A size's formula, in a normal form: two that are equal by the rules of sums and products have the same terms.
struct Polynomial {
  std::vector<Term> terms;  // highest degree first, and none is zero
  std::uint64_t hash = 0;

  /// Collects like terms.
  static Size sum(std::vector<Term> terms);
  /// Works out the atom's hash.
  static Size of(Atom atom);
  static std::vector<Term> terms_of(const Size& size);
  static std::uint64_t hash_of(const Size& size);
};

std::uint64_t mix(std::uint64_t hash, std::uint64_t more);

/// Whether two sizes have the same formula. It leaves no guard.
inline bool identical(const Size& x, const Size& y) { return Polynomial::hash_of(x) == Polynomial::hash_of(y); }

/// Whether every factor is a symbol, with no quotient, extreme or choice among them.
bool has_only_symbols(const Size& size);

/// A number that the size is never below, if its formula shows one.
std::optional<int64_t> lower_bound(const Size& size);

/// Whether the formula alone shows that the size is never below `bound`. It leaves no guard.
inline bool is_at_least(const Size& size, int64_t bound) { return lower_bound(size).value_or(bound - 1) >= bound; }

/// A quotient and a remainder such that `x` is `quotient * y + remainder`, with as little left over as the terms allow.
std::pair<Size, Size> divide_terms(const Size& x, const Size& y);

/// The same, less any positive factor that all of its terms share. It has the sign that `size` has.
Size without_common_factors(const Size& size);

}  // namespace postlude::sizes
