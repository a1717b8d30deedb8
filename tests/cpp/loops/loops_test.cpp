// The C++ face of the copy pass. tests/python/loops/test_loops.py covers what it matches and declines.

#include "postlude/loops.hpp"

#include <gtest/gtest.h>

namespace postlude::loops {
namespace {

using Floats = std::vector<float>;

constexpr std::string_view kText = R"(
def pad(src: i32[4], dst: f32[5], n: int):
    with pragma("copy"):
        for i in range(5):
            dst[i] = src[i - 1] if 1 <= i < n else 0.5
)";

Floats written(const Program& program, std::int64_t n, const Function& note = {}) {
  std::vector<std::int32_t> source = {1, 2, 3, 4};
  Floats destination(5, -1);
  program.run({{"src", TensorView{source.data(), DType::Int32, {4}}},
               {"dst", TensorView{destination.data(), DType::Float32, {5}}},
               {"n", n},
               {"note", note}});
  return destination;
}

TEST(Loops, ACopyBecomesADescriptorThatRunsAndPrintsBack) {
  const Injection result = inject_copies(parse(kText));
  EXPECT_TRUE(result.declined.empty());
  const Copy& copy = result.copies.at(0);
  EXPECT_EQ(copy.source.dtype, DType::Int32);
  EXPECT_EQ(copy.source.offset.constant(), Number(0));
  EXPECT_EQ(copy.source.shape.at(0).constant(), std::nullopt);
  EXPECT_EQ(copy.pad_before.at(0).constant(), Number(1));
  EXPECT_EQ(copy.pad_value.constant(), Number(0.5));
  for (const Program& program : {parse(kText), result.program, parse(result.program.str())}) {
    EXPECT_EQ(written(program, 4), (Floats{0.5, 1, 2, 3, 0.5}));
    EXPECT_EQ(written(program, -1), Floats(5, 0.5));
  }
}

TEST(Loops, ACallbackMayDeclineOrReturnACall) {
  const Program program = parse(kText);
  const Injection declined = inject_copies(program, "copy", [](const Copy&) { return std::nullopt; });
  EXPECT_EQ(declined.program.str(), program.str());
  EXPECT_EQ(declined.declined.size(), 1);

  const auto lower = [](const Copy& copy) { return statement("note(src, " + copy.source.shape[0].str() + ")"); };
  std::vector<std::variant<std::int64_t, double, std::string>> heard;
  written(inject_copies(program, "copy", lower).program, 4, [&](const auto& arguments) { heard = arguments; });
  EXPECT_EQ(heard, (decltype(heard){"src", 3}));
}

TEST(Loops, BadTextAndBadArgumentsAreRefused) {
  EXPECT_THROW(parse(""), UnsupportedError);
  EXPECT_THROW(statement("dst[0] ="), UnsupportedError);
  EXPECT_THROW(parse(kText).run({}), ArgumentError);
  const Program fill = parse("def fill(dst: f32[2], i: int): dst[i] = 1");
  Floats memory(4);
  EXPECT_THROW(fill.run({{"dst", TensorView{memory.data(), DType::Float32, {2}}}, {"i", 2}}), ArgumentError);
  EXPECT_THROW(fill.run({{"dst", TensorView{memory.data(), DType::Float32, {2}, {2}}}, {"i", 0}}), ArgumentError);
  EXPECT_THROW(fill.run({{"dst", TensorView{nullptr, DType::Float32, {2}}}, {"i", 0}}), ArgumentError);
  EXPECT_EQ(memory, Floats(4));
}

}  // namespace
}  // namespace postlude::loops
