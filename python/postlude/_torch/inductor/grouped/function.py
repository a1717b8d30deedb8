"""A run of Dynamo's nodes as a `Fused`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from postlude._errors import UnsupportedError
from postlude._fused import Fused
from postlude._options import Options
from postlude._torch.dynamo.graph_call import GraphCall
from postlude._torch.fake_calls import find_trace
from postlude._torch.inductor.grouped.effects import tensors_of, value_of
from postlude._torch.meta_tensors import MetaTensor, as_meta, hidden_from_tracers, hint

# By their code and options, so that a model's layers share one. They hold nothing of the user's.
_CALLS: dict[tuple[str, Options], GraphCall] = {}


class Function:
    """It takes `tensors`, then an empty tensor of shape (n, 0) for each n of `extents`, and then `numbers`.

    A number that shapes a tensor would be fixed in the trace, whereas an extent may vary.
    """

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node], options: Options) -> None:
        inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))
        self.tensors = [x for x in inputs if isinstance(value_of(x), torch.Tensor)]
        self.extents: list[torch.SymInt] = []
        self.numbers = [x for x in inputs if isinstance(value_of(x), torch.SymFloat) and value_of(x).node.has_hint()]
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
        copies |= {x: self._sizes_for(x) for x in inputs if x not in copies}
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(tuple(copies[x] for x in results))
        module = GraphModule({}, graph)
        key = module.code, options
        self.call = _CALLS.get(key) or GraphCall(Fused(module.forward, False, options, {}))
        self._key = key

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

    def _examples(self) -> list[Any]:
        tensors = [as_meta(value_of(x)) for x in self.tensors]
        extents = [MetaTensor((hint(n), 0), (1, 1), torch.uint8, tensors[0].device) for n in self.extents]
        return [*tensors, *extents, *(value_of(x).node.hint for x in self.numbers)]

    def _needs_gradients(self) -> bool:
        """The graph may have switched gradients on or off by this point, and its examples show whether it has."""
        return any(x.requires_grad for node in self.results for x in tensors_of(node))

    def trace(self) -> None:
        """Raises an `Error` if `jit` does not support the function, or its gradients."""
        examples, needs_gradients = self._examples(), self._needs_gradients()
        with torch.set_grad_enabled(needs_gradients):
            found, call = find_trace(self.call.fused, (examples, {}))
            if needs_gradients:
                with hidden_from_tracers():
                    wanted = [x.requires_grad for x in examples if isinstance(x, MetaTensor)]
                    self.call.gradients(found, found.inputs(call), wanted)

    def plan(self) -> int:
        """The number of kernels that compute its results. Its call is kept from here on, for the graph to use."""
        self.trace()
        with torch.set_grad_enabled(self._needs_gradients()), hidden_from_tracers():
            kernels = self.call.fused._request(*self._examples()).plan().kernels
        _CALLS[self._key] = self.call
        return kernels
