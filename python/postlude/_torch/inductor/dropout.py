"""Spells the mask of a dropout after a product as integer arithmetic on two random keys for each row.

Inductor's own draw cannot run in an epilogue. This can, and gives the same bits wherever it runs, so the backward
graph computes the mask again and none is stored.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from postlude._torch import private
from postlude._torch.inductor.calls import add_node
from postlude._torch.inductor.nodes import CAST, IOTA, aten, behind_free_nodes, elements, source, value_of

# The golden ratio's, and those of Wellons's lowbias32, as in the hash of `jit`'s own draws.
_MULTIPLIERS = 0x9E3779B9 - 2**32, 0x7FEB352D, 0x846CA68B - 2**32


def hash_masks(graph: Graph, may_fuse: Callable[[Node], bool]) -> None:
    for mask in graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        draw, rate = source(mask), mask.args[1]
        path = [mask, draw, source(draw)] if draw.target is CAST else [mask, draw]
        draw = path[-1]
        is_uniform = draw.target is private.inductor_prims.random and draw.args[2:] == ("rand",)
        if not is_uniform or not draw.args[0] or any(len(x.users) > 1 for x in path[1:]):
            continue
        masked = [x for user in mask.users if user.target is aten.mul.Tensor for x in user.all_input_nodes]
        meets_product = any(may_fuse(behind_free_nodes(x)) and elements(x) == elements(mask) for x in masked)
        if meets_product and isinstance(rate, float) and 0 < rate < 1:
            with graph.inserting_before(mask):
                mask.replace_all_uses_with(_kept(mask, draw, rate))
            for node in path:
                graph.erase_node(node)


def _kept(mask: Node, draw: Node, rate: float) -> Node:
    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = add_node(mask.graph, value_of(mask), target, *args, **kwargs)
        node.meta = {name: x for name, x in mask.meta.items() if name != "tensor_meta"} | node.meta
        if elements(node) == elements(mask):  # the partitioner would take the chain for too long to repeat
            node.meta = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0} | node.meta
        return node

    def folded(x: Node, shift: int) -> Node:
        high = add(aten.bitwise_and.Scalar, add(aten.__rshift__.Scalar, x, shift), 2 ** (32 - shift) - 1)
        return add(aten.bitwise_xor.Tensor, x, high)

    arguments: Any = draw.args
    (*rows, columns), seed, _ = arguments
    keys = add(CAST, add(private.inductor_prims.randint, 0, 2**31 - 1, [2, *rows, 1], seed), torch.int32)
    keys.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    first, second = (add(aten.select.int, keys, 0, at) for at in range(2))
    layout = {"dtype": torch.int32, "device": value_of(mask).device, "requires_grad": False}
    positions = add(IOTA, columns, start=0, step=1, **layout)
    # The keys enter in different rounds, so that no row is a shifted copy of another.
    bits = folded(add(aten.mul.Tensor, add(aten.add.Tensor, positions, first), _MULTIPLIERS[0]), 16)
    bits = folded(add(aten.add.Tensor, add(aten.mul.Tensor, bits, _MULTIPLIERS[1]), second), 15)
    bits = folded(add(aten.mul.Tensor, bits, _MULTIPLIERS[2]), 16)
    return add(aten.ge.Scalar, bits, int(rate * 2**32) - 2**31)
