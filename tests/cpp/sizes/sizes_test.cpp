#include <gtest/gtest.h>

#include <postlude/postlude.hpp>
#include <random>

#include "sizes/arithmetic.hpp"
#include "sizes/evaluator.hpp"
#include "sizes/substitution.hpp"

namespace postlude {
namespace {

using namespace sizes;

// The same program runs on sizes and on plain integers. It branches, so it leaves guards.
template <class Number>
std::vector<Number> run_random_program(int seed, std::vector<Number> values) {
  using std::max, std::min;
  std::mt19937 random(seed);
  for (int step = 0; step < 8; ++step) {
    const Number x = values[random() % values.size()];
    const Number y = random() % 2 == 0 ? values[random() % values.size()] : Number(static_cast<int>(random() % 19) - 3);
    switch (random() % 10) {
      case 0: values.push_back(x + y); break;
      case 1: values.push_back(x - y); break;
      case 2: values.push_back(step < 4 ? x * y : x); break;
      case 3: values.push_back(y == 0 ? x : x / y); break;
      case 4: values.push_back(y == 0 ? x : x % y); break;
      case 5: values.push_back(y <= 0 ? x : floor_div(x, y)); break;
      case 6: values.push_back(y <= 0 ? x : ceil_div(x, y)); break;
      case 7: values.push_back(min(x, y)); break;
      case 8: values.push_back(max(x, y)); break;
      default: values.push_back(x < y ? x + 1 : x == y ? y * 2 : y);
    }
  }
  return values;
}

TEST(Sizes, AFormulaIsRightWhereverItsGuardsHold) {
  int compared = 0;
  for (int seed = 0; seed < 400; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&] { return static_cast<int64_t>(kLeastSymbol + random() % 12); };
    const Shape examples = {draw(), draw()};
    const GuardScope scope;
    const std::vector<Size> formulas = run_random_program<Size>(seed, {symbol(0, examples[0]), symbol(1, examples[1])});
    Evaluator evaluator(scope.guards());
    const std::vector<Evaluator::Slot> slots = evaluator.add(Sizes(formulas.begin(), formulas.end()));
    ASSERT_TRUE(evaluator.run(examples)) << "seed " << seed;
    for (int trial = 0; trial < 20; ++trial) {
      const Shape numbers = trial == 0 ? examples : Shape{draw(), draw()};
      const std::optional<Shape> found = evaluator.run(numbers);
      if (!found) continue;
      const Shape expected = run_random_program<int64_t>(seed, numbers);
      for (int i = 0; i < length(slots); ++i, ++compared) {
        ASSERT_EQ((*found)[slots[i]], expected[i]) << "seed " << seed;
        ASSERT_EQ(Substitution::with_constants(numbers)(formulas[i]).value(), expected[i]) << "seed " << seed;
      }
    }
  }
  EXPECT_GT(compared, 40000);
}

TEST(Sizes, WhatFormulasDecideLeavesNoGuard) {
  const GuardScope scope;
  const Size batch = symbol(0, 3);
  const Size rows = symbol(1, 50);
  EXPECT_TRUE(batch * rows * 64 / rows == 64 * batch);
  EXPECT_TRUE((rows + 1) * (rows - 1) == rows * rows - 1);
  EXPECT_TRUE(rows * 48 % 16 == 0);
  EXPECT_TRUE(batch * rows > rows && rows != 1);
  EXPECT_TRUE(rows - 1 <= std::numeric_limits<int64_t>::max());
  EXPECT_EQ(scope.guards().size(), 0U);
  EXPECT_TRUE(rows < 64);
  EXPECT_EQ(scope.guards().size(), 1U);
}

TEST(Sizes, ACppFunctionIsTracedOnceForEachBranch) {
  int traces = 0;
  const Fused mean = fuse([&](Value accum) {
    ++traces;
    return sum(accum, {0}) / accum.extent(0) * (accum.extent(0) < 10 ? 1 : 2);
  });
  std::vector<float> ones(std::size_t{40} * 4, 1);
  for (const int64_t rows : {3, 20, 5, 40, 9, 10, 4}) {
    std::vector<float> found(4);
    mean(TensorView{ones.data(), DType::Float32, {rows, 4}}, TensorView{ones.data(), DType::Float32, {4, 4}}, {},
         {TensorView{found.data(), DType::Float32, {4}}});
    EXPECT_EQ(found, std::vector<float>(4, rows < 10 ? 4 : 8)) << rows;
  }
  EXPECT_EQ(traces, 2);
}

}  // namespace
}  // namespace postlude
