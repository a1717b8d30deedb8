#include "export/row_range.hpp"

namespace postlude::exporting {

using namespace sizes;

namespace {

constexpr int64_t kEveryRowUpTo = 1024;
constexpr int64_t kLongestPeriod = 16;  // of the remainders that alignment depends on

// The slope and the constant, if a size is linear in M.
std::optional<std::pair<int64_t, int64_t>> as_line(const Size& size) {
  std::pair<int64_t, int64_t> line;
  for (const Term& term : Polynomial::terms_of(size)) {
    if (!term.factors.empty() && (term.factors.size() > 1 || term.factors[0]->kind != Atom::Kind::Symbol))
      return std::nullopt;
    (term.factors.empty() ? line.second : line.first) = term.coefficient;
  }
  return line.first != 0 ? std::optional(line) : std::nullopt;
}

// Bisects each doubling of M within which a size changes its sign.
void add_roots(const Size& size, std::set<int64_t>& roots) {
  Evaluator evaluator;
  const Evaluator::Slot slot = evaluator.add(size);
  const auto sign_at = [&](int64_t m) {
    const std::optional<Shape> values = evaluator.run({&m, 1});
    return values ? std::clamp<int64_t>((*values)[slot], -1, 1) : 2;
  };
  for (int64_t low = kEveryRowUpTo; low < kMostRows; low *= 2) {
    if (sign_at(low) == sign_at(2 * low)) continue;
    roots.insert(first_passing(low, 2 * low, [&](int64_t m) { return sign_at(m) != sign_at(low); }));
    roots.insert(first_passing(low, 2 * low, [&](int64_t m) { return sign_at(m) == sign_at(2 * low); }));
  }
}

}  // namespace

bool holds_at(const Guard& guard, int64_t m) { return Evaluator({guard}).run({&m, 1}).has_value(); }

void RowRange::narrow_to(int64_t fewest, int64_t most) {
  fewest_ = std::max(fewest_, fewest);
  most_ = std::min(most_, most);
}

void RowRange::require(const Guard& guard) {
  if (const auto line = as_line(guard.size)) {
    const auto [slope, constant] = *line;
    const int64_t above = ceil_div(-constant, slope);
    const int64_t below = floor_div(-constant, slope);
    if (guard.relation == Guard::Relation::Zero) return narrow_to(above, below);
    if (guard.relation == Guard::Relation::NotNegative)
      return slope > 0 ? narrow_to(above, most_) : narrow_to(fewest_, below);
    if (above != below || above < fewest_ || above > most_) return;
    if (above == fewest_) return narrow_to(above + 1, most_);
  }
  conditions_.push_back(guard);
  evaluator_.require(guard);
}

void RowRange::require(const Guards& guards) {
  for (const Guard& guard : guards) require(guard);
}

std::set<int64_t> RowRange::edges() const {
  std::set<int64_t> centres = {fewest_, most_};
  for (const Guard& guard : conditions_) add_roots(guard.size, centres);
  std::set<int64_t> edges;
  for (const int64_t centre : centres) {
    for (int64_t m = centre - kLongestPeriod; m <= centre + kLongestPeriod; ++m) edges.insert(m);
  }
  return edges;
}

void cover(const RowRange& wanted, std::vector<RowRange> ranges,
           const std::function<std::optional<RowRange>(int64_t)>& extend) {
  std::set<int64_t> pending = wanted.edges();
  for (int64_t m = 0; m <= kEveryRowUpTo; ++m) pending.insert(m);
  for (const RowRange& range : ranges) pending.merge(range.edges());
  while (!pending.empty()) {
    const int64_t m = pending.extract(pending.begin()).value();
    if (!wanted.contains(m) || std::ranges::any_of(ranges, [&](const RowRange& range) { return range.contains(m); }))
      continue;
    std::optional<RowRange> range = extend(m);
    pending.merge(range ? ranges.emplace_back(std::move(*range)).edges() : wanted.edges());
  }
}

}  // namespace postlude::exporting
