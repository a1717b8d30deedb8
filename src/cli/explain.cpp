#include "cli/format.hpp"
#include "cli/problem.hpp"
#include "cli/traffic.hpp"
#include "postlude/error.hpp"

namespace postlude::cli {
namespace {

using Dumps = std::vector<std::pair<std::string, std::string>>;

std::string bytes_to_string(double bytes) {
  const char* unit = "bytes";
  for (const char* larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (std::abs(bytes) < 1024) break;
    bytes /= 1024;
    unit = larger;
  }
  return text_of(fixed(bytes, unit[0] == 'b' ? 0 : 1), " ", unit);
}

void add_ir(Outcome& outcome, const Dumps& dumps, const std::string& wanted) {
  std::vector<std::string> passes;
  std::vector<Json> entries;
  for (const auto& [pass, text] : dumps) {
    if (!contains(passes, pass)) passes.push_back(pass);
    if (wanted != pass && wanted != "all") continue;
    outcome.text += text_of("\n# ", pass, "\n", text);
    entries.push_back(Json::object({{"pass", pass}, {"text", text}}));
  }
  if (dumps.empty()) throw ArgumentError("the reference target runs no passes, so --ir has nothing to show");
  if (entries.empty()) throw ArgumentError(text_of("--ir is one of ", join(passes), ", all, and not '", wanted, "'"));
  outcome.json.emplace_back("ir", entries);
}

Json kernel_entry(const codegen::Launch& launch, std::span<const Report::Copy> copies) {
  std::vector<Json> entries;
  for (const Report::Copy& copy : copies)
    entries.push_back(Json::object({{"tensor", copy.tensor}, {"intrinsic", copy.intrinsic}, {"box", copy.box}}));
  return Json::object({{"description", launch.description}, {"copies", entries}});
}

}  // namespace

Outcome explain(const Invocation& invocation) {
  const Problem problem(invocation, best_target_here);
  // Only `auto` speaks of this machine's own GPU. A target by name needs none.
  const bool here = invocation.value("--target", "auto") == "auto";
  const runtime::Request request = here ? on_device(problem.request()) : problem.request();
  const Report report = runtime::explain(request);
  Dumps dumps;
  const runtime::Planned planned = runtime::plan_request(
      request, [&](std::string_view pass, const std::string& text) { dumps.emplace_back(pass, text); });
  const Traffic traffic = traffic_of(planned.optimised, problem.operand_count(), report.workspace_bytes);
  const double saved = traffic.unfused - traffic.fused;

  Outcome outcome = problem.describe();
  outcome.text += text_of(report.text, "saves ", bytes_to_string(saved),
                          problem.operand_count() > 0 ? ": beside a and b it moves " : ": it moves ",
                          bytes_to_string(traffic.fused), ", and a kernel for each operation would move ",
                          bytes_to_string(traffic.unfused), "\n");
  Json::Members loads;
  for (const auto& [name, kinds] : report.loads) loads.emplace_back(name, kinds);
  std::vector<Json> stages;
  std::span copies(report.copies);
  for (const codegen::Launch& launch : planned.plan.launches) {
    stages.push_back(kernel_entry(launch, copies.first(launch.transfers.size())));
    copies = copies.subspan(launch.transfers.size());
  }
  outcome.json.insert(outcome.json.end(), {{"kernels", report.kernels},
                                           {"workspace_bytes", report.workspace_bytes},
                                           {"loads", Json::object(loads)},
                                           {"stages", stages},
                                           {"splits", planned.plan.splits},
                                           {"bytes_saved", saved},
                                           {"key", report.key}});
  if (invocation.has("--ir")) add_ir(outcome, dumps, invocation.value("--ir"));
  if (invocation.has("--source")) {
    outcome.text += "\n" + report.source;
    outcome.json.emplace_back("source", report.source);
  }
  return outcome;
}

}  // namespace postlude::cli
