#include "frontend/language/script.hpp"
#include "frontend/trace.hpp"
#include "fuzzer.hpp"
#include "transforms/graph_passes.hpp"

namespace {

using namespace postlude;

const std::vector<ir::Buffer> kArguments = {
    {"", DType::Float16, {6}, {1}},        {"", DType::Float64, {}, {}, ir::kFullAlignment, true},
    {"", DType::Int64, {4, 1}, {1, 1}},    {"", DType::Bool, {0, 6}, {6, 1}},
    {"", DType::BFloat16, {4, 6}, {6, 1}}, {"", DType::UInt8, {2, 6, 4}, {24, 4, 1}},
    {"", DType::Int32, {2}, {1}}};
const language::Declarations kExamples = {
    {"accum", {DType::Float32, {1, 4, 6}}}, {"D", {DType::Int8, {4, 6}}}, {"R", {DType::Float32, {4, 1}}}};

void trace_and_optimise(const language::Script& script, const language::Declarations* declarations) {
  frontend::Trace trace;
  trace.draws().call_seed = trace.argument(0, {"seed", DType::Int64, {}, {}});
  std::optional<Value> product;
  if (script.form == language::Form::Epilogue) {
    product = matmul(trace.argument(1, {"a", DType::Float32, {4, 2}, {2, 1}}),
                     trace.argument(2, {"b", DType::Float32, {2, 6}, {6, 1}}));
  }
  std::vector<std::optional<language::Datum>> arguments;
  for (int i = 0; i < length(script.arguments); ++i)
    arguments.emplace_back(trace.argument(3 + i, kArguments[i % kArguments.size()]));
  transforms::optimise(trace.finish(language::evaluate(script, product, arguments, declarations).values), {});
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  allowing_refusal([&] {
    trace_and_optimise(language::parse({{data, size}, "fuzzed"}, language::Form::Function), nullptr);
  });
  return allowing_refusal([&] {
    const language::Script script = language::parse({{data, size}, "fuzzed"}, language::Form::Epilogue);
    allowing_refusal([&] { trace_and_optimise(script, nullptr); });
    trace_and_optimise(script, &kExamples);
  });
}
