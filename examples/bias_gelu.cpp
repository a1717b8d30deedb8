// A linear layer's bias and GELU in one kernel, on host memory, checked against the reference target.

#include <cmath>
#include <cstdint>
#include <iostream>
#include <postlude/postlude.hpp>
#include <random>
#include <vector>

int main() {
  using postlude::DType;
  using postlude::TensorView;
  using postlude::Value;
  constexpr std::int64_t kM = 64;
  constexpr std::int64_t kN = 192;
  constexpr std::int64_t kK = 48;

  std::mt19937 generator(0);
  const auto random = [&](std::int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
    return values;
  };
  std::vector<float> x = random(kM * kK);
  std::vector<float> weight = random(kN * kK);
  std::vector<float> bias = random(kN);

  const auto run = [&](const postlude::Fused& fused) {
    std::vector<float> y(kM * kN);
    const TensorView a{x.data(), DType::Float32, {kM, kK}};
    const TensorView b{weight.data(), DType::Float32, {kK, kN}, {1, kK}};  // the weight, transposed
    fused(a, b, {TensorView{bias.data(), DType::Float32, {kN}}}, {{y.data(), DType::Float32, {kM, kN}}});
    return y;
  };

  const auto bias_gelu = postlude::fuse([](const Value& accum, const Value& bias) { return gelu(accum + bias); });
  const std::vector<float> found = run(bias_gelu);
  const std::vector<float> expected = run(bias_gelu.with_options({.target = postlude::Target::Reference}));

  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    error = std::hypot(error, found[i] - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  std::cout << "relative error against the reference: " << error / norm << "\n";
  return error / norm < 1e-6 ? 0 : 1;
}
