#include "sizes/guards.hpp"

#include <limits>
#include <utility>

#include "support/invariant.hpp"

namespace postlude {
namespace sizes {
namespace {

thread_local GuardScope* innermost = nullptr;

void require(const Size& size, Guard::Relation relation) {
  if (size.is_constant()) return;
  const bool is_certain = relation == Guard::Relation::NotNegative
                              ? is_at_least(size, 0)
                              : relation == Guard::Relation::NotZero && (is_at_least(size, 1) || is_at_least(-size, 1));
  if (!is_certain || (innermost != nullptr && innermost->is_in_branch())) GuardScope::current().add({size, relation});
}

}  // namespace

GuardScope::GuardScope(bool choices_follow_sizes)
    : choices_follow_sizes_(choices_follow_sizes), outer_(std::exchange(innermost, this)) {}

GuardScope::GuardScope(const GuardScope* outer) : GuardScope(outer->choices_follow_sizes_) {
  history_ = outer->history_;
}

GuardScope::~GuardScope() { innermost = outer_; }

GuardScope& GuardScope::current() {
  expect(innermost != nullptr, "sizes that vary are compared only where guards are collected");
  return *innermost;
}

bool GuardScope::admits(const Token& token) {
  if (innermost != nullptr && innermost->was_bypassed_ == token) return true;
  *token = true;
  return false;
}

void GuardScope::lend(const std::function<void()>& work) {
  innermost = this;
  work();
}

void GuardScope::add(Guard guard) {
  if (guard.branch.empty()) guard.branch = branch_;
  if (const Size simpler = without_common_factors(guard.size); !simpler.is_constant() || guard.branch.empty())
    guard.size = simpler;
  if (guard.size.is_constant()) return;
  const bool is_symmetric = guard.relation != Guard::Relation::NotNegative;
  if (is_symmetric && Polynomial::terms_of(guard.size)[0].coefficient < 0) guard.size = -guard.size;
  const std::uint64_t hash = mix(Polynomial::hash_of(guard.size), static_cast<int>(guard.relation));
  if (!known_.insert(mix(hash, guard.branch.empty() ? 0 : 1)).second) return;
  history_ = mix(history_, hash);
  guards_.push_back(std::move(guard));
}

// Two compilations of one function that have decided alike so far are at the same choice. So when several plans are
// tried for a new size, the choice is made only once.
Sizes GuardScope::choose(const Sizes& inputs, std::function<Shape(std::span<const int64_t>)> function) {
  const Shape examples = function(inputs.examples());
  if (std::ranges::all_of(inputs, &Size::is_constant) || !current().choices_follow_sizes_) return examples;
  const std::uint64_t identity = current().history_ = mix(current().history_, examples.size());
  const auto chooser = std::make_shared<const Chooser>(Chooser{std::move(function), identity});
  Sizes results;
  for (int i = 0; i < length(examples); ++i)
    results.push_back(Polynomial::of({Atom::Kind::Choice, i, inputs, chooser, examples[i], 0}));
  return results;
}

Branch::Branch(std::string place)
    : scope_(GuardScope::current()), outer_(std::exchange(scope_.branch_, std::move(place))) {}

Branch::~Branch() { scope_.branch_ = std::move(outer_); }

}  // namespace sizes

using Relation = sizes::Guard::Relation;

int64_t Size::value() const {
  if (!is_constant()) sizes::require(*this - example_, Relation::Zero);
  return example_;
}

bool operator==(const Size& x, const Size& y) {
  const bool equal = x.example() == y.example();
  if (equal && sizes::identical(x, y)) return true;
  if (!x.is_constant() || !y.is_constant()) sizes::require(x - y, equal ? Relation::Zero : Relation::NotZero);
  return equal;
}

bool operator<(const Size& x, const Size& y) {
  const bool less = x.example() < y.example();
  // The greatest integer stands for no limit, and a guard against it would overflow.
  constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();
  if (x.example() == kNoLimit || y.example() == kNoLimit) return less;
  if (!x.is_constant() || !y.is_constant()) sizes::require(less ? y - x - 1 : x - y, Relation::NotNegative);
  return less;
}

// Different polynomials in the symbols agree only by chance, as when M happens to be N, and such a match is passed
// over. Quotients may agree at every size that the guards allow, as half of an even number does with the rest of it.
std::strong_ordering operator<=>(const Size& x, const Size& y) {
  if (x.example() != y.example() || (x.is_constant() && y.is_constant())) return x.example() <=> y.example();
  if (sizes::identical(x, y)) return std::strong_ordering::equal;
  const Size difference = x - y;
  if (!difference.is_constant() && sizes::has_only_symbols(difference))
    return sizes::Polynomial::hash_of(x) <=> sizes::Polynomial::hash_of(y);
  sizes::require(difference, Relation::Zero);
  return std::strong_ordering::equal;
}

}  // namespace postlude
