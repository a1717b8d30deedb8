"""Puts a function's call into an ATen graph."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from postlude._torch import private
from postlude._torch.dynamo import recipes
from postlude._torch.dynamo.operators import CALL, WRITE, Placeholder
from postlude._torch.inductor.function import Function
from postlude._torch.inductor.nodes import aten, value_of
from postlude._torch.inductor.symbols import node_for

Layout = tuple[Sequence[Any], Sequence[Any]]  # a shape and strides


def add_node(graph: Graph, like: torch.Tensor, target: Any, *args: Any, **kwargs: Any) -> Node:
    """With its value, which is a fake tensor as `like` is."""
    node = graph.call_function(target, args, kwargs)
    args, kwargs = map_arg((args, kwargs), value_of)
    with private.detect_fake_mode(like):
        node.meta["val"] = target(*args, **kwargs)
    return node


def insert_call(graph: Graph, function: Function, layouts: Sequence[Layout], caches: Mapping[Node, Node]) -> list[Node]:
    """Returns the results. `caches` has the last of them, if they are new values of inputs, each with its input."""
    like = value_of(function.tensors[0])
    add = functools.partial(add_node, graph, like)

    def sized(numbers: Sequence[Any]) -> list[Any]:
        found = [node_for(graph, n) for n in numbers]
        for node, number in zip(found, numbers, strict=True):
            if isinstance(node, Node):
                node.meta.setdefault("val", number)
        return found

    def empty(shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Node:
        return add(aten.empty_strided.default, sized(shape), sized(strides), dtype=dtype, device=like.device)

    tensors = [*function.tensors, *(empty((n, 0), (1, 1), torch.uint8) for n in function.extents)]
    args = [Placeholder(True, at) for at in range(len(tensors))]
    args += [Placeholder(False, at) for at in range(len(function.numbers))]
    values = [value_of(x) for x in function.results]
    key = recipes.key_of(function.recipe, (tuple(args), {}), tuple((x.dtype, x.dim()) for x in values), None, ())
    if not caches:
        call = add(CALL, key, tensors, function.numbers, sized([n for layout in layouts for x in layout for n in x]))
        return [add(operator.getitem, call, at) for at in range(len(values))]

    # Inductor wants a graph without writes, and turns this wrapper back into one where nothing needs the old values.
    count = len(values) - len(caches)
    written = [caches[x] for x in function.results[count:]]
    call = add(
        private.auto_functionalized,
        WRITE,
        key=key,
        tensors=[x for x in tensors if x not in written],
        sizes=function.numbers,
        places=[tensors.index(x) for x in written],
        written=written,
        fresh=[empty(*layouts[at], values[at].dtype) for at in range(count)],
    )
    lists = (add(operator.getitem, call, 2), count), (add(operator.getitem, call, 1), len(written))
    return [add(operator.getitem, items, at) for items, length in lists for at in range(length)]
