#include <cmath>
#include <list>

#include "cli/flags.hpp"
#include "cli/format.hpp"
#include "cli/runner.hpp"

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

// The products alone. An operand that the function computes becomes a new input of `problem`.
runtime::Request bare_products(Problem& problem) {
  ir::Graph graph = problem.request().graph;
  std::vector<ir::NodeId> products;
  for (ir::NodeId id = 0, end = graph.node_count(); id < end; ++id) {
    ir::Node product = graph[id];
    if (!product.is_product()) continue;
    for (ir::NodeId& operand : std::span(product.operands).first(2)) {
      ir::NodeId source = operand;
      while (graph[source].is_layout()) source = graph[source].operands[0];
      if (graph[source].kind == ir::NodeKind::Argument) continue;
      const ir::Node& computed = graph[operand];
      operand =
          graph.argument(problem.add_input(computed.dtype, computed.shape.values()), computed.dtype, computed.shape);
    }
    products.push_back(graph.add(product));
  }
  if (products.empty()) throw ArgumentError("the function has no product of matrices to compare its time with");
  graph.set_results(products);
  return problem.request_for(graph);
}

double operation_count(const ir::Graph& products) {
  double count = 0;
  for (const ir::NodeId id : products.results()) {
    const int64_t k = products[products[id].operands[0]].shape.back().value();
    count += 2 * static_cast<double>(ir::element_count(products[id].shape).value()) * static_cast<double>(k);
  }
  return count;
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
  Problem bare = problem;
  const runtime::Request products = bare_products(bare);
  bare.fill(0);
  std::list<Contestant> contestants;
  const int64_t compiles = stats().compiles;
  const Contestant& fused = contestants.emplace_back("fused", problem, problem.request());
  const bool cached = stats().compiles == compiles;
  contestants.emplace_back("unfused", problem, unfused(problem.request()));
  const Contestant& product = contestants.emplace_back("product", bare, products);
  race(contestants, seconds);

  const double operations = operation_count(products.graph);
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
