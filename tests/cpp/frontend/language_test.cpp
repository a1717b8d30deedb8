#include <gtest/gtest.h>

#include <postlude/postlude.hpp>

namespace postlude {
namespace {

class Language : public testing::Test {
 protected:
  std::vector<float> run(const Fused& fused, const std::vector<Argument>& arguments = {}) const {
    std::vector<float> result(6);
    fused(a_, b_, arguments, {{result.data(), DType::Float32, {2, 3}}});
    return result;
  }

  std::string error_of(std::string_view text, const std::vector<Argument>& arguments = {}) const {
    try {
      run(fuse(text, {.target = Target::Reference}), arguments);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  std::vector<float> numbers_ = {1, 2, 3, 4, 1, 0, -1, 0, 1, -1, 10, 20, 30};
  TensorView a_{numbers_.data(), DType::Float32, {2, 2}};
  TensorView b_{&numbers_[4], DType::Float32, {2, 3}};
  TensorView bias_{&numbers_[10], DType::Float32, {3}};
};

TEST_F(Language, AnExpressionTakesItsNamesInOrderAndOutlivesItsText) {
  const Fused fused = fuse(std::string("alpha * relu(accum) + bias"));
  EXPECT_EQ(run(fused, {2.0, bias_}), (std::vector<float>{12, 24, 30, 16, 28, 30}));
  const Report report = fused.with_options({.target = Target::Sm90}).explain(a_, b_, {2.0, bias_});
  EXPECT_EQ(report.loads.at("bias"), std::vector<std::string>{"row"});
}

TEST_F(Language, ADefKeepsItsAugmentedAssignmentsAndDefaults) {
  const Fused fused = fuse(R"(
    def f(accum, shift=2):
        x = accum
        x += shift
        return relu(x)
  )",
                           {.target = Target::Reference});
  EXPECT_EQ(run(fused), (std::vector<float>{3, 4, 0, 5, 6, 0}));
  EXPECT_EQ(run(fused, {std::int64_t{4}}), (std::vector<float>{5, 6, 1, 7, 8, 0}));
}

TEST_F(Language, ErrorsNameTheirCause) {
  EXPECT_EQ(error_of("accum + bias"), "<epilogue>:1: the call gives no argument for bias\naccum + bias\n        ^");
  EXPECT_EQ(error_of("accum + bias", {bias_, 1.0}),
            "the epilogue takes 1 arguments after the product (bias), and was given 2");
  EXPECT_TRUE(error_of("accum.reshape(n, -1)", {std::int64_t{2}})
                  .starts_with("<epilogue>:1: expected a constant integer, not a number that is known only at run"));
}

TEST_F(Language, ACommentMayBeInAnyEncoding) {
  EXPECT_EQ(error_of("accum  # caf\xE9"), "");
  EXPECT_EQ(error_of("accum +  # caf\xE9"), "<epilogue>:1: expected an expression\naccum +  # caf\xE9\n       ^");
}

}  // namespace
}  // namespace postlude
