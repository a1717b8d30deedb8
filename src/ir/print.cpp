#include "ir/print.hpp"

#include "support/text.hpp"

namespace postlude::ir {
namespace {

std::string type_of(const Node& node) { return text_of(info(node.dtype).short_name, "[", join(node.shape), "]"); }

std::string escape_label(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return escaped;
}

}  // namespace

std::string describe(const Node& node) {
  const std::string_view kind = name_of(node.kind);
  const Shape dims(node.dims.begin(), node.dims.end());
  switch (node.kind) {
    case NodeKind::Argument: return text_of(kind, " ", node.index);
    case NodeKind::Constant:
    case NodeKind::Size: return text_of(kind, " ", spell(node.value, node.dtype));
    case NodeKind::Pointwise: return text_of(info(node.op).name);
    case NodeKind::Permute: return text_of(kind, " ", spell(dims));
    case NodeKind::Slice: return text_of(kind, " dim ", dims[0], " from ", node.start, " by ", node.step);
    case NodeKind::Concatenate:
    case NodeKind::Gather: return text_of(kind, " dim ", dims[0]);
    case NodeKind::Reduce: return text_of(name_of(node.reduction), " over dims ", spell(dims));
    default: return text_of(kind);
  }
}

std::string to_text(const Graph& graph) {
  const auto names = [](const std::vector<NodeId>& ids) {
    return join(ids, ", ", [](NodeId id) { return text_of("%", id); });
  };
  std::string text;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph[id];
    text += text_of("%", id, ": ", type_of(node), " = ", describe(node));
    text += node.operands.empty() ? "\n" : text_of(" of ", names(node.operands), "\n");
  }
  return text_of(text, "return ", names(graph.results()), "\n");
}

std::string to_dot(const Graph& graph, const std::vector<std::string>& argument_names) {
  std::string text = "digraph epilogue {\n  node [shape=box, style=rounded];\n";
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    const std::string label = node.kind == NodeKind::Argument ? argument_names.at(node.index) : describe(node);
    text += text_of("  n", id, " [label=\"", escape_label(label), "\\n", type_of(node), "\"];\n");
    for (const NodeId operand : node.operands) text += text_of("  n", operand, " -> n", id, ";\n");
  }
  for (int i = 0; i < length(graph.results()); ++i) {
    text += text_of("  r", i, " [label=\"result ", i, "\", shape=plain];\n  n", graph.results()[i], " -> r", i, ";\n");
  }
  return text + "}\n";
}

}  // namespace postlude::ir
