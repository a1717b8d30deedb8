#include "support/overlap.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace postlude {
namespace {

// Every sum of one multiple from each term, with repeats.
std::vector<int64_t> all_sums(const std::vector<Multiples>& terms) {
  std::vector<int64_t> sums = {0};
  for (const Multiples& term : terms) {
    std::vector<int64_t> longer;
    for (const int64_t sum : sums) {
      for (int64_t i = term.low; i <= term.high; ++i) longer.push_back(sum + i * term.stride);
    }
    sums = longer;
  }
  return sums;
}

int64_t between(std::mt19937& generator, int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(generator);
}

TEST(Overlap, SumsAgreeWithEnumeration) {
  for (int seed = 0; seed < 2000; ++seed) {
    std::mt19937 generator(seed);
    std::vector<Multiples> terms(between(generator, 0, 4));
    for (Multiples& term : terms) {
      const int64_t low = between(generator, -3, 2);
      term = {between(generator, -12, 12), low, low + between(generator, -1, 4)};
    }
    const int64_t target = between(generator, -30, 30);
    ASSERT_EQ(can_sum_to(terms, target), std::ranges::count(all_sums(terms), target) > 0) << "seed " << seed;
  }
}

TEST(Overlap, SelfOverlapAgreesWithEnumeration) {
  for (int seed = 0; seed < 2000; ++seed) {
    std::mt19937 generator(seed);
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
    std::vector<Multiples> terms;
    for (int64_t rank = between(generator, 0, 3); rank > 0; --rank) {
      shape.push_back(between(generator, 0, 4));
      strides.push_back(between(generator, -9, 9));
      terms.push_back({strides.back(), 0, shape.back() - 1});
    }
    const std::vector<int64_t> offsets = all_sums(terms);
    const bool repeats = std::set(offsets.begin(), offsets.end()).size() < offsets.size();
    ASSERT_EQ(overlaps_itself(shape, strides), repeats) << "seed " << seed;
  }
}

TEST(Overlap, SettlesTheHalvesOfAHugeMatrix) {
  constexpr int64_t kRows = 1 << 20;
  constexpr int64_t kHalf = 1 << 20;
  const std::vector<Multiples> difference = {{2 * kHalf, 1 - kRows, kRows - 1}, {1, 1 - kHalf, kHalf - 1}};
  EXPECT_EQ(can_sum_to(difference, kHalf), false);
  EXPECT_EQ(can_sum_to(difference, kHalf - 1), true);
}

}  // namespace
}  // namespace postlude
