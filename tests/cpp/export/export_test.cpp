#include <gtest/gtest.h>

#include <postlude/postlude.hpp>

#include "support/system.hpp"

namespace postlude {
namespace {

class Export : public testing::Test {
 protected:
  std::string text(std::string_view name) const { return read_file(folder / name).value_or(""); }

  TemporaryFolder folder{std::filesystem::temp_directory_path()};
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

TEST_F(Export, TakesTheRowsAtWhichItsGuardsHold) {
  const auto range_of = [&](const Fused& fused) {
    fused.explain(square, square).export_to(folder / "rows");
    const std::string header = text("rows.h");
    const std::size_t start = header.find("m: ");
    return header.substr(start, header.find('\n', start) - start);
  };
  const std::string any_m = range_of(fuse([](Value accum) { return sum(softmax(accum, 1), {0}); }));
  EXPECT_EQ(any_m, "m: from 0 to 1099511627776");
  EXPECT_EQ(range_of(fuse("accum.reshape(accum.shape[0], 2, 8)[:, 0] * accum.shape[0]")), any_m);
  EXPECT_EQ(range_of(fuse([](Value accum) {
              return reshape(accum, {accum.extent(0), 2, 8}) / accum.extent(0);
            })),
            any_m);
  EXPECT_EQ(range_of(fuse([](Value accum) { return accum / accum.shape()[0]; })), "m: 16, and no other number");
  EXPECT_EQ(range_of(fuse("accum * (accum.shape[0] < 20)")), "m: from 0 to 19");
  // A C++ function's branch looks like any of the compiler's, so its other side is traced too.
  EXPECT_EQ(range_of(fuse([](Value accum) { return accum.extent(0) < 20 ? accum : tanh(accum); })), any_m);
  EXPECT_NE(text("rows.cpp").find("tanh(v"), std::string::npos);
}

TEST_F(Export, NeedsAReportFromExplain) { EXPECT_THROW(Report{}.export_to(folder / "empty"), ArgumentError); }

}  // namespace
}  // namespace postlude
