#include "export/cutlass/tree.hpp"

namespace postlude::exporting::cutlass {
namespace {

std::string type_of(int id) { return text_of("Node", id); }
std::string variable_of(int id) { return text_of("node", id); }

// For each node, whether everything below it has one user or can be had again.
std::vector<bool> find_trees(const std::vector<Node>& nodes, const std::vector<int>& users) {
  std::vector<bool> is_tree(nodes.size());
  for (int id = 0; id < length(nodes); ++id) {
    is_tree[id] = std::ranges::all_of(
        nodes[id].inputs, [&](int input) { return nodes[input].free || (users[input] == 1 && is_tree[input]); });
  }
  return is_tree;
}

}  // namespace

void print_tree(Code& types, Code& arguments, const std::vector<Node>& nodes) {
  std::vector<int> users(nodes.size());
  for (const Node& node : nodes) {
    for (const int input : node.inputs) ++users[input];
  }
  const std::vector<bool> is_tree = find_trees(nodes, users);

  std::set<int> members;  // of the topological visitor: the roots, what is no tree, and the trees that feed that
  for (int id = 0; id < length(nodes); ++id) {
    const Node& node = nodes[id];
    const bool has_children = is_tree[id] && !node.inputs.empty();
    types.line("using $ = $;$", type_of(id),
               has_children ? fill_in("Tree<$, $>", node.type, join(node.inputs, ", ", type_of)) : node.type,
               node.comment.empty() ? "" : "  // " + node.comment);
    // A tree takes its children's arguments before its own node's.
    arguments.line("const $::Arguments $$;", type_of(id), variable_of(id),
                   has_children
                       ? fill_in("{$, $::Arguments$}", join(node.inputs, ", ", variable_of), node.type, node.arguments)
                       : node.arguments);
    if (users[id] == 0) members.insert(id);
    if (!is_tree[id]) members.insert(node.inputs.begin(), node.inputs.end());
  }

  if (members.size() == 1) {
    types.line("using Root = $;", type_of(*members.begin()));
    arguments.line("const Root::Arguments& root = $;", variable_of(*members.begin()));
    return;
  }
  const auto place = [&](int id) { return text_of(std::distance(members.begin(), members.find(id))); };
  const auto edges = [&](int id) {
    return fill_in("cute::seq<$>", is_tree[id] ? "" : join(nodes[id].inputs, ", ", place));
  };
  types.line("using Edges = cute::tuple<\n    $>;", join(members, ",\n    ", edges));
  types.line("using Root = Topological<Edges,\n    $>;", join(members, ",\n    ", type_of));
  arguments.line("const Root::Arguments root{$};", join(members, ", ", variable_of));
}

}  // namespace postlude::exporting::cutlass
