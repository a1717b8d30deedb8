"""Runs a derived graph as generated kernels. It does so through a `Fused`, and is therefore differentiable in turn."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._derived import Derived
from postlude._layers import Compiler
from postlude._torch import private


class Program:
    """Its `values` are a table of tensors and numbers, by node."""

    def __init__(self, part: _core.Subgraph, compiler: Compiler, **options: Any) -> None:
        self._inputs, self._outputs = part.inputs, part.outputs
        self._unbound = part.graph.unbound_symbols
        self._fused = compiler._with_function(Derived(part.graph), **options)

    def __call__(
        self, values: Mapping[int, Any], device: torch.device, numbers: Sequence[int] = (), out: Any = None
    ) -> Sequence[torch.Tensor]:
        """`numbers` give the graph's symbols their values."""
        arguments = [values[node] for node in self._inputs]
        if not any(isinstance(x, torch.Tensor) and x.device == device for x in arguments):
            arguments.append(torch.empty(1, device=device))  # a call runs where its tensors are
        arguments += [torch.empty(numbers[symbol], 0, device=device) for symbol in self._unbound]
        with private.DisableAutocast():  # the graph was traced under whatever applied
            return self._fused(*arguments, out=out)  # type: ignore[no-any-return]

    def update(self, values: MutableMapping[int, Any], device: torch.device, numbers: Sequence[int] = ()) -> None:
        if self._outputs:
            values.update(zip(self._outputs, self(values, device, numbers), strict=True))


def arguments_of(graph: _core.Graph) -> dict[int, int]:
    """For each argument that the results need, its position among the call's inputs."""
    nodes = ((number, graph[number]) for number in graph.order())
    return {number: node.index for number, node in nodes if node.kind is _core.NodeKind.ARGUMENT}
