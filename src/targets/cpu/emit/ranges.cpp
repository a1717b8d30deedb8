#include "targets/cpu/emit/ranges.hpp"

namespace postlude::codegen::cpu {
namespace {

// Prints the entry point, and counts the launch's tasks. kernel/ranges.hpp says how they are ordered.
Code emit_run(const lowering::Lowering& lowering, Launch& launch, const std::vector<Launch>& ranges, int threads) {
  Size most_tasks = 1;
  for (const Launch& range : ranges) {
    most_tasks = max(most_tasks, range.blocks);
    launch.local_bytes = max(launch.local_bytes, range.local_bytes);
  }
  const Size shares = min(most_tasks, threads);
  Size places = 0;  // in one share
  for (const Launch& range : ranges) places += ceil_div(range.blocks, shares);
  // Ranges that would each have run without waking any thread still do.
  launch.blocks = 1 + (shares * places - 1) * min(most_tasks - 1, 1);

  ParameterBlock& parameters = launch.parameters;
  const auto number = [&](const std::string& name, const Size& value) { return parameters.add_integer(name, value); };
  Code code;
  const std::string run_prologue = emit_prologue(code, lowering, launch);
  code.open("extern \"C\" void run(const Parameters* parameters, i64 task, char* scratch, Mainloop mainloop)");
  code.append(run_prologue);
  code.line("const Parameters& p = *parameters;");
  const std::string each = number("places_per_task", shares * places / launch.blocks);
  code.open("for (i64 next = task * $; next < (task + 1) * $; ++next)", each, each);
  const std::string in_share = number("places", places);
  const std::string count = number("shares", shares);
  code.line("RangeCursor cursor{$, next / $, next % $, scratch, $};", count, in_share, in_share,
            number("last_range_at", launch.local_bytes));
  for (int i = 0; i < length(ranges); ++i) {
    code.line("if (cursor.enter($, $)) range$::run(&p.range$, cursor.task, scratch, mainloop);", i,
              number(text_of("tasks", i), ranges[i].blocks), i, i);
  }
  code.close_to(0);
  launch.local_bytes += sizeof(int);
  return code;
}

}  // namespace

Launch emit_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges, const Processor& processor,
                   const Switches& switches) {
  SharedLaunch shared;
  std::vector<Launch> own;
  for (lowering::ProductStage& stage : ranges)
    own.push_back(emit_product(lowering, stage, processor, switches, &shared));
  Launch launch;
  std::vector<std::string> descriptions;
  Code body;
  for (int i = 0; i < length(own); ++i) {
    if (own[i].library_source != own[0].library_source) throw lowering::RangesApart{};
    launch.parameters.nest(text_of("range", i), {&own[i].parameters, 1});
    std::ranges::copy(own[i].transfers, std::back_inserter(launch.transfers));
    if (!contains(descriptions, own[i].description)) descriptions.push_back(own[i].description);
    body.line("namespace range$ {\nusing Parameters = decltype(kernel::Parameters::range$);\n$}\n", i, i,
              own[i].source);
  }
  body.append(emit_run(lowering, launch, own, processor.threads).text());
  shared.source.include("targets/cpu/kernel/ranges.hpp");
  Printer printer(ranges[0].program, lowering, launch.parameters, {});
  launch.source = finish_source(std::move(shared.source), printer, body);
  launch.library_source = own[0].library_source;
  launch.description = join(descriptions, "; ");
  launch.sync_buffer = shared.arrivals;
  launch.schedules = own[0].schedules;
  return launch;
}

}  // namespace postlude::codegen::cpu
