#include <cmath>
#include <list>

#include "cli/flags.hpp"
#include "cli/format.hpp"
#include "cli/runner.hpp"
#include "frontend/trace.hpp"
#include "ir/product.hpp"

namespace postlude::cli {
namespace {

constexpr int kRounds = 9;

struct Contestant {
  Contestant(std::string name, const Problem& problem, const runtime::Request& request)
      : name(std::move(name)), runner(problem, request) {}

  double median() const { return times[kRounds / 2]; }

  std::string name;
  Runner runner;
  std::vector<double> times;
};

runtime::Request unfused(runtime::Request request) {
  request.options.strict = false;
  request.switches.general = true;
  return request;
}

runtime::Request bare_product(const Problem& problem) {
  const std::vector<ir::Buffer>& buffers = problem.request().signature.buffers;
  frontend::Trace trace;
  return problem.request_for(trace.finish({trace.accumulator(buffers[ir::Signature::kA], buffers[ir::Signature::kB])}));
}

// Taking turns spreads a change of clock speed over all of them. The first half of each turn lets the clock settle.
void race(std::list<Contestant>& contestants, double seconds) {
  const double window = seconds / (2.0 * kRounds * length(contestants));
  for (int round = 0; round < kRounds; ++round) {
    for (Contestant& contestant : contestants) {
      if (round == 0) contestant.runner.time(1);  // which loads the kernels and touches the results' pages
      const double estimate = round == 0 ? contestant.runner.time(2) : contestant.times.back();
      const auto calls = static_cast<int64_t>(window / std::max(estimate, 1e-7));
      if (calls > 0) contestant.runner.time(calls);
      contestant.times.push_back(contestant.runner.time(std::max<int64_t>(calls, 1)));
    }
  }
  for (Contestant& contestant : contestants) std::ranges::sort(contestant.times);
}

}  // namespace

Outcome bench(const Invocation& invocation) {
  const double seconds = amount(invocation, "--seconds", 3600.0).value_or(2);
  Problem problem(invocation, best_target_here);
  problem.fill(0);
  std::list<Contestant> contestants;
  const int64_t compiles = stats().compiles;
  const Contestant& fused = contestants.emplace_back("fused", problem, problem.request());
  const bool cached = stats().compiles == compiles;
  contestants.emplace_back("unfused", problem, unfused(problem.request()));
  const Contestant& product = contestants.emplace_back("product", problem, bare_product(problem));
  race(contestants, seconds);

  const ir::Product sizes = ir::product_of(problem.request().signature);
  const double operations =
      2 * static_cast<double>(ir::element_count(sizes.shape)) * static_cast<double>(sizes.k_extent);
  Outcome outcome = problem.describe();
  outcome.text += text_of("on ", problem.target_name(), ", ", cached ? "loaded from the cache" : "compiled", " in ",
                          fixed(fused.runner.compile_seconds(), 2), " s\n");
  outcome.json.insert(outcome.json.end(), {{"compile_seconds", fused.runner.compile_seconds()}, {"cached", cached}});
  for (const Contestant& each : contestants) {
    const double rate = operations / each.median() / 1e12;
    outcome.text +=
        text_of(std::left, std::setw(8), each.name, fixed(1e3 * each.median(), 4, 11), " ms", fixed(rate, 3, 10),
                " TFLOP/s", fixed(each.median() / product.median(), 2, 7), " x product\n");
    outcome.json.emplace_back(each.name, Json::object({{"seconds", each.median()}, {"tflops", rate}}));
  }
  return outcome;
}

}  // namespace postlude::cli
