// The C++ interface on a GPU, with no framework to make a context or to allocate.

#include <gtest/gtest.h>

#include <postlude/postlude.hpp>
#include <thread>

#include "runtime/cuda_driver.hpp"
#include "support/system.hpp"

namespace postlude {
namespace {

using Floats = std::vector<float>;
using runtime::CudaDevice;

class Gpu : public testing::Test {
 protected:
  static constexpr int64_t kRows = 700;
  static constexpr int64_t kColumns = 136;
  static constexpr int64_t kAxisK = 24;

  void SetUp() override {
    try {
      scope_.emplace(CudaDevice::get(0));
    } catch (const TargetError& error) {
      GTEST_SKIP() << error.what();
    }
    a_ = on_gpu({kRows, kAxisK});
    b_ = on_gpu({kAxisK, kColumns});
    sums_ = on_gpu({kColumns});
  }

  // Filled with integers that are small enough that sums are exact in any order.
  TensorView on_gpu(const Shape& shape) {
    Floats values(ir::element_count(shape).value());
    for (int i = 0; i < length(values); ++i) values[i] = static_cast<float>(i * i % 11 % 5 - 2);
    const int64_t bytes = length(values) * int64_t{sizeof(float)};
    void* const memory = memory_.emplace_back(CudaDevice::allocate(bytes, nullptr)).get();
    CudaDevice::copy(memory, values.data(), bytes);
    return {memory, DType::Float32, shape, {}, Device::cuda()};
  }

  static Floats on_host(const TensorView& view) {
    Floats values(ir::element_count(view.shape).value());
    CudaDevice::copy(values.data(), view.data, length(values) * int64_t{sizeof(float)});
    return values;
  }

  Floats expected_sums() const {
    Floats a = on_host(a_);
    Floats b = on_host(b_);
    Floats sums(kColumns);
    fused_.with_options({.target = Target::Reference})({a.data(), DType::Float32, a_.shape},
                                                       TensorView{b.data(), DType::Float32, b_.shape}, {},
                                                       {{sums.data(), DType::Float32, sums_.shape}});
    return sums;
  }

  template <class... Arguments>
  static void driver(const char* name, Arguments... arguments) {
    ASSERT_EQ(Library::open({"libcuda.so.1"}).value().function<int(Arguments...)>(name)(arguments...), 0) << name;
  }

  std::optional<CudaDevice::Scope> scope_;
  std::vector<CudaDevice::Memory> memory_;
  const Fused fused_ = fuse("sum(relu(accum), dim=[0])");  // its partial sums take workspace
  TensorView a_, b_, sums_;
};

TEST_F(Gpu, ACallFromAThreadWithNoContextAgreesWithTheReference) {
  EXPECT_GT(fused_.explain(a_, b_).workspace_bytes, 0);
  std::thread([&] { fused_(a_, b_, {}, {sums_}); }).join();
  EXPECT_EQ(on_host(sums_), expected_sums());
}

TEST_F(Gpu, AFirstCallIsCapturedWithItsOwnWorkspace) {
  constexpr int kGlobalMode = 0;
  void* stream = nullptr;
  void* graph = nullptr;
  void* replay = nullptr;
  const Floats before = on_host(sums_);
  driver("cuStreamCreate", &stream, 0U);
  driver("cuStreamBeginCapture_v2", stream, kGlobalMode);
  fused_(a_, b_, {}, {sums_}, {.stream = stream});
  driver("cuStreamEndCapture", stream, &graph);
  EXPECT_EQ(on_host(sums_), before);
  driver("cuGraphInstantiateWithFlags", &replay, graph, 0ULL);
  for (int turn = 0; turn < 2; ++turn) {
    driver("cuMemsetD32Async", sums_.data, ~0U, std::size_t{kColumns}, stream);
    driver("cuGraphLaunch", replay, stream);
    EXPECT_EQ(on_host(sums_), expected_sums());
  }
  driver("cuGraphExecDestroy", replay);
  driver("cuGraphDestroy", graph);
  driver("cuStreamDestroy_v2", stream);
}

TEST_F(Gpu, RunningOutOfMemoryIsAnErrorAndTheNextCallWorks) {
  constexpr int64_t kSide = 1 << 19;
  TensorView tall = a_;
  TensorView wide = b_;
  tall.shape = {kSide, kAxisK}, tall.strides = {0, 1};
  wide.shape = {kAxisK, kSide}, wide.strides = {kColumns, 0};
  const CudaDevice::Memory out = CudaDevice::allocate(kSide * sizeof(float), nullptr);
  try {
    fuse("max(accum * permute(accum, indices=(1, 0)), dim=[0])")(
        tall, wide, {}, {{out.get(), DType::Float32, {kSide}, {}, Device::cuda()}});
    ADD_FAILURE() << "a terabyte was allocated";
  } catch (const TargetError& error) {
    EXPECT_NE(std::string(error.what()).find("out of memory"), std::string::npos) << error.what();
  }
  fused_(a_, b_, {}, {sums_});
  EXPECT_EQ(on_host(sums_), expected_sums());
}

}  // namespace
}  // namespace postlude
