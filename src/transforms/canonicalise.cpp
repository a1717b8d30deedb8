#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::transforms {

ir::Graph canonicalise(const ir::Graph& graph) {
  return ir::rewrite(graph, [](ir::Graph& rewritten, ir::Node node) { return rewritten.add(std::move(node)); });
}

}  // namespace postlude::transforms
