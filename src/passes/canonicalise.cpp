#include "ir/rewriter.hpp"
#include "passes/graph_passes.hpp"

namespace postlude::passes {

ir::Graph canonicalise(const ir::Graph& graph) {
  return ir::rewrite(graph, [](ir::Graph& rewritten, ir::Node node) { return rewritten.add(std::move(node)); });
}

}  // namespace postlude::passes
