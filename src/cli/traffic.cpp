#include "cli/traffic.hpp"

namespace postlude::cli {

using namespace ir;

Traffic traffic_of(const Graph& graph, int operand_count, int64_t workspace_bytes) {
  const auto bytes_in = [&](NodeId id) {
    return static_cast<double>(element_count(graph[id].shape).value()) * bytes_of(graph[id].dtype);
  };
  Traffic traffic{0, 2 * static_cast<double>(workspace_bytes)};
  std::vector<double> memory(graph.node_count());  // what reading each node would touch
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    double read = 0;
    for (const NodeId operand : node.operands) read += memory[operand];
    switch (node.kind) {
      case NodeKind::Constant:
      case NodeKind::Size:
      case NodeKind::RowGroup:
      case NodeKind::Iota: break;
      case NodeKind::Argument:
        traffic.fused += memory[id] = node.shape.empty() || node.index < operand_count ? 0 : bytes_in(id);
        break;
      case NodeKind::Check:
      case NodeKind::Composite:
      case NodeKind::Bitcast:
      case NodeKind::Relabel: memory[id] = read; break;
      case NodeKind::Reshape:
      case NodeKind::Permute:
      case NodeKind::Slice:
      case NodeKind::Broadcast: memory[id] = std::min(read, bytes_in(id)); break;
      case NodeKind::MatMul:
      case NodeKind::GroupedMatMul:
      case NodeKind::KGroupedMatMul:
      case NodeKind::Pointwise:
      case NodeKind::Cast:
      case NodeKind::Concatenate:
      case NodeKind::Reduce:
      case NodeKind::Scatter:
      case NodeKind::LastWriter:
      case NodeKind::TopK:
      case NodeKind::Gather:
        memory[id] = bytes_in(id);
        traffic.unfused += read + memory[id];
        break;
    }
  }
  for (const NodeId result : graph.results()) traffic.fused += bytes_in(result);
  return traffic;
}

}  // namespace postlude::cli
