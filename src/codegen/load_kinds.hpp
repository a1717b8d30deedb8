#pragma once

#include "lowering/lowering.hpp"

namespace postlude::codegen {

/// A load's kind goes by the axes that it varies along, and never by a name.
enum class LoadKind : std::uint8_t { Scalar, Column, Row, Tile };

/// For a load of a product stage.
LoadKind kind_of(const ir::Program& program, ir::ValueId load);

/// The names of the kinds by which each input is read.
using LoadKinds = std::map<ir::BufferId, std::vector<std::string>>;

/// Adds those of the current segment.
void add_load_kinds(const lowering::Lowering& lowering, LoadKinds& kinds);

}  // namespace postlude::codegen
