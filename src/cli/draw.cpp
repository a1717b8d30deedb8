#include "cli/files.hpp"
#include "cli/flags.hpp"
#include "cli/problem.hpp"
#include "ir/print.hpp"
#include "support/system.hpp"

namespace postlude::cli {
namespace {

namespace fs = std::filesystem;

enum class Shown : std::uint8_t { Both, Before, After };

// Graphviz is given only paths of our own, so that no name of the user's can read as one of its options.
std::string rendered(const std::string& dot, const fs::path& output) {
  const std::string suffix = output.extension();
  if (suffix == ".dot" || suffix == ".gv") return dot;
  if (suffix != ".svg" && suffix != ".png" && suffix != ".pdf")
    throw ArgumentError(text_of("--output ends in .dot, .svg, .png or .pdf, and '", output.string(), "' does not"));
  const std::optional<std::string> graphviz = find_program("dot");
  if (!graphviz)
    throw TargetError(text_of("a ", suffix, " file needs Graphviz's dot; install it, or write a .dot file"));
  const TemporaryFolder folder(fs::absolute(fs::temp_directory_path()));
  write_output(folder / "graph", dot, false);
  if (!run_program({*graphviz, "-T" + suffix.substr(1), folder / "graph", "-o", folder / "image"}, folder / "log"))
    throw TargetError("Graphviz failed:\n" + read_input(folder / "log"));
  return read_input(folder / "image");
}

}  // namespace

Outcome draw(const Invocation& invocation) {
  using enum Shown;
  const auto shown = choice<Shown>(invocation, "--only", {{"both", Both}, {"before", Before}, {"after", After}});
  const Problem problem(invocation, [] { return Target::Cpu; });  // the passes are the same for every target
  ir::Labels labels{{}, problem.result_names()};
  for (const Problem::Input& input : problem.inputs()) labels.arguments.push_back(input.name);
  const ir::Graph& before = problem.request().graph;
  const ir::Graph after = transforms::optimise(before, {});
  const std::string dot =
      shown == Both ? to_dot(before, after, labels) : to_dot(shown == Before ? before : after, labels);
  if (!invocation.has("--output")) return {dot, {{"dot", dot}}};
  const std::string path = invocation.value("--output");
  write_output(path, rendered(dot, path), invocation.has("--force"));
  return {text_of("wrote ", path, "\n"), {{"dot", dot}, {"path", path}}};
}

}  // namespace postlude::cli
