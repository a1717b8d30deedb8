#include "ir/rewriter.hpp"
#include "passes/graph_passes.hpp"

namespace postlude::passes {

ir::Graph drop_detaches(const ir::Graph& graph) {
  return rewrite(graph, [](ir::Graph& rewritten, ir::Node node) {
    return rewritten.is_detach(node) ? node.operands[0] : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::passes
