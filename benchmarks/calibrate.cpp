// Fits the constants of the GPU's cost model to the times that `shapes.py --schedules N --times FILE` measured, and
// writes them into their header. It needs no GPU. docs/architecture.md has the commands.

#include <array>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <regex>
#include <sstream>

#include "codegen/plan.hpp"
#include "support/text.hpp"
#include "targets/cuda/schedule/candidates.hpp"

namespace {

using namespace postlude;
using namespace postlude::codegen;
using namespace postlude::codegen::cuda;

constexpr double kSecondsPerCycle = 0.6e-9;  // which keeps the model's fixed constants in scale with the fitted ones
constexpr double kInertia = 0.1;
constexpr int kTrials = 40000;

using Numbers = std::array<double, sizeof(Rates) / sizeof(double)>;

// With std::bit_cast here, GCC 12 at -O2 gives the same loss whatever the numbers are.
template <class To, class From>
To copy_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

struct Measurement {
  std::string name;
  Candidate candidate;
  int k_splits;
  double seconds;
};

// Schedules that were timed against each other, at one shape.
struct Race {
  std::string label;
  Gpu gpu;
  ProductSizes sizes;
  double weight;
  std::vector<Measurement> measurements{};
};

// Plans nothing, and keeps the product's candidates.
class Lister final : public Target {
 public:
  Lister(const Settings& settings, std::vector<Candidate>& found)
      : settings_(settings), target_(make_target(settings)), found_(found) {}

  std::string name() const override { return target_->name(); }
  lowering::OperandSupport operand_support() const override { return target_->operand_support(); }
  lowering::TileLimits limits(const lowering::Product& product) const override { return target_->limits(product); }
  bool may_share_launch(const lowering::Ranges& /*ranges*/) const override { return false; }
  Launch plan_ranges(lowering::Lowering& /*lowering*/, lowering::Ranges& /*ranges*/) const override { return {}; }
  Launch plan_loop(lowering::Lowering& /*lowering*/, const lowering::LoopStage& /*stage*/) const override { return {}; }
  Launch plan_product(lowering::Lowering& lowering, lowering::ProductStage& stage) const override {
    found_ = list_candidates(lowering, stage, prepare_operands(lowering, stage, settings_), settings_);
    return {};
  }

 private:
  Settings settings_;
  std::unique_ptr<Target> target_;
  std::vector<Candidate>& found_;
};

std::map<std::string, Measurement> schedules_of(const std::string& layout, int64_t m, int64_t n, int64_t k, Gpu gpu) {
  constexpr DType kDType = DType::BFloat16;
  ir::Graph graph;
  const ir::NodeId a = graph.argument(0, kDType, {m, k});
  graph.set_results({graph.matmul(a, graph.argument(1, kDType, {k, n}))});
  const ir::Signature signature{{{"a", kDType, {m, k}, layout == "weight_gradient" ? Shape{1, m} : Shape{k, 1}},
                                 {"b", kDType, {k, n}, layout == "forward" ? Shape{1, k} : Shape{n, 1}},
                                 {"result", kDType, {m, n}, {n, 1}}},
                                2};
  std::vector<Candidate> candidates;
  const sizes::GuardScope unused;
  make_plan(graph, signature, Lister({gpu, kSm90, false, false, {}}, candidates), false, {});
  std::map<std::string, Measurement> named;
  for (Candidate candidate : candidates) {
    candidate.penalty = 1;  // it also stands for the time to compile, which was not measured
    for (int k_splits = 1; k_splits <= candidate.most_k_splits; ++k_splits) {
      const std::string name = candidate.tiling.name(k_splits);
      named.emplace(name, Measurement{name, candidate, k_splits, 0});
    }
  }
  return named;
}

// A line is: multiprocessors, GB/s, layout, M, N, K, the method, a schedule, and its seconds.
void read_races(const char* path, std::vector<Race>& races) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error(text_of("cannot read ", path));
  Gpu gpu = Gpu::typical(90);
  std::string layout;
  std::string method;
  std::string name;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  double seconds = 0;
  std::map<std::string, Measurement> named;
  while (file >> gpu.multiprocessors >> gpu.memory_gbps >> layout >> m >> n >> k >> method >> name >> seconds) {
    gpu.installed_multiprocessors = gpu.multiprocessors;
    const std::string label = text_of(layout, ":", m, "x", n, "x", k, " ", method);
    if (races.empty() || races.back().label != label) {
      races.push_back({label, gpu, {m, k, 1, 0}, method == "race" ? 1 : 0.5});
      named = schedules_of(layout, m, n, k, gpu);
    }
    if (named.contains(name)) races.back().measurements.emplace_back(named.at(name)).seconds = seconds;
  }
  std::erase_if(races, [](const Race& race) { return race.measurements.size() < 2; });
}

struct Score {
  double loss = 0;
  double regret = 0;  // the logarithm of the chosen schedule's time over the fastest one's
  const Measurement* chosen = nullptr;
  const Measurement* fastest = nullptr;
};

// Only the order matters, and most of all among the fastest. So the loss is the regret of a slightly random choice,
// plus the errors that are left once the race's mean error is taken away.
Score score(const Race& race, const Rates& rates) {
  constexpr double kRandomness = 0.015;
  Score result{.fastest = &*std::ranges::min_element(race.measurements, {}, &Measurement::seconds)};
  std::vector<double> estimates;
  for (const Measurement& each : race.measurements) {
    const double cycles = estimate_cycles(each.candidate, each.k_splits, race.sizes, race.gpu, rates);
    estimates.push_back(std::log(cycles * kSecondsPerCycle / result.fastest->seconds));
  }
  const auto least = std::ranges::min_element(estimates);
  result.chosen = &race.measurements[least - estimates.begin()];
  result.regret = std::log(result.chosen->seconds / result.fastest->seconds);
  double chances = 0;
  double regrets = 0;
  double weights = 0;
  double errors = 0;
  double squares = 0;
  for (int i = 0; i < length(estimates); ++i) {
    const double slower = std::log(race.measurements[i].seconds / result.fastest->seconds);
    const double chance = std::exp((*least - estimates[i]) / kRandomness);
    const double weight = 1 / (1 + 100 * std::pow(std::min(slower, estimates[i] - *least), 2));
    const double error = estimates[i] - slower;
    chances += chance, regrets += chance * slower * (1 + 10 * slower);
    weights += weight, errors += weight * error, squares += weight * error * error;
  }
  const double mean = errors / weights;
  result.loss = race.weight * (regrets / chances + 10 * (squares / weights - mean * mean) + 0.5 * mean * mean);
  return result;
}

double loss_of(const std::vector<Race>& races, const Numbers& numbers) {
  const auto rates = copy_as<Rates>(numbers);
  const auto before = copy_as<Numbers>(Rates{});
  double total = 0;
  for (const Race& race : races) total += score(race, rates).loss;
  // A constant that the times say little about stays near its present value.
  for (std::size_t i = 0; i < numbers.size(); ++i) total += kInertia * std::pow(std::log(numbers[i] / before[i]), 2);
  return total;
}

// Short races hide what a schedule costs in power, so these rates are chosen by races in the steady state instead.
Numbers with_steady_rates(const Numbers& numbers) {
  auto rates = copy_as<Rates>(numbers);
  for (const auto rate :
       {&Rates::mma_energy, &Rates::operand_energy, &Rates::fill_energy, &Rates::l2_energy, &Rates::memory_energy,
        &Rates::idle_energy, &Rates::multicast_latency, &Rates::ping_pong_gap, &Rates::ping_pong_clock})
    rates.*rate = Rates{}.*rate;
  return copy_as<Numbers>(rates);
}

// Scales a few constants at random, and keeps each change that helps.
Numbers fit(const std::vector<Race>& races, Numbers best) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same times should give the same constants
  std::normal_distribution<double> normal;
  double least = loss_of(races, best);
  for (int trial = 0; trial < kTrials; ++trial) {
    Numbers tried = best;
    const double spread = std::exp(normal(random) - 2.5);
    for (int i = 0; i <= trial % 3; ++i) tried.at(random() % tried.size()) *= std::exp(spread * normal(random));
    tried = with_steady_rates(tried);
    if (const double loss = loss_of(races, tried); loss < least) least = loss, best = tried;
  }
  return best;
}

void report(const std::vector<Race>& races, const Numbers& numbers) {
  double regret = 0;
  for (const Race& race : races) {
    const Score found = score(race, copy_as<Rates>(numbers));
    regret += found.regret;
    if (found.regret > 0.05) {
      std::cout << "  " << race.label << ": " << found.chosen->name << " takes " << std::exp(found.regret) << " of "
                << found.fastest->name << "\n";
    }
  }
  std::cout << "The chosen schedule takes " << std::exp(regret / length(races))
            << " of the fastest one's time, in geometric mean. The loss is " << loss_of(races, numbers) << ".\n";
}

void rewrite(const char* path, const Numbers& numbers) {
  std::ifstream header(path);
  std::ostringstream text;
  text.precision(3);
  const std::regex member(R"((  double \w+ = )[^;]+(;.*))");
  std::size_t count = 0;
  for (std::string line; std::getline(header, line); text << "\n") {
    std::smatch parts;
    if (std::regex_match(line, parts, member)) {
      text << parts[1] << numbers.at(count++) << parts[2];
    } else {
      text << line;
    }
  }
  if (count != numbers.size()) throw std::runtime_error(text_of(path, " is not the header that declares Rates"));
  std::ofstream(path) << text.str();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) throw std::runtime_error("usage: calibrate src/targets/cuda/schedule/rates.hpp TIMES...");
  std::vector<Race> races;
  for (int i = 2; i < count; ++i) read_races(arguments[i], races);
  if (races.empty()) throw std::runtime_error("there are no times of two schedules at one shape");
  std::cout.precision(4);
  const auto before = copy_as<Numbers>(Rates{});
  report(races, before);
  const Numbers after = fit(races, before);
  report(races, after);
  rewrite(arguments[1], after);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
