#include <filesystem>

#include "cli/flags.hpp"
#include "cli/problem.hpp"
#include "export/export.hpp"
#include "support/warnings.hpp"

namespace postlude::cli {

Outcome emit(const Invocation& invocation) {
  if (!invocation.has("--output")) throw ArgumentError("emit needs --output, whose stem names the C functions");
  if (!invocation.has("--shape") && !names_a_file(invocation.value("-b")))
    throw ArgumentError("emit needs --shape, since the source is for one N and one K");
  const std::filesystem::path output = invocation.value("--output");
  const auto format = choice<ExportFormat>(invocation, "--format",
                                           {{"native", ExportFormat::Native}, {"cutlass", ExportFormat::Cutlass}});
  const int architecture = amount(invocation, "--architecture", 999).value_or(0);
  // What a build writes must not depend on the machine that it runs on.
  const Problem problem(invocation, [&] {
    if (architecture != 0) return Target::Sm80;  // any GPU will do, as the architecture decides
    if (output.extension() == ".cu" || format == ExportFormat::Cutlass)
      throw ArgumentError("source for a GPU needs its --target");
    return Target::Cpu;
  });
  detail::Exportable exportable{problem.request(),
                                [&](const std::vector<ir::Buffer>& inputs) { return problem.trace(inputs); }};
  for (ir::BufferId id = 0; id < length(problem.inputs()); ++id) {
    if (problem.inputs()[id].is_absent()) exportable.absent.insert(id);
  }
  const exporting::Exported exported = exporting::export_call(exportable, output, format, architecture);
  if (!exported.warning.empty()) warn_once(exported.warning);

  const std::string header = std::filesystem::path(exported.source_path).replace_extension(".h");
  Outcome outcome = problem.describe();
  outcome.text += text_of("wrote ", exported.source_path, " and ", header, "\n");
  outcome.json.insert(outcome.json.end(), {{"source", exported.source_path}, {"header", header}});
  return outcome;
}

}  // namespace postlude::cli
