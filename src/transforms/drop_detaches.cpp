#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::transforms {

ir::Graph drop_detaches(const ir::Graph& graph) {
  return rewrite(graph, [](ir::Graph& rewritten, ir::Node node) {
    const bool is_mark = rewritten.is_detach(node) || node.kind == ir::NodeKind::Composite;
    return is_mark ? node.operands[0] : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::transforms
