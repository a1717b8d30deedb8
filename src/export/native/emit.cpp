#include "export/native/emit.hpp"

#include "support/invariant.hpp"

namespace postlude::exporting::native {
namespace {

// Entries that launch the same kernels share a function. What they agree on is written into it, and the rest of their
// numbers are the columns of a table.
class Table {
 public:
  explicit Table(const std::vector<const Entry*>& entries) : entries_(entries), cells_(entries.size()) {
    std::map<std::pair<std::string, Shape>, int> functions;
    std::vector<std::vector<int>> members;
    for (int i = 0; i < length(entries); ++i) {
      Shape slopes;
      for (const Linear& number : entries[i]->numbers) slopes.push_back(number.slope);
      const int function = functions.try_emplace({entries[i]->pattern, slopes}, length(functions)).first->second;
      members.resize(functions.size());
      members[function].push_back(i);
      function_of_.push_back(function);
    }
    for (int function = 0; function < length(members); ++function) add_function(function, members[function]);
  }

  int width() const { return std::max(1, length(std::ranges::max(cells_, {}, &Shape::size))); }

  void print(Code& code) const {
    code.append(functions_.text());
    code.open("\nconst Plan kPlans[] =");
    for (int i = 0; i < length(entries_); ++i) {
      code.line("{$, $, launch_$, {$}},", entries_[i]->rows, entries_[i]->workspace_bytes, function_of_[i],
                join(cells_[i]));
    }
    code.close(";");
  }

 private:
  void add_function(int function, const std::vector<int>& members) {
    const Entry& first = *entries_[members[0]];
    std::map<Shape, int> columns;
    std::vector<std::string> texts;
    for (int placeholder = 0; placeholder < length(first.numbers); ++placeholder) {
      Shape bases;
      for (const int member : members) bases.push_back(entries_[member]->numbers[placeholder].base);
      if (std::ranges::count(bases, bases[0]) == length(bases)) {
        texts.push_back(first.numbers[placeholder].to_string());
        continue;
      }
      const auto [column, fresh] = columns.try_emplace(bases, length(columns));
      for (int i = 0; fresh && i < length(members); ++i) cells_[members[i]].push_back(bases[i]);
      const Linear growth{0, first.numbers[placeholder].slope};
      texts.push_back(fill_in("n[$]$", column->second, growth.slope == 0 ? "" : " + " + growth.to_string()));
    }
    functions_.open("\nvoid launch_$([[maybe_unused]] const Chunk& chunk, [[maybe_unused]] const i64* n)", function);
    functions_.line("[[maybe_unused]] const i64 m = chunk.m;");
    functions_.append(codegen::fill_texts(first.pattern, texts));
    functions_.close();
  }

  const std::vector<const Entry*>& entries_;
  std::vector<Shape> cells_;
  std::vector<int> function_of_;
  Code functions_;
};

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

std::string word_for(const Interface& interface, const Program& program, ir::BufferId id) {
  if (program.constants.contains(id)) return fill_in("launcher.constant(kConstant$)", id);
  const std::string& identifier = interface.parameters[id].identifier;
  return identifier.empty() ? "0" : fill_in("word_of($)", identifier);
}

}  // namespace

Entry entry_of(int64_t rows, const Listing& first, const Listing& second) {
  expect(first.pattern == second.pattern && first.workspace_bytes == second.workspace_bytes,
         "strides that grow with M change only a plan's numbers");
  Entry entry{rows, first.workspace_bytes, first.pattern, {}};
  for (int i = 0; i < length(first.numbers); ++i) {
    const std::optional<Linear> number = Linear::through(first.numbers[i], second.numbers[i]);
    expect(number.has_value(), "a plan's numbers are linear in its strides");
    entry.numbers.push_back(*number);
  }
  return entry;
}

std::string_view build_command(Machine machine) {
  if (machine == Machine::Cpu) return "g++ -O2 -march=native -fopenmp -fwrapv -Wno-psabi -c";
  return machine == Machine::Sm90 ? "nvcc -arch=sm_90a -c" : "nvcc -arch=sm_80 -c";
}

std::string emit_source(const Interface& interface, const Program& program) {
  std::vector<const Entry*> entries = {&program.example};
  for (const std::vector<Entry>& pass : program.passes) {
    for (const Entry& entry : pass) entries.push_back(&entry);
  }
  if (program.finish) entries.push_back(&*program.finish);
  const Table table(entries);

  const bool on_gpu = program.kernels.on_gpu();
  Code code = begin_source(build_command(program.kernels.machine()));
  code.line("\nconstexpr int kNumbers = $;", table.width());
  code.include(on_gpu ? "export/native/kernel/cuda_host.cuh" : "export/native/kernel/cpu_host.hpp");
  code.include("export/native/kernel/chunks.hpp");
  code.line("\nnamespace {");
  if (on_gpu) require_architecture(code, program.kernels.machine());
  code.append(program.kernels.text());
  print_constants(code, program);
  table.print(code);
  code.line("const Program kProgram = {kPlans, kPlans + 1, $, $, $, $};", program.passes.size(),
            program.passes.empty() ? 0 : program.passes[0].size(),
            program.finish ? text_of("kPlans + ", entries.size() - 1) : "nullptr", program.totals_bytes);
  code.line("\n}  // namespace");

  open_entry_points(code, interface, "kProgram.workspace_bytes(m)");
  std::vector<std::string> words;
  words.reserve(interface.parameters.size());
  for (ir::BufferId id = 0; id < length(interface.parameters); ++id) words.push_back(word_for(interface, program, id));
  code.line("Launcher launcher{stream};");
  code.line("const Word words[] = {$};", join(words));
  code.line("return kProgram.run(launcher, m, words, word_of(workspace));");
  code.close();
  return code.text();
}

}  // namespace postlude::exporting::native
