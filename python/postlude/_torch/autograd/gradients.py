"""For one signature: runs the forward pass with what it keeps, and the backward pass. The library plans both."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from postlude import _core
from postlude._errors import UnsupportedError
from postlude._layers import Compiler
from postlude._torch import private
from postlude._torch.autograd import external_sums
from postlude._torch.autograd.conventions import share_at_bound
from postlude._torch.program import Program, arguments_of
from postlude._trace.torch.derivatives import derivative_of
from postlude._trace.traced import Traced

CHUNK_SIZES = _core.ChunkSizes()


def check_differentiable(traced: Traced, wanted: Sequence[bool]) -> None:
    """Refuses a gradient that the traced graph would get wrong."""
    for reason, graph in traced.obstacles.items():
        if graph is None or _core.has_gradient(graph, wanted):
            raise UnsupportedError(reason)


class Gradients:
    """`inputs` are always a call's tensors and run-time numbers. `wanted` has a flag for each."""

    def __init__(self, compiler: Compiler, traced: Traced, wanted: Sequence[bool]) -> None:
        check_differentiable(traced, wanted)
        transposed = {at for at, x in enumerate(traced.buffers) if len(x.strides) > 1 and x.strides[-2] < x.strides[-1]}
        plan = _core.GradientPlan(
            traced.graph, wanted, _core.Conventions(derivative_of, share_at_bound, transposed), CHUNK_SIZES
        )
        self._compiler, self._plan, self._constants = compiler, plan, traced.constants
        self.graph = plan.graph
        self.kept = plan.kept
        self._outputs, self._seeds, self._needed = plan.outputs, plan.seeds, plan.needed_inputs
        self._arguments = arguments_of(self.graph)
        # Simplifying loses the dependences that pass through an empty value, whose gradients are zeros and not None.
        self._is_empty = any(0 in traced.graph[node].shape for node in traced.graph.order())
        reached = _core.inputs_with_gradients(traced.graph) if self._is_empty else []
        self._connected = [at for at, flag in enumerate(wanted) if flag and at in reached]
        self.differentiable = [
            flag or ("float" in node.dtype and (self._is_empty or not math.prod(node.shape)))
            for flag, node in zip(plan.differentiable, map(self.graph.__getitem__, self._outputs), strict=True)
        ]
        self._stored = self._outputs + [node for node in self.kept if node not in self._outputs]
        self._passes: dict[tuple[bool, ...], _Backward] = {}

    @functools.cached_property
    def _forward(self) -> Program:
        return Program(self.graph.extract(self._stored), self._compiler)

    @functools.cached_property
    def _forward_into(self) -> Program:
        return Program(self.graph.extract(self.graph.result_nodes + self.kept), self._compiler)

    def forward(self, inputs: Sequence[Any], device: torch.device) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results with the kept values that have a history, and then all that is kept, which may be among them."""
        outputs = self._forward(self._values(inputs), device)
        return outputs[: len(self._outputs)], [outputs[self._stored.index(node)] for node in self.kept]

    def forward_into(self, inputs: Sequence[Any], results: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        self._forward_into(self._values(inputs), results[0].device, out=(*results, *kept))

    def needs(self, position: int) -> bool:
        """Whether the backward pass reads an input. Autograd need not hold the others."""
        return position in self._needed or position in self._connected

    def backward(
        self, inputs: Sequence[Any], kept: Sequence[Tensor], seeds: Sequence[Tensor | None], is_differentiated: bool
    ) -> list[Tensor | None]:
        """If it `is_differentiated` in turn, it uses only those kept tensors that have a history."""
        present = [seed is not None for seed in seeds]
        key = is_differentiated, *present
        if key not in self._passes:
            self._passes[key] = _Backward(
                self._plan.backward(present, not is_differentiated), self.graph, self._compiler
            )
        values = self._values(inputs)
        values.update(zip(self.kept, kept, strict=True))
        values.update(zip(self._seeds, seeds, strict=False))
        device = next((seed.device for seed in seeds if seed is not None), None)
        gradients = {} if device is None else self._passes[key](values, device)
        gradients |= {at: torch.zeros_like(inputs[at]) for at in self._connected if at not in gradients}
        return [gradients.get(at) for at in range(len(inputs))]

    def _values(self, inputs: Sequence[Any]) -> dict[int, Any]:
        everything = [*inputs, *self._constants]
        return {node: everything[at] for node, at in self._arguments.items()}


class _Backward:
    """Rounds of generated kernels, with a sum by PyTorch between two wherever the forward pass gathered or grouped."""

    def __init__(self, plan: _core.BackwardPass, graph: _core.Graph, compiler: Compiler) -> None:
        self._graph = graph
        self._gradients = [(x.input, x.node, x.is_transposed) for x in plan.gradients]
        # Storing the gradient of a product is what a backward pass is for, so `strict` does not apply.
        self._rounds = [(x.external_sums, Program(x.kernels, compiler, strict=False)) for x in plan.rounds]
        self._multiply = compiler._with_function(external_sums.unrounded_product, strict=False)

    def __call__(self, values: dict[int, Any], device: torch.device) -> dict[int, Tensor]:
        for sums, kernels in self._rounds:
            for external in sums:
                values[external.result] = self._sum(external, [values[node] for node in external.operands])
            kernels.update(values, device)
        return {at: values[node].mT if is_transposed else values[node] for at, node, is_transposed in self._gradients}

    def _sum(self, external: _core.ExternalSum, operands: Sequence[Tensor]) -> Tensor:
        result = self._graph[external.result]
        if external.is_scatter:
            indices, terms = operands
            return external_sums.scatter(indices, terms, external.dim, result.shape)
        left, right, ends = operands
        with private.DisableAutocast():
            return external_sums.grouped_sums(left, right, ends, self._multiply).to(getattr(torch, result.dtype))
