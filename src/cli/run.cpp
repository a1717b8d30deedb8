#include <algorithm>
#include <cstdint>

#include "cli/agreement.hpp"
#include "cli/files.hpp"
#include "cli/flags.hpp"
#include "cli/format.hpp"
#include "cli/npy.hpp"
#include "cli/runner.hpp"

namespace postlude::cli {
namespace {

namespace fs = std::filesystem;

// Checked before anything runs, so that no work is lost and no set of results is half saved.
std::vector<fs::path> output_paths(const Invocation& invocation, const std::vector<std::string>& names) {
  if (!invocation.has("--output")) return {};
  const fs::path output = invocation.value("--output");
  const bool is_file = has_suffix(output.native(), ".npy");
  if (output.empty()) throw ArgumentError("--output is empty");
  if (is_file && names.size() > 1)
    throw ArgumentError(text_of("the function has ", names.size(), " results, so --output must be a folder"));
  std::vector<fs::path> paths;
  for (const std::string& name : names)
    require_vacant(paths.emplace_back(is_file ? output : output / (name + ".npy")), invocation.has("--force"));
  return paths;
}

// Someone who gives real data means a real result, so a random argument must then be asked for.
void require_declarations(const Problem& problem) {
  if (std::ranges::none_of(problem.inputs(), &Problem::Input::is_from_file)) return;
  for (const Problem::Input& input : problem.inputs()) {
    if (!input.is_undeclared) continue;
    throw ArgumentError(text_of("the ", problem.noun(), " needs ", input.name, ": give ", input.name,
                                "=FILE.npy or a number, ", input.name, "=none for zeros, or ", input.name,
                                "=N for random data"));
  }
}

}  // namespace

Outcome run(const Invocation& invocation) {
  const std::optional<double> tolerance = amount(invocation, "--tolerance", 1.0);
  if (tolerance && invocation.has("--no-check")) throw ArgumentError("--tolerance has no use with --no-check");
  Problem problem(invocation, best_target_here);
  require_declarations(problem);
  const std::vector<std::string> names = problem.result_names();
  const std::vector<fs::path> paths = output_paths(invocation, names);
  problem.fill(amount<int64_t>(invocation, "--seed", UINT32_MAX).value_or(0));
  const std::vector<Array> results = Runner(problem, problem.request()).results();
  for (int i = 0; i < length(paths); ++i) write_output(paths[i], to_npy(results[i]), invocation.has("--force"));
  const auto agreements = invocation.has("--no-check") ? std::vector<Agreement>{} : check(problem, results, tolerance);

  Outcome outcome = problem.describe();
  std::vector<Json> entries;
  for (int i = 0; i < length(results); ++i) {
    outcome.text += text_of(names[i], ": ", results[i].type(), " on ", problem.target_name());
    Json::Members entry = {{"name", names[i]}, {"dtype", ir::name_of(results[i].dtype)}, {"shape", results[i].shape}};
    if (!agreements.empty()) {
      const Agreement& agreement = agreements[i];
      if (!agreement.holds()) outcome.status = Status::Disagreement;
      outcome.text += text_of(agreement.holds() ? ", agrees" : ", DISAGREES", " with the reference (error ",
                              scientific(agreement.error), ", tolerance ", scientific(agreement.tolerance), ")");
      entry.insert(entry.end(),
                   {{"agrees", agreement.holds()}, {"error", agreement.error}, {"tolerance", agreement.tolerance}});
    }
    if (!paths.empty()) {
      outcome.text += text_of(", saved as ", paths[i].string());
      entry.emplace_back("path", paths[i].string());
    }
    outcome.text += "\n";
    entries.push_back(Json::object(entry));
  }
  outcome.json.emplace_back("results", entries);
  return outcome;
}

}  // namespace postlude::cli
