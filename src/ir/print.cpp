#include "ir/print.hpp"

#include "support/printable.hpp"
#include "support/text.hpp"

namespace postlude::ir {
namespace {

std::string type_of(const Node& node) {
  return text_of(info(node.dtype).short_name, "[", join(node.shape.examples()), "]");
}

// Graphviz reads escapes and HTML's entities even between quotes, and refuses a very long string.
std::string escape_label(std::string_view text) {
  constexpr std::size_t kShownBytes = 200;
  std::string escaped;
  for (const char c : printable(text, kShownBytes)) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
    if (c == '&') escaped += "amp;";
  }
  return escaped;
}

// `prefix` keeps this graph's nodes apart from those of another in the same drawing.
std::string draw(const Graph& graph, const Labels& labels, const std::string& prefix) {
  std::string text;
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    const std::string label = node.kind == NodeKind::Argument ? labels.arguments.at(node.index) : describe(node);
    text += text_of("  ", prefix, id, " [label=\"", escape_label(label), "\\n", type_of(node), "\"];\n");
    for (const NodeId operand : node.operands) text += text_of("  ", prefix, operand, " -> ", prefix, id, ";\n");
  }
  for (int i = 0; i < length(graph.results()); ++i) {
    const std::string label = i < length(labels.results) ? labels.results[i] : text_of("result ", i);
    text += text_of("  ", prefix, "r", i, " [label=\"", escape_label(label), "\", shape=plain];\n");
    text += text_of("  ", prefix, graph.results()[i], " -> ", prefix, "r", i, ";\n");
  }
  return text;
}

constexpr std::string_view kDrawingStart = "digraph postlude {\n  node [shape=box, style=rounded];\n";

}  // namespace

std::string describe(const Node& node) {
  const std::string_view kind = name_of(node.kind);
  const Sizes dims(node.dims.begin(), node.dims.end());
  switch (node.kind) {
    case NodeKind::Argument: return text_of(kind, " ", node.index);
    case NodeKind::Constant: return text_of(kind, " ", to_string(node.value, node.dtype));
    case NodeKind::Size: return text_of(kind, " ", node.size.example());
    case NodeKind::Pointwise: return text_of(info(node.op).name);
    case NodeKind::Permute: return text_of(kind, " ", to_string(dims));
    case NodeKind::Slice: return text_of(kind, " dim ", dims[0], " from ", node.start.example(), " by ", node.step);
    case NodeKind::Concatenate:
    case NodeKind::Scatter:
    case NodeKind::LastWriter:
    case NodeKind::Gather: return text_of(kind, " dim ", dims[0]);
    case NodeKind::Reduce: return text_of(name_of(node.reduction), " over dims ", to_string(dims));
    case NodeKind::TopK: return text_of(kind, node.reduction == Reduction::Min ? " (smallest)" : "", " dim ", dims[0]);
    case NodeKind::Check: return text_of(kind, " (else ", name_of(node.fault), ")");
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

std::string to_dot(const Graph& graph, const Labels& labels) {
  return text_of(kDrawingStart, draw(graph, labels, "n"), "}\n");
}

std::string to_dot(const Graph& before, const Graph& after, const Labels& labels) {
  const auto panel = [&](const Graph& graph, const std::string& when) {
    return text_of("subgraph cluster_", when, " {\n  label=\"", when, " the passes\";\n", draw(graph, labels, when),
                   "}\n");
  };
  return text_of(kDrawingStart, panel(before, "before"), panel(after, "after"), "}\n");
}

}  // namespace postlude::ir
