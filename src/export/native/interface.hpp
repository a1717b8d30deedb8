#pragma once

#include "codegen/code.hpp"
#include "export/row_range.hpp"
#include "ir/signature.hpp"

namespace postlude::exporting::native {

using codegen::Code;
using codegen::fill_in;

/// Every exported file starts with this, and no other file is ever replaced.
constexpr std::string_view kExportMark = "// Exported by Postlude.";

/// A buffer of the signature, as the exported function takes it.
struct Parameter {
  ir::Buffer buffer;
  std::string identifier{};  // empty if the caller does not pass it
  bool is_result = false;
};

/// The C interface of an export, which every format shares.
struct Interface {
  std::string name;                   // an identifier
  std::vector<Parameter> parameters;  // one for each buffer of the signature
  std::vector<std::pair<ir::BufferId, ir::BufferId>> aliases;
  RowRange rows;
  std::set<ir::BufferId> partly_written{};  // results that must be the same pointer as their alias
};

std::string c_type(const Parameter& parameter);

/// Quotes a name from the user, so that it can only ever be text in a `//` comment.
std::string quoted(std::string_view name);

/// `command` says how to build the source.
std::string header_text(const Interface& interface, std::string_view command);

/// Starts a source file, with the status codes.
Code begin_source(std::string_view command);

/// Defines `<name>_workspace_bytes` as an expression in `m`, and opens `<name>_run` with the checks of its arguments.
void open_entry_points(Code& code, const Interface& interface, const std::string& workspace_bytes);

}  // namespace postlude::exporting::native
