#pragma once

#include "lowering/lowering.hpp"

namespace postlude::codegen {

/// A load's kind goes by the axes that it varies along, and never by a name.
enum class LoadKind : std::uint8_t { Scalar, Column, Row, Tile };

/// For a load of a product stage.
LoadKind kind_of(const ir::Program& program, ir::ValueId load);

/// The names of the kinds by which each argument is read.
std::map<ir::BufferId, std::vector<std::string>> load_kinds(const lowering::Lowering& lowering);

}  // namespace postlude::codegen
