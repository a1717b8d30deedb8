#include <gtest/gtest.h>

#include <postlude/postlude.hpp>

#include "runtime/system.hpp"

namespace postlude {
namespace {

class Export : public testing::Test {
 protected:
  std::string text(std::string_view name) const { return runtime::read_file(folder / name).value_or(""); }

  runtime::TemporaryFolder folder{std::filesystem::temp_directory_path()};
  TensorView square{nullptr, DType::Float32, {16, 16}};
  TensorView vector{nullptr, DType::Float32, {16}};
};

TEST_F(Export, TakesWhatTheCallTookLessWhatWasMissing) {
  const Fused fused = fuse([](Value accum, Value absent, Value scale, Value row, Value column) {
    return (accum + absent) * scale + row + reshape(column, {-1, 1});
  });
  const Report report = fused.explain(square, square, {missing(DType::Float32), 2.0, vector, vector});
  EXPECT_EQ(report.export_to(folder / "scaled"), folder / "scaled.cpp");
  const std::string header = text("scaled.h");
  EXPECT_EQ(header.find("argument_0"), std::string::npos);
  for (const char* expected : {"postlude_status scaled_run(", "double argument_1", "argument_2: float32, shape (16)",
                               "argument_3: float32, shape (m)", "result_0: float32, shape (m, 16)"}) {
    EXPECT_NE(header.find(expected), std::string::npos) << expected;
  }
}

TEST_F(Export, NeedsAReportFromExplain) { EXPECT_THROW(Report{}.export_to(folder / "empty"), ArgumentError); }

}  // namespace
}  // namespace postlude
