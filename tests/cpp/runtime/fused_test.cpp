#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <postlude/postlude.hpp>
#include <thread>

namespace postlude {
namespace {

using Floats = std::vector<float>;

TensorView view(Floats& values, Shape shape, Shape strides = {}) {
  return {values.data(), DType::Float32, std::move(shape), std::move(strides)};
}

// Small enough that sums are exact in any order.
Floats small_integers(std::int64_t count) {
  Floats values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * i % 11 % 5 - 2);
  return values;
}

// Every result, stored as float32.
std::vector<Floats> run(const Fused& fused, const TensorView& a, const TensorView& b,
                        const std::vector<Argument>& arguments = {}, const CallOptions& options = {}) {
  const std::vector<TensorSpec> specs = fused.result_specs(a, b, arguments);
  std::vector<Floats> results(specs.size());
  std::vector<TensorView> views;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    std::int64_t count = 1;
    for (const std::int64_t extent : specs[i].shape) count *= extent;
    results[i].assign(count, NAN);
    views.push_back(view(results[i], specs[i].shape));
  }
  fused(a, b, arguments, views, options);
  return results;
}

Value add_bias(const Value& accum, const Value& bias) { return accum + bias; }

// The product is [[1, 2, -3], [3, 4, -7]].
struct Small : testing::Test {
  Floats a_values = {1, 2, 3, 4};
  Floats b_values = {1, 0, -1, 0, 1, -1};
  Floats bias_values = {10, 20, 30};
  Floats out = Floats(6);
  TensorView a = view(a_values, {2, 2});
  TensorView b = view(b_values, {2, 3});
  TensorView bias = view(bias_values, {3});
};

struct OnEachTarget : Small, testing::WithParamInterface<Target> {
  template <class Function>
  std::vector<Floats> results_of(Function function, const std::vector<Argument>& arguments = {}) {
    return run(fuse(function, {.target = GetParam()}), a, b, arguments);
  }
};

INSTANTIATE_TEST_SUITE_P(Fuse, OnEachTarget, testing::Values(Target::Cpu, Target::Reference),
                         [](const auto& info) { return info.param == Target::Cpu ? "Cpu" : "Reference"; });

TEST_P(OnEachTarget, ResultsMayBeATuplePairArrayOrVector) {
  const std::vector<Floats> expected = {{1, 2, -3, 3, 4, -7}, {1, 2, 0, 3, 4, 0}};
  EXPECT_EQ(results_of([](Value x) { return std::tuple{x, relu(x)}; }), expected);
  EXPECT_EQ(results_of([](Value x) { return std::pair{x, relu(x)}; }), expected);
  EXPECT_EQ(results_of([](const Value& x) { return std::array{x, relu(x)}; }), expected);
  EXPECT_EQ(results_of([](auto x) { return std::vector{x, relu(x)}; }), expected);
}

TEST_P(OnEachTarget, TopKGivesValuesAndIndices) {
  EXPECT_EQ(results_of([](Value x) { return topk(x, 2); }), (std::vector<Floats>{{2, 1, 4, 3}, {1, 0, 1, 0}}));
}

TEST_P(OnEachTarget, RandomNumbersFollowTheirSeed) {
  const auto noisy = [](Value x, Value seed) {
    return std::pair{dropout(x, 0.5, seed), rand({x.extent(0), x.extent(1)}, DType::Float32, seed)};
  };
  const std::vector<Floats> first = results_of(noisy, {std::int64_t{1}});
  EXPECT_EQ(results_of(noisy, {std::int64_t{1}}), first);
  EXPECT_NE(results_of(noisy, {std::int64_t{2}})[1], first[1]);
  EXPECT_EQ(results_of("dropout(accum, seed=seed), rand_like(accum, seed=seed)", {std::int64_t{1}}), first);
  EXPECT_THROW(results_of("dropout(accum)"), UnsupportedError);
}

TEST_P(OnEachTarget, JitTakesAnyNumberOfProducts) {
  const Options options{.target = GetParam()};
  const auto chain = [](Value scale, Value w, Value x) { return scale * matmul(x, relu(matmul(x, w))); };
  for (const Fused& fused :
       {jit(chain, options), jit("def f(scale, w, x): return scale * (x @ relu(x @ w))", options)}) {
    EXPECT_EQ(fused.result_specs({2.0, b, a}).at(0).shape, (Shape{2, 3}));
    fused({2.0, b, a}, {view(out, {2, 3})});
    EXPECT_EQ(out, (Floats{14, 20, 0, 30, 44, 0}));
    EXPECT_THROW(fused.result_specs({2.0, a, b}), ArgumentError);
    EXPECT_THROW(fused.result_specs({b, a}), ArgumentError);
  }
  jit([](Value x, Value y) { return x + y; }, options)({b, bias}, {view(out, {2, 3})});
  EXPECT_EQ(out, (Floats{11, 20, 29, 10, 21, 29}));
}

TEST_P(OnEachTarget, AResultsStridesAreHonoured) {
  fuse(add_bias, {.target = GetParam()})(a, b, {bias}, {view(out, {2, 3}, {1, 2})});
  EXPECT_EQ(out, (Floats{11, 13, 22, 24, 27, 23}));
}

TEST_P(OnEachTarget, AResultMayBeAnArgument) {
  out = {1, 2, 3, 4, 5, 6};
  fuse([](Value x, Value c) { return x * c; }, {.target = GetParam()})(a, b, {view(out, {2, 3})}, {view(out, {2, 3})});
  EXPECT_EQ(out, (Floats{1, 4, -9, 12, 20, -42}));
}

TEST_P(OnEachTarget, AMissingTensorReadsAsItsFill) {
  const Fused fused = fuse(add_bias, {.target = GetParam()});
  EXPECT_EQ(run(fused, a, b, {missing(DType::Float32)})[0], (Floats{1, 2, -3, 3, 4, -7}));
  EXPECT_EQ(run(fused, a, b, {missing(DType::Float32, 0.5)})[0], (Floats{1.5, 2.5, -2.5, 3.5, 4.5, -6.5}));
}

TEST_P(OnEachTarget, OperatorsAndCasts) {
  const auto function = [](Value x) {
    const Value chosen = where((x > 0) & ~(x == 2), -x, 1 - x / 2);
    x += 256;
    return std::tuple{chosen, x.to(DType::BFloat16), clamp(leaky_relu(x - 256, 0.5), -2, 3)};
  };
  const std::vector<Floats> expected = {
      {-1, 0, 2.5, -3, -4, 4.5}, {256, 258, 253, 260, 260, 249}, {1, 2, -1.5, 3, 3, -2}};
  EXPECT_EQ(results_of(function), expected);
}

TEST_P(OnEachTarget, GeluIsTheErfFormUnlessAsked) {
  const std::vector<Floats> found = results_of([](Value x) { return std::pair{gelu(x), gelu_tanh(x)}; });
  EXPECT_NEAR(found[0][2], -0.004049694, 1e-6);
  EXPECT_NEAR(found[1][2], -0.003637392, 1e-6);
}

TEST_P(OnEachTarget, Layouts) {
  const auto function = [](Value x) {
    const std::vector<Value> pieces = split(x, {1, 2}, -1);
    return std::tuple{transpose(x, 0, 1), slice(x, 1, 0, 3, 2), cat({pieces[1], pieces[0]}, 1),
                      index_select(reshape(x, {-1}), 0, 5 - arange(2))};
  };
  const std::vector<Floats> expected = {{1, 3, 2, 4, -3, -7}, {1, -3, 3, -7}, {2, -3, 1, 4, -7, 3}, {-7, 4}};
  EXPECT_EQ(results_of(function), expected);
}

TEST_P(OnEachTarget, IndexCopyWritesACacheInPlace) {
  const auto remember = [](Value x, Value cache) { return index_copy(cache, 0, 2 - 2 * arange(2), x); };
  Floats values(9, 9);
  const TensorView cache = view(values, {3, 3});
  fuse(remember, {.target = GetParam()})(a, b, {cache}, {cache});
  EXPECT_EQ(values, (Floats{3, 4, -7, 9, 9, 9, 1, 2, -3}));
}

TEST_P(OnEachTarget, Reductions) {
  const auto function = [](Value x) {
    return std::tuple{sum(x + 1, {0}), amax(x - 10, {1}), argmin(x, {-1}),
                      var(x, {0}),     all(x > 0, {0}),   prod(x, {0, 1})};
  };
  const std::vector<Floats> expected = {{6, 8, -8}, {-8, -6}, {2, 2}, {2, 2, 8}, {1, 1, 0}, {504}};
  EXPECT_EQ(results_of(function), expected);
}

TEST_F(Small, TakesMatricesSideBySideOrOneForEachGroupOfRows) {
  const Fused fused = fuse(add_bias);
  Floats left = {1, 0};
  Floats right = {0, 1};
  Floats bias = {10, 20};
  Floats out(4, NAN);
  fused(view(a_values, {2, 2}), {view(right, {2, 1}), view(left, {2, 1})}, {view(bias, {2})}, {view(out, {2, 2})});
  EXPECT_EQ(out, (Floats{12, 21, 14, 23}));

  Floats experts = {1, 0, 0, 1};
  std::array<std::int32_t, 2> ends = {1, 2};
  const Matrices by_group = grouped(view(experts, {2, 2, 1}), {ends.data(), DType::Int32, {2}});
  out.resize(2);
  fused(view(a_values, {2, 2}), by_group, {per_group(view(bias, {2, 1}))}, {view(out, {2, 1})});
  EXPECT_EQ(out, (Floats{11, 24}));
}

TEST_F(Small, NumbersAreRunTimeValues) {
  int traces = 0;
  const Fused fused = fuse([&](Value x, Value scale, Value shift) { return ++traces, x * scale + shift; });
  fused(a, b, {2.0, 1}, {view(out, {2, 3})});
  EXPECT_EQ(out, (Floats{3, 5, -5, 7, 9, -13}));
  const Stats before = stats();
  fused(a, b, {-0.5, 3}, {view(out, {2, 3})});
  EXPECT_EQ(out, (Floats{2.5, 2, 4.5, 1.5, 1, 6.5}));
  EXPECT_EQ(traces, 1);
  EXPECT_EQ(stats().compiles + stats().disk_hits, before.compiles + before.disk_hits);
}

TEST_F(Small, ResultSpecsFollowPromotion) {
  a.dtype = b.dtype = DType::BFloat16;
  const Fused fused = fuse([](Value x, Value y, Value scale) {
    return std::tuple{x * scale, x + y, x > 0, argmax(x, {1}, true)};
  });
  const std::vector<TensorSpec> expected = {
      {DType::BFloat16, {2, 3}}, {DType::Float32, {2, 3}}, {DType::Bool, {2, 3}}, {DType::Int64, {2, 1}}};
  EXPECT_EQ(fused.result_specs(a, b, {bias, 0.5}), expected);
}

TEST_F(Small, ExplainNeedsNoGpuAndNoData) {
  const TensorView square{nullptr, DType::BFloat16, {1024, 1024}};
  const TensorView row{nullptr, DType::BFloat16, {1024}};
  const Fused fused = fuse(add_bias);
  const Report hopper = fused.with_options({.target = Target::Sm90}).explain(square, square, {row});
  EXPECT_EQ(hopper.kernels, 1);
  EXPECT_EQ(hopper.workspace_bytes, 0);
  EXPECT_EQ(hopper.loads.at("argument 0"), std::vector<std::string>{"row"});
  EXPECT_EQ(hopper.copies.at(0).intrinsic, "tma.load");
  EXPECT_NE(hopper.key, fused.explain(square, square, {row}).key);
}

TEST_F(Small, BadCallsAreRefusedAndWriteNothing) {
  const Fused fused = fuse(add_bias);
  const TensorView result = view(out, {2, 3});
  TensorView on_gpu = bias;
  on_gpu.device = Device::cuda();
  EXPECT_THROW(fused(a, b, {}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {bias}, {}), ArgumentError);
  EXPECT_THROW(fused(b, b, {bias}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {view(bias_values, {2})}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {view(bias_values, {3}, {1, 1})}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {TensorView{nullptr, DType::Float32, {3}}}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {on_gpu}, {result}), ArgumentError);
  EXPECT_THROW(fused(a, b, {bias}, {view(out, {3, 2})}), ArgumentError);
  EXPECT_THROW(fused(a, b, {bias}, {view(out, {2, 3}, {0, 1})}), ArgumentError);
  EXPECT_THROW(fused(a, b, {bias}, {b}), ArgumentError);
  EXPECT_THROW(fused.with_options({.target = Target::Sm90})(a, b, {bias}, {result}), ArgumentError);
  EXPECT_EQ(out, Floats(6));
}

TEST_F(Small, AValueCannotLeaveItsEpilogue) {
  Value kept = 0;
  fuse([&](Value x) { return kept = x; }).result_specs(a, b);
  EXPECT_THROW(exp(kept), Error);
  EXPECT_THROW(fuse([&](Value x) { return x + kept; }).result_specs(a, b), Error);
}

TEST_F(Small, WhatCannotFuseUsesTheCallersWorkspaceUnlessStrict) {
  const Fused fused = fuse([](Value x) { return x + transpose(x, 0, 1); });
  alignas(256) std::array<std::byte, 4096> memory{};
  std::vector<std::int64_t> requests;
  const auto allocate = [&](std::size_t bytes) {
    requests.push_back(static_cast<std::int64_t>(bytes));
    return std::memset(memory.data(), 0xFF, memory.size());
  };
  EXPECT_EQ(run(fused, a, a, {}, {.allocate_workspace = allocate})[0], (Floats{14, 25, 25, 44}));
  EXPECT_EQ(requests, std::vector{fused.explain(a, a).workspace_bytes});
  EXPECT_NE(memory[0], std::byte{0xFF});
  EXPECT_EQ(run(fused, a, a)[0], (Floats{14, 25, 25, 44}));
  EXPECT_THROW(run(fused, a, a, {}, {.allocate_workspace = [&](std::size_t) { return &memory[1]; }}), ArgumentError);
  EXPECT_THROW(run(fused.with_options({.strict = true}), a, a), UnsupportedError);
}

TEST(Fuse, ManyThreadsAgreeWithTheReferenceOnRaggedBatches) {
  Floats a_values = small_integers(3 * 37 * 19);
  Floats b_values = small_integers(19 * 134);
  const TensorView a = view(a_values, {3, 37, 19});
  const TensorView b = view(b_values, {19, 134}, {1, 19});
  const auto function = [](Value x) {
    const std::vector<Value> halves = chunk(x, 2, -1);
    const Value gated = relu(halves[0]) * halves[1];
    return std::tuple{permute(gated, {2, 0, 1}), sum(gated, {0, 1}), x - amax(x, {-1}, true)};
  };
  const Fused fused = fuse(function, {.strict = true});
  std::array<std::vector<Floats>, 4> found;
  {
    std::vector<std::jthread> threads;
    for (std::vector<Floats>& each : found) threads.emplace_back([&] { each = run(fused, a, b); });
  }
  const std::vector<Floats> expected = run(fused.with_options({.target = Target::Reference}), a, b);
  for (const std::vector<Floats>& each : found) EXPECT_EQ(each, expected);
}

}  // namespace
}  // namespace postlude
