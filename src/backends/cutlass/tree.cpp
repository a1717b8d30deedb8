#include "backends/cutlass/tree.hpp"

namespace postlude::backends::cutlass {
namespace {

class TreePrinter {
 public:
  TreePrinter(Code& types, const std::vector<Node>& nodes) : types_(types), nodes_(nodes), users_(nodes.size()) {
    for (const Node& node : nodes) {
      for (const int input : node.inputs) ++users_[input];
    }
    for (const Node& node : nodes) {
      is_tree_.push_back(std::ranges::all_of(
          node.inputs, [&](int input) { return nodes[input].free || (users_[input] == 1 && is_tree_[input]); }));
    }
  }

  std::string run() {
    for (int id = 0; id < length(nodes_); ++id) {
      const Node& node = nodes_[id];
      const std::string children = join(node.inputs, ", ", name);
      types_.line("using $ = $;$", name(id),
                  is_tree_[id] && !children.empty() ? fill_in("Tree<$, $>", node.type, children) : node.type,
                  node.comment.empty() ? "" : "  // " + node.comment);
    }
    const std::vector<int> members = topological_members();
    if (members.size() == 1) {
      types_.line("using Root = $;", name(members[0]));
      return arguments(members[0], 0);
    }
    const auto place = [&](int id) { return text_of(std::ranges::find(members, id) - members.begin()); };
    const auto edges = [&](int id) {
      return fill_in("cute::seq<$>", is_tree_[id] ? "" : join(nodes_[id].inputs, ", ", place));
    };
    types_.line("using Root = Topological<\n    cute::tuple<$>,\n    $>;", join(members, ", ", edges),
                join(members, ", ", name));
    return "{\n" + join(members, "", [&](int id) { return "  " + arguments(id, 1) + ",\n"; }) + "}";
  }

 private:
  static std::string name(int id) { return text_of("Node", id); }

  // The roots, the nodes that are no trees, and the trees that feed those.
  std::vector<int> topological_members() const {
    std::set<int> members;
    for (int id = 0; id < length(nodes_); ++id) {
      if (users_[id] == 0) members.insert(id);
      if (!is_tree_[id]) members.insert(nodes_[id].inputs.begin(), nodes_[id].inputs.end());
    }
    return {members.begin(), members.end()};
  }

  // A tree's children come before its own node.
  std::string arguments(int id, int depth) const {
    const Node& node = nodes_[id];
    if (!is_tree_[id] || node.inputs.empty()) return node.arguments;
    const std::string margin = "\n" + std::string(2 * static_cast<std::size_t>(depth), ' ');
    std::string text = "{  // " + name(id);
    for (const int input : node.inputs) text += text_of(margin, "  ", arguments(input, depth + 1), ",");
    return text_of(text, margin, "  ", node.arguments, margin, "}");
  }

  Code& types_;
  const std::vector<Node>& nodes_;
  std::vector<int> users_;
  std::vector<bool> is_tree_;
};

}  // namespace

std::string print_tree(Code& types, const std::vector<Node>& nodes) { return TreePrinter(types, nodes).run(); }

}  // namespace postlude::backends::cutlass
