#include "export/native/emit.hpp"

#include "export/formulas.hpp"

namespace postlude::exporting::native {
namespace {

void print_plans(Code& code, const std::vector<Entry>& entries) {
  const auto print_function = [&](std::string_view type, const std::string& name, const Formulas& formulas,
                                  const std::string& result) {
    code.open("\n$ $([[maybe_unused]] i64 m)", type, name);
    code.line("$return $;", formulas.definitions(), result);
    code.close();
  };
  for (int i = 0; i < length(entries); ++i) {
    Formulas guards(true);
    const std::string holds = join(entries[i].range.conditions(), " &&\n       ", std::ref(guards));
    print_function("bool", text_of("holds_", i), guards, holds.empty() ? "true" : holds);
    Formulas workspace(true);
    const std::string bytes = workspace(entries[i].workspace_bytes);
    print_function("i64", text_of("workspace_bytes_", i), workspace, bytes);
    code.open("\nvoid launch_$([[maybe_unused]] const Call& call, [[maybe_unused]] i64 m)", i);
    code.append(entries[i].launches);
    code.close();
  }
  code.open("\nconst Plan kPlans[] =");
  for (int i = 0; i < length(entries); ++i) {
    code.line("{$, $, holds_$, workspace_bytes_$, launch_$},", entries[i].range.fewest(), entries[i].range.most(), i, i,
              i);
  }
  code.close(";");
}

void print_constants(Code& code, const Program& program) {
  constexpr std::size_t kBytesOnALine = 24;
  for (const auto& [id, bytes] : program.constants) {
    code.open("alignas($) $const unsigned char kConstant$[] =", ir::kFullAlignment,
              program.kernels.on_gpu() ? "__device__ " : "", id);
    for (std::size_t at = 0; at < bytes.size(); at += kBytesOnALine) {
      code.line("$,", join(std::span(bytes).subspan(at, std::min(kBytesOnALine, bytes.size() - at)), ", ",
                           [](std::byte byte) { return text_of(static_cast<int>(byte)); }));
    }
    code.close(";");
  }
}

// The host's pass cannot tell sm_90a from sm_90, which is left to fail at its first launch.
void require_architecture(Code& code, Machine machine) {
  code.line("\nconstexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};");
  code.line("static_assert([] { for (int each : kArchitectures) if (each $) return true; return false; }(),",
            machine == Machine::Sm90 ? "== 900" : ">= 800");
  code.line("              \"build this file with: $\");", build_command(machine));
}

std::string argument_for(const Interface& interface, const Program& program, ir::BufferId id) {
  if (program.constants.contains(id)) return fill_in("launcher.constant(kConstant$)", id);
  const std::string& identifier = interface.parameters[id].identifier;
  return identifier.empty() ? "0" : fill_in("as_argument($)", identifier);
}

}  // namespace

std::string_view build_command(Machine machine) {
  if (machine == Machine::Cpu) return "g++ -O2 -march=native -fopenmp -fwrapv -Wno-psabi -c";
  return machine == Machine::Sm90 ? "nvcc -arch=sm_90a -c" : "nvcc -arch=sm_80 -c";
}

std::string emit_source(const Interface& interface, const Program& program) {
  const bool on_gpu = program.kernels.on_gpu();
  Code code = begin_source(build_command(program.kernels.machine()));
  code.include(on_gpu ? "export/native/kernel/cuda_host.cuh" : "export/native/kernel/cpu_host.hpp");
  code.include("export/native/kernel/plans.hpp");
  code.line("\nnamespace {");
  if (on_gpu) require_architecture(code, program.kernels.machine());
  code.append(program.kernels.text());
  print_constants(code, program);
  print_plans(code, program.entries);
  code.line("\n}  // namespace");

  open_entry_points(code, interface, "workspace_for(kPlans, m)");
  std::vector<std::string> arguments;
  arguments.reserve(interface.parameters.size());
  for (ir::BufferId id = 0; id < length(interface.parameters); ++id)
    arguments.push_back(argument_for(interface, program, id));
  code.line("Launcher launcher{stream};");
  code.line("const Argument arguments[] = {$};", join(arguments));
  code.line("return run_plan(kPlans, {launcher, arguments, as_argument(workspace)}, m);");
  code.close();
  return code.text();
}

}  // namespace postlude::exporting::native
