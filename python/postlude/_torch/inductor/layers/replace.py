"""Puts a function's call in the place of its region."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from postlude._torch.inductor.function import Function
from postlude._torch.inductor.layers.effects import is_size_query, memory_of
from postlude._torch.inductor.layers.experts import EffectsOf, is_view, own_memory
from postlude._torch.inductor.nodes import value_of
from postlude._torch.inductor.sites import call_layer
from postlude._torch.inductor.symbols import node_for


def results_of(nodes: Sequence[Node], effects_of: EffectsOf) -> list[Node]:
    """One tensor for each storage that is read outside. The graph makes the views of it, so that they still alias."""
    own = own_memory(nodes)
    needed = {x for x in nodes if any(user not in nodes and not is_size_query(user) for user in x.users)}
    for node in reversed(nodes):
        if node in needed and is_view(node, effects_of):  # `x.view_as(y)` needs `y` too
            needed.update(node.all_input_nodes)
    tensors = [x for x in nodes if isinstance(value_of(x), torch.Tensor)]
    first = {memory: x for x in reversed(tensors) for memory in memory_of(x) & memory_of(*needed) & own}
    return [x for x in tensors if x in first.values()]


def replace(nodes: Sequence[Node], function: Function, effects_of: EffectsOf) -> Node:
    graph = nodes[0].graph
    for query in dict.fromkeys(user for x in nodes for user in x.users if is_size_query(user)):
        query.replace_all_uses_with(_from_inputs(value_of(query), query))
        graph.erase_node(query)

    @functools.cache
    def outside(node: Node) -> Node:
        """What stands for a member after the call."""
        if node in results or node not in nodes:
            return results.get(node, node)
        effects = effects_of(node)
        return outside(effects.written[0]) if effects and effects.written else graph.node_copy(node, outside)

    with graph.inserting_before(nodes[-1].next):
        options = {"dtype": torch.uint8, "device": value_of(function.tensors[0]).device}
        extents = [graph.call_function(torch.empty, (_from_inputs(n, nodes[0]), 0), options) for n in function.extents]
        call = graph.call_function(call_layer, (function.recipe, *function.tensors, *extents, *function.numbers))
        results = {x: graph.call_function(operator.getitem, (call, at)) for at, x in enumerate(function.results)}
        for node, result in results.items():
            result.meta = dict(node.meta)
        call.meta = nodes[-1].meta | {"example_value": tuple(map(value_of, results))}
        for node in nodes:
            for user in [x for x in node.users if x not in nodes]:
                user.replace_input_with(node, outside(node))
    for node in reversed(nodes):
        graph.erase_node(node)
    return call


def _from_inputs(value: Any, near: Node) -> Node:
    """A size or a shape, computed at the start of the graph that holds `near`."""
    graph = near.graph
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        if isinstance(value, torch.Size):
            node = graph.call_function(torch.Size, ([node_for(graph, n) for n in value],))
        else:
            node = graph.call_function(operator.add, (node_for(graph, value), 0))  # a constant needs a node too
    node.meta["example_value"] = value
    return node
