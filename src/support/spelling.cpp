#include "support/spelling.hpp"

#include <algorithm>
#include <array>

#include "support/numeric.hpp"
#include "support/text.hpp"

namespace postlude {
namespace {

constexpr int kLongestName = 40;

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

// The fewest insertions, deletions, changes and swaps of neighbours. Case does not count.
int edits_between(std::string_view x, std::string_view y) {
  std::array<std::array<int, kLongestName + 1>, kLongestName + 1> edits{};
  const auto same = [&](int i, int j) { return lower(x[i - 1]) == lower(y[j - 1]); };
  for (int i = 0; i <= length(x); ++i) {
    for (int j = 0; j <= length(y); ++j) {
      int& fewest = edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      fewest = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (same(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j)) fewest = std::min(fewest, edits[i - 2][j - 2] + 1);
    }
  }
  return edits[x.size()][y.size()];
}

}  // namespace

std::string suggestion(std::string_view name, const std::vector<std::string_view>& known) {
  if (length(name) > kLongestName) return "";
  std::string_view nearest;
  int fewest = (length(name) + 1) / 2 + 1;
  for (const std::string_view candidate : known) {
    if (length(candidate) > kLongestName) continue;
    if (const int edits = edits_between(name, candidate); edits < fewest) {
      fewest = edits;
      nearest = candidate;
    }
  }
  return nearest.empty() ? "" : text_of("; did you mean ", nearest, "?");
}

}  // namespace postlude
