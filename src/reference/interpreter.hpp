#pragma once

#include <span>

#include "ir/graph.hpp"
#include "ir/signature.hpp"

namespace postlude::reference {

/// Runs the graph as written, one whole tensor at a time, in float64 with the declared roundings. Every other target
/// is tested against it, so it shares no code with the passes. `arguments` address host memory.
void interpret(const ir::Graph& graph, const ir::Signature& signature, std::span<const ir::KernelArgument> arguments);

}  // namespace postlude::reference
