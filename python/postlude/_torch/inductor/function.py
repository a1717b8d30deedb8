"""Some nodes of a graph, Dynamo's or ATen's, as a function for `jit`."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from postlude import _core
from postlude._errors import ArgumentError, UnsupportedError
from postlude._options import Options
from postlude._torch.autograd.gradients import Gradients
from postlude._torch.fake_calls import find_trace
from postlude._torch.inductor import sites
from postlude._torch.inductor.nodes import tensors_of, value_of
from postlude._torch.meta_tensors import MetaTensor, as_meta, hidden_from_tracers, hint

REFUSALS = (UnsupportedError, ArgumentError)
# Writes a node into the function's graph, given what stands there for each of its inputs.
Copier = Callable[[Graph, Node, Callable[[Node], Any]], Node]


def copy_node(graph: Graph, node: Node, copy_of: Callable[[Node], Any]) -> Node:
    return graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), copy_of))


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))


def example_of(value: Any) -> Any:
    """A preview may have tensors on the meta device. Like any other, it is planned as if on the host."""
    return as_meta(value, torch.device("cpu") if getattr(value, "is_meta", False) else None)


class Function:
    """It takes `tensors`, then an empty tensor of shape (n, 0) for each n of `extents`, and then `numbers`.

    A number that shapes a tensor would be fixed in the trace, whereas an extent may vary.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Sequence[Node],
        options: Options,
        inputs: Sequence[Node] | None = None,
        copy: Copier = copy_node,
        identity: Callable[[Node], Hashable] = id,
    ) -> None:
        """`inputs` gives the arguments' order. Those of one `identity` hold one value, and become one argument."""
        inputs = inputs_of(nodes) if inputs is None else inputs
        distinct: dict[Hashable, Node] = {}
        firsts = {x: distinct.setdefault(identity(x), x) for x in inputs}
        self.tensors = [x for x in distinct.values() if isinstance(value_of(x), torch.Tensor)]
        self.extents: list[torch.SymInt] = []
        self.numbers = [x for x in distinct.values() if _is_number(value_of(x))]
        self.results = results
        self._graph = graph = Graph()
        copies: dict[Node, Any] = {x: graph.placeholder(f"tensor{at}") for at, x in enumerate(self.tensors)}
        self._last_tensor = copies[self.tensors[-1]] if self.tensors else None
        copies |= {x: graph.placeholder(f"number{at}") for at, x in enumerate(self.numbers)}
        self._dimensions = {
            n.node.expr: (copies[x], dim)
            for x in reversed(self.tensors)
            for dim, n in enumerate(value_of(x).shape)
            if isinstance(n, torch.SymInt)
        }
        copies |= {x: self._sizes_for(x) for x in distinct.values() if x not in copies}
        copies |= {x: copies[first] for x, first in firsts.items()}
        for node in nodes:
            copies[node] = copy(graph, node, copies.__getitem__)
        graph.output(tuple(copies[x] for x in results))
        self.recipe = sites.recipe_of(graph, options)
        is_interpreted = options.target == "reference"  # which makes no plan, so it gets the regions that kernels would
        self._planned = (
            sites.recipe_of(graph, dataclasses.replace(options, target="auto")) if is_interpreted else self.recipe
        )

    def _sizes_for(self, node: Node) -> Any:
        value = value_of(node)
        if isinstance(value, torch.Size):
            return tuple(map(self._size, value))
        if not isinstance(value, torch.SymInt | int):
            raise UnsupportedError(f"{node.name} is not a tensor, a size or a number that is known before the call")
        return self._size(value)

    def _size(self, number: int | torch.SymInt) -> Node | int:
        if isinstance(number, int) or not number.node.expr.free_symbols:
            return hint(number)
        if number.node.expr not in self._dimensions:
            if not number.node.expr.is_nonnegative or self._last_tensor is None:
                raise UnsupportedError(f"the number {number} varies, and is not a size")
            with self._graph.inserting_after(self._last_tensor):
                self._last_tensor = self._graph.placeholder(f"extent{len(self.extents)}")
            self._dimensions[number.node.expr] = self._last_tensor, 0
            self.extents.append(number)
        return self._graph.call_method("size", self._dimensions[number.node.expr])

    def examples(self) -> list[Any]:
        tensors = [example_of(value_of(x)) for x in self.tensors]
        extents = [MetaTensor((hint(n), 0), (1, 1), torch.uint8, tensors[0].device) for n in self.extents]
        return [*tensors, *extents, *(value_of(x).node.hint for x in self.numbers)]

    def plan(self, arguments: Sequence[Any], **keywords: Any) -> _core.Plan:
        """What the compiler would make of a call."""
        with hidden_from_tracers():
            return sites.fused_of(self._planned)._request(*arguments, **keywords).plan()

    def needs_gradients(self) -> bool:
        """Dynamo's graph may have switched gradients on or off by this point, and its examples show whether it has."""
        return any(x.requires_grad for node in self.results for x in tensors_of(node))

    def trace(self) -> Gradients | None:
        """Plans its gradients, if it needs any. Raises an `Error` if `jit` does not support the function, or those."""
        examples, needs_gradients, call = self.examples(), self.needs_gradients(), sites.graph_call_of(self.recipe)
        with torch.set_grad_enabled(needs_gradients):
            found, given = find_trace(call.fused, (examples, {}))
            if not needs_gradients:
                return None
            with hidden_from_tracers():
                wanted = [x.requires_grad for x in examples if isinstance(x, MetaTensor)]
                return call.gradients(found, found.inputs(given), wanted)


def _is_number(value: Any) -> bool:
    """One that varies, and is not a size."""
    if isinstance(value, torch.SymInt):
        return value.node.has_hint() and bool(value.node.expr.free_symbols) and not value.node.expr.is_nonnegative
    return isinstance(value, torch.SymFloat) and value.node.has_hint()
