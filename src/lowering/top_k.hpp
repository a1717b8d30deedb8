#pragma once

// A top-k is found in one of three ways. A tile that holds whole rows finds a few itself, and its epilogue goes on with
// them. Otherwise tiles leave `Candidates`, and a loop stage selects among those. On the general path, that stage
// selects among all of the values.

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// The `TopK` node of a node that `is_top_k`.
inline ir::NodeId top_k_of(const ir::Graph& graph, ir::NodeId id) {
  return graph[id].kind == ir::NodeKind::TopK ? id : graph[id].operands[1];
}

/// The instruction for a `TopK` node's list, which still needs its operands and axes.
ir::Instruction list_for(const ir::Graph& graph, ir::NodeId top);

/// For a product stage: stores what each tile knows of a top-k. Throws `Unfusable`.
ir::Program scalarise_candidates(Lowering& lowering, ir::NodeId top, const Candidates& candidates);

/// Throws `Unfusable` unless each of a product stage's lists is along its columns, in their order, and is read only
/// at constant places.
void require_lists_along_columns(const ir::Program& program);

/// Gives each line's candidates `pitch` places in both buffers, of which the first `count` are read.
void lay_out_candidates(Lowering& lowering, ProductStage& stage, Candidates& candidates, const Size& count,
                        const Size& pitch);

/// The candidates that a stage stores, each with its list's instruction.
std::vector<std::pair<Candidates*, ir::Instruction>> candidates_of(Lowering& lowering, const ProductStage& stage);

/// Adds a stage that sets every bit of a buffer of 32-bit words, for a launch that already has its `sync_buffer`.
void fill_with_ones(Lowering& lowering, ir::BufferId buffer);

/// Adds the stage that stores a top-k, unless there is one.
Selection select_top_k(Lowering& lowering, ir::NodeId top);

/// Has such stages write the pending outputs that are a top-k's values or positions.
void select_into_outputs(Lowering& lowering);

/// The first instruction with this opcode.
std::optional<ir::ValueId> find_opcode(const ir::Program& program, ir::Opcode opcode);

inline bool has_lists(const ir::Program& program) {
  return find_opcode(program, ir::Opcode::TopK) || find_opcode(program, ir::Opcode::PartialTopK);
}

}  // namespace postlude::lowering
