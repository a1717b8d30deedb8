#include "export/native/interface.hpp"

#include "export/formulas.hpp"
#include "ir/dtype.hpp"

namespace postlude::exporting::native {
namespace {

constexpr int kWorkspaceAlignment = 256;

std::string sizing_declaration(const Interface& interface) {
  return fill_in("size_t $_workspace_bytes(int64_t m)", interface.name);
}

std::string run_declaration(const Interface& interface) {
  std::string list = "int64_t m";
  for (const Parameter& parameter : interface.parameters) {
    if (!parameter.identifier.empty()) list += fill_in(",\n    $ $", c_type(parameter), parameter.identifier);
  }
  return fill_in("postlude_status $_run(\n    $,\n    void* workspace, size_t workspace_bytes, void* stream)",
                 interface.name, list);
}

std::string describe(const Parameter& parameter) {
  const ir::Buffer& buffer = parameter.buffer;
  std::string name = buffer.name;
  std::ranges::replace(name, ' ', '_');
  const std::string label =
      parameter.identifier + (name == parameter.identifier ? "" : ", or " + native::quoted(buffer.name));
  if (buffer.by_value) return label + ": a number";
  return fill_in("$: $, shape ($), strides ($), aligned to $ bytes", label, ir::name_of(buffer.dtype),
                 Formulas()(buffer.shape), Formulas()(buffer.strides), buffer.alignment);
}

// A tensor with no elements may be anywhere.
std::string has_elements(const Parameter& parameter) {
  const Size count = ir::element_count(parameter.buffer.shape);
  return !count.is_constant() ? Formulas()(count) + " > 0" : count == 0 ? "false" : "true";
}

}  // namespace

std::string c_type(const Parameter& parameter) {
  if (parameter.buffer.by_value) return parameter.buffer.dtype == DType::Float64 ? "double" : "int64_t";
  return parameter.is_result ? "void*" : "const void*";
}

std::string quoted(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "\"";
  for (const unsigned char letter : name) {
    // A question mark could start a trigraph.
    if (letter >= ' ' && letter <= '~' && !contains(std::string_view("\"\\?"), letter)) {
      text += static_cast<char>(letter);
    } else {
      text += {'\\', 'x', kDigits[letter / 16], kDigits[letter % 16]};
    }
  }
  return text + "\"";
}

std::string header_text(const Interface& interface, std::string_view command) {
  Code code;
  code.line("$ Build the source beside this header with: $", kExportMark, command);
  code.line("#ifndef POSTLUDE_EXPORT_$\n#define POSTLUDE_EXPORT_$", interface.name, interface.name);
  code.include("export/native/kernel/status.h");
  code.line("\n#ifdef __cplusplus\nextern \"C\" {\n#endif");
  code.line("\n// How much workspace a call needs. It is enough for any smaller m too.");
  code.line("$;", sizing_declaration(interface));
  code.line("\n// Writes the function's results. Its first argument has m rows. Strides count elements.");
  if (interface.rows.fewest() == interface.rows.most()) {
    code.line("//   m: $, and no other number", interface.rows.most());
  } else {
    code.line("//   m: from $ to $", interface.rows.fewest(), interface.rows.most());
  }
  for (const sizes::Guard& guard : interface.rows.conditions()) code.line("//     and $", Formulas()(guard));
  for (const Parameter& parameter : interface.parameters) {
    if (!parameter.identifier.empty()) code.line("//   $", describe(parameter));
  }
  code.line("//   workspace: aligned to $ bytes, and this call's alone until its work is done; null if none is needed",
            kWorkspaceAlignment);
  code.line("//   stream: a cudaStream_t on the current device; the CPU ignores it");
  for (const auto& [argument, result] : interface.aliases) {
    code.line("// $ $ be the same pointer as $.", interface.parameters[result].identifier,
              interface.partly_written.contains(result) ? "must" : "may", interface.parameters[argument].identifier);
  }
  code.line("// A result must overlap nothing else.");
  code.line("$;", run_declaration(interface));
  code.line("\n#ifdef __cplusplus\n}\n#endif\n#endif");
  return code.text();
}

Code begin_source(std::string_view command) {
  Code code;
  code.line("$ Build it with: $", kExportMark, command);
  code.include("export/native/kernel/status.h");
  code.include("export/native/kernel/sizes.hpp");
  return code;
}

void open_entry_points(Code& code, const Interface& interface, const std::string& workspace_bytes) {
  std::string out_of_range = fill_in("m < $ || m > $", interface.rows.fewest(), interface.rows.most());
  code.open("\nextern \"C\" $", sizing_declaration(interface));
  code.line("return $ ? 0 : $;", out_of_range, workspace_bytes);
  code.close();
  code.open("\nextern \"C\" $", run_declaration(interface));
  for (const sizes::Guard& guard : interface.rows.conditions()) out_of_range += fill_in(" || !($)", Formulas()(guard));
  code.line("if ($) return POSTLUDE_BAD_SIZE;", out_of_range);
  code.line("const auto usable = [](const void* at, int alignment) { return at && uintptr_t(at) % alignment == 0; };");
  for (const Parameter& parameter : interface.parameters) {
    const std::string needed = has_elements(parameter);
    if (parameter.identifier.empty() || parameter.buffer.by_value || needed == "false") continue;
    code.line("if ($!usable($, $)) return POSTLUDE_BAD_POINTER;", needed == "true" ? "" : needed + " && ",
              parameter.identifier, parameter.buffer.alignment);
  }
  for (const auto& [argument, result] : interface.aliases) {
    if (!interface.partly_written.contains(result)) continue;
    code.line("if ($ != $) return POSTLUDE_BAD_POINTER;", interface.parameters[result].identifier,
              interface.parameters[argument].identifier);
  }
  code.line("const size_t needed = $_workspace_bytes(m);", interface.name);
  code.line("if (needed > 0 && (workspace_bytes < needed || !usable(workspace, $))) return POSTLUDE_BAD_WORKSPACE;",
            kWorkspaceAlignment);
}

}  // namespace postlude::exporting::native
