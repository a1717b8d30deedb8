#pragma once

#include <atomic>
#include <set>
#include <string>

#include "sizes/polynomial.hpp"

namespace postlude::sizes {

/// A fact about sizes that some decision relied on.
struct Guard {
  enum class Relation : std::uint8_t { Zero, NotZero, NotNegative };

  Size size;
  Relation relation;
  std::string branch{};  // where the user's own code made the decision. It is empty if the compiler did

  bool holds_for(int64_t value) const {
    return relation == Relation::Zero ? value == 0 : relation == Relation::NotZero ? value != 0 : value >= 0;
  }
};

using Guards = std::vector<Guard>;

/// While it lives, it collects the guards that comparisons in this thread leave. One that formulas decide leaves none.
class GuardScope {
 public:
  /// With `choices_follow_sizes` false, each choice is made once, for the examples, and is then a constant.
  explicit GuardScope(bool choices_follow_sizes = true);
  /// For an attempt within `outer`, which gets these guards only if it asks for them.
  explicit GuardScope(const GuardScope* outer);
  ~GuardScope();
  GuardScope(const GuardScope&) = delete;
  GuardScope& operator=(const GuardScope&) = delete;

  static GuardScope& current();

  /// Goes with a size that is handed to code which may keep it, or pass it to another thread.
  using Token = std::shared_ptr<std::atomic<bool>>;
  const Token& token() const { return was_bypassed_; }
  /// Whether a size with this token can leave guards here. If not, its scope learns that it has missed some.
  static bool admits(const Token& token);
  bool was_bypassed() const { return *was_bypassed_; }

  /// Runs `work` in this scope, on another thread for which this one waits.
  void lend(const std::function<void()>& work);

  void add(Guard guard);
  bool is_in_branch() const { return !branch_.empty(); }
  const Guards& guards() const { return guards_; }

  /// The results of a function that picks among ways which are all correct, so that only speed depends on it. Each new
  /// size runs it again, so it must be quick, and must own what it uses.
  static Sizes choose(const Sizes& inputs, std::function<Shape(std::span<const int64_t>)> function);

 private:
  friend class Branch;

  Guards guards_;
  std::set<std::uint64_t> known_;
  std::uint64_t history_ = 0;  // a hash of all that has been decided
  std::string branch_;
  bool choices_follow_sizes_;
  Token was_bypassed_ = std::make_shared<std::atomic<bool>>(false);
  GuardScope* outer_;
};

/// While it lives, guards count as branches of the user's code, made at `place`. They are kept even where a symbol's
/// bound decides them, so that an export can tell whether they hold for one row or none.
class Branch {
 public:
  explicit Branch(std::string place);
  ~Branch();
  Branch(const Branch&) = delete;
  Branch& operator=(const Branch&) = delete;

 private:
  GuardScope& scope_;
  std::string outer_;
};

}  // namespace postlude::sizes
