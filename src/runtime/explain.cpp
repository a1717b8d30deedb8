#include "ir/print.hpp"
#include "runtime/compilation.hpp"
#include "runtime/tuning.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::runtime {
namespace {

Report::Copy describe(const codegen::Transfer& transfer, const codegen::Plan& plan) {
  Report::Copy copy{plan.buffers[transfer.descriptor.buffer].name, transfer.intrinsic, {}};
  for (const codegen::CopyDescriptor::Dimension& dimension : transfer.descriptor.dimensions)
    copy.box.insert(copy.box.begin(), dimension.box.example());
  return copy;
}

}  // namespace

Report explain(const Request& request) {
  const sizes::GuardScope scope;
  const Planned planned = plan_request(as_last_tuned(request));
  expect(sizes::Evaluator(scope.guards()).run(request.numbers).has_value(), "a plan's guards hold for its own call");
  const codegen::Plan& plan = planned.plan;
  Report report;
  report.kernels = length(plan.launches);
  report.workspace_bytes = plan.workspace_bytes.example();
  report.text =
      text_of("target ", planned.target, ": ", report.kernels, report.kernels == 1 ? " kernel, " : " kernels, ",
              report.workspace_bytes, " bytes of workspace\n");

  std::vector<std::string> names;
  if (request.epilogue.operand_count > 0) report.loads[request.epilogue.accumulator_name] = {"accumulator"};
  for (ir::BufferId id = 0; id < request.signature.input_count; ++id) {
    const std::string& name = names.emplace_back(request.signature.buffers[id].name);
    if (id < request.epilogue.operand_count) continue;
    const auto kinds = plan.loads.find(id);
    report.loads[name] = kinds == plan.loads.end() ? std::vector<std::string>{} : kinds->second;
    if (kinds != plan.loads.end()) report.text += text_of("load ", name, ": ", join(kinds->second), "\n");
  }
  for (int i = 0; i < report.kernels; ++i) {
    const codegen::Launch& launch = plan.launches[i];
    report.text += text_of("kernel ", i + 1, ": ", launch.description, "\n");
    for (const codegen::Transfer& transfer : launch.transfers) {
      const Report::Copy& copy = report.copies.emplace_back(describe(transfer, plan));
      report.text += text_of("  copy ", transfer.descriptor.stores ? "to " : "from ", copy.tensor, ": ", copy.intrinsic,
                             ", box ", join(copy.box, "x"), "\n");
    }
    report.source += text_of("// Kernel ", i + 1, "\n", launch.source);
    if (!launch.library_source.empty())
      report.source += text_of("// Mainloop of kernel ", i + 1, "\n", launch.library_source);
  }
  for (const std::string& value : plan.intermediates) report.text += text_of("stored: ", value, "\n");
  for (const std::string& reason : plan.splits) report.text += text_of("split: ", reason, "\n");
  if (!request.fixed_by.empty())
    report.text += text_of("each new size is traced: a plain number is needed at ", request.fixed_by, "\n");
  report.key = digest(text_of(planned.target, planned.architecture,
                              plan.launches.empty() ? ir::to_text(planned.optimised) : report.source));
  report.dot = ir::to_dot(planned.optimised, {names});
  return report;
}

}  // namespace postlude::runtime
