"""For one trace: runs the forward pass with what it keeps, and the backward pass. The library plans both."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from postlude import _core
from postlude._errors import UnsupportedError
from postlude._layers import Compiler, SizedTrace
from postlude._torch.autograd.conventions import share_at_bound
from postlude._torch.autograd.rounds import Layouts, Rounds
from postlude._torch.program import Program, arguments_of
from postlude._trace.torch.derivatives import derivative_of
from postlude._trace.traced import Traced

CHUNK_SIZES = _core.ChunkSizes()
_MOST_PLANS = 64  # of each kind, for one trace


def check_differentiable(traced: Traced, wanted: Sequence[bool]) -> None:
    """Refuses a gradient that the traced graph would get wrong."""
    for reason, graph in traced.obstacles.items():
        if graph is None or _core.has_gradient(graph, wanted):
            raise UnsupportedError(reason)


class _Plan:
    """What the library has planned for all the sizes at which `guards` hold."""

    def __init__(self, compiler: Compiler, found: SizedTrace, wanted: Sequence[bool]) -> None:
        traced = found.traced
        check_differentiable(traced, wanted)
        transposed = {at for at, x in enumerate(traced.buffers) if len(x.strides) > 1 and x.strides[-2] < x.strides[-1]}
        conventions = _core.Conventions(derivative_of, share_at_bound, transposed)
        plan, self.guards = _core.plan_gradients(
            found.symbolic.graph, found.numbers, wanted, conventions, CHUNK_SIZES, compiler._options.strict
        )
        self.is_early = plan.is_early
        self._compiler, self._plan = compiler, plan
        self.graph: _core.Graph = plan.graph
        self.result_count = len(traced.graph.results)
        self.kept, self.outputs, self.seeds, self.needed = plan.kept, plan.outputs, plan.seeds, plan.needed_inputs
        self.arguments = arguments_of(self.graph)
        # Simplifying loses the dependences that pass through an empty value, whose gradients are zeros and not None.
        is_empty = any(0 in traced.graph[node].shape for node in traced.graph.order())
        reached = _core.inputs_with_gradients(traced.graph) if is_empty else []
        self.connected = [at for at, flag in enumerate(wanted) if flag and at in reached]
        self.differentiable = [
            flag or ("float" in node.dtype and (is_empty or not math.prod(node.shape)))
            for flag, node in zip(plan.differentiable, map(self.graph.__getitem__, self.outputs), strict=True)
        ]
        self.stored = self.outputs + [node for node in self.kept if node not in self.outputs]
        self._passes: dict[tuple[bool, ...], list[_Backward]] = {}

    @functools.cached_property
    def forward(self) -> Program:
        return Program(self._plan.forward(self.stored)[-1], self._compiler)

    @functools.cached_property
    def forward_into(self) -> Program:
        return Program(self._plan.forward(self.graph.result_nodes + self.kept)[-1], self._compiler)

    @functools.cached_property
    def early(self) -> tuple[Rounds, Program]:
        """The rounds that leave the gradients, and then what gives the results."""
        *rounds, last = self._plan.forward(self.outputs)
        needed, overwritten_by = [*self.kept, *last.inputs], self._plan.overwritten_by
        return Rounds(rounds, needed, self._compiler, overwritten_by), Program(last, self._compiler)

    def backward(self, numbers: Sequence[int], is_differentiated: bool, *present: bool) -> "_Backward":
        return _holding_at(
            self._passes.setdefault((is_differentiated, *present), []),
            numbers,
            lambda: _Backward(*self._plan.backward(numbers, present, not is_differentiated), self._compiler),
        )


_Planned = TypeVar("_Planned", _Plan, "_Backward")


def _holding_at(known: list[_Planned], numbers: Sequence[int], make: Callable[[], _Planned]) -> _Planned:
    for planned in known:
        if planned.guards.hold(numbers):
            return planned
    known.insert(0, planned := make())
    del known[_MOST_PLANS:]
    return planned


class Gradients:
    """`inputs` are always a call's tensors and run-time numbers. `wanted` has a flag for each."""

    def __init__(self, compiler: Compiler, found: SizedTrace, wanted: Sequence[bool]) -> None:
        self._numbers, self._constants = found.numbers, found.symbolic.constants
        known: list[_Plan] = found.shared.setdefault((Gradients, *wanted), [])
        self._plan = plan = _holding_at(known, found.numbers, lambda: _Plan(compiler, found, wanted))
        self.kept, self.differentiable, self.result_count = plan.kept, plan.differentiable, plan.result_count
        self.is_early = plan.is_early
        self._passes: dict[tuple[bool, ...], tuple[_Backward, Layouts]] = {}

    @functools.cached_property
    def graph(self) -> _core.Graph:
        return self._plan.graph.at(self._numbers)

    def forward(self, inputs: Sequence[Any], device: torch.device) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results with the kept values that have a history, and then all that is kept, which may be among them."""
        plan = self._plan
        if plan.is_early:
            kept = [torch.empty(self._layouts[x][1], dtype=self._layouts[x][0], device=device) for x in self.kept]
            return self._forward_early(inputs, kept), kept
        outputs = plan.forward(self._values(inputs), device, self._numbers)
        return outputs[: len(plan.outputs)], [outputs[plan.stored.index(node)] for node in self.kept]

    def forward_into(self, inputs: Sequence[Any], results: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        if self.is_early:
            self._forward_early(inputs, kept, results)
        else:
            self._plan.forward_into(self._values(inputs), results[0].device, self._numbers, out=(*results, *kept))

    @functools.cached_property
    def _layouts(self) -> Layouts:
        return self._plan.early[0].layouts(self._numbers)

    def _forward_early(self, inputs: Sequence[Any], kept: Sequence[Tensor], out: Any = None) -> Sequence[Tensor]:
        (rounds, last), values = self._plan.early, self._values(inputs)
        rounds.run(values, kept[0].device, self._numbers, self._layouts, dict(zip(self.kept, kept, strict=True)))
        return last(values, kept[0].device, self._numbers, out=out)

    def needs(self, position: int) -> bool:
        """Whether the backward pass reads an input. Autograd need not hold the others."""
        return position in self._plan.needed or position in self._plan.connected

    def backward(
        self, inputs: Sequence[Any], kept: Iterable[Tensor], seeds: Sequence[Tensor | None], is_differentiated: bool
    ) -> list[Tensor | None]:
        """If it `is_differentiated` in turn, it uses only those kept tensors that have a history."""
        key = is_differentiated, *[seed is not None for seed in seeds]
        if key not in self._passes:
            planned = self._plan.backward(self._numbers, *key)
            self._passes[key] = planned, planned.layouts(self._numbers)
        backward, layouts = self._passes[key]
        values = self._values(inputs)
        values.update(zip(self.kept, kept, strict=True))
        values.update(zip(self._plan.seeds, seeds, strict=False))
        device = next((seed.device for seed in seeds if seed is not None), None)
        gradients = {} if device is None else backward(values, device, self._numbers, layouts)
        gradients |= {at: torch.zeros_like(inputs[at]) for at in self._plan.connected if at not in gradients}
        return [gradients.get(at) for at in range(len(inputs))]

    def _values(self, inputs: Sequence[Any]) -> dict[int, Any]:
        everything = [*inputs, *self._constants]
        return {node: everything[at] for node, at in self._plan.arguments.items()}


class _Backward:
    def __init__(self, plan: _core.BackwardPass, guards: _core.SizeGuards, compiler: Compiler) -> None:
        self.guards = guards
        self._gradients = [(x.input, x.node, x.is_transposed) for x in plan.gradients]
        self._rounds = Rounds(plan.rounds, [x.node for x in plan.gradients], compiler, {})
        self._aligned = plan.aligned

    def layouts(self, numbers: Sequence[int]) -> Layouts:
        return self._rounds.layouts(numbers, self._aligned)

    def __call__(
        self, values: dict[int, Any], device: torch.device, numbers: Sequence[int], layouts: Layouts
    ) -> dict[int, Tensor]:
        self._rounds.run(values, device, numbers, layouts, {})
        return {at: values[node].mT if is_transposed else values[node] for at, node, is_transposed in self._gradients}
