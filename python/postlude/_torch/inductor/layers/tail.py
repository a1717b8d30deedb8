"""Takes a graph's last call out of it, to run after the compiled code.

AOTAutograd fills a gradient with zeros for each result that gets none. For the logits that a model returns beside its
loss, that is two more passes over the largest tensor of the step. Postlude's own backward pass leaves them out.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from postlude._torch.inductor import sites


def _call(recipe: str, *arguments: Any) -> Any:
    return sites.fused_of(recipe)(*arguments)


def split_off(call: Node) -> GraphModule:
    """The call and all that depends on it. The graph is left to return the arguments of that."""
    graph, late = call.graph, {call: None}
    for node in graph.nodes:
        if not late.keys().isdisjoint(node.all_input_nodes):
            late[node] = None
    tail, inputs = Graph(), list[Node]()
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        if node in copies:
            return copies[node]
        if node in late or node.target is torch.Size:  # a compiled graph returns only tensors and numbers
            copies[node] = tail.node_copy(node, copy_of)
        else:
            with tail.inserting_after(copies[inputs[-1]]) if inputs else tail.inserting_before():
                copies[node] = tail.placeholder(node.name)
            inputs.append(node)
        return copies[node]

    for node in late:
        copy_of(node)
    copies[call].target = _call
    for node in reversed(late):
        graph.erase_node(node)
    graph.output(tuple(inputs))
    return GraphModule({}, tail)
