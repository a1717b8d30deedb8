"""For one signature: the forward pass, what it keeps, and the backward pass."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from postlude._core import NodeKind
from postlude._errors import UnsupportedError
from postlude._fused import Fused
from postlude._graphs.derivatives import Derivatives, connected, differentiate, receiving
from postlude._graphs.node import Node, in_stages, ordered, placeholder, reached, results_of
from postlude._limits import MOST_RESULTS
from postlude._operands import from_parts, parts_of
from postlude._torch.autograd.chunks import leading_columns, plan_chunks
from postlude._torch.autograd.conventions import share_at_bound
from postlude._torch.autograd.grouped_products import GroupedGradients
from postlude._torch.autograd.products import OperandGradients, gradient_dtype
from postlude._torch.autograd.program import Evaluation, Program
from postlude._trace.trace import Traced


def check_differentiable(traced: Traced, wanted: Sequence[bool]) -> None:
    """Refuses a gradient that the traced graph would get wrong."""
    for reason, graph in traced.obstacles.items():
        values = [] if graph is None else results_of(graph)
        if graph is None or not connected(values, _sources_among(ordered(values), traced, wanted)).isdisjoint(values):
            raise UnsupportedError(reason)


def differentiated_nodes(results: Sequence[Node], traced: Traced, wanted: Sequence[bool]) -> set[Node]:
    """Those that lie on a gradient's way from the results to an input that wants it."""
    return connected(results, _sources_among(ordered(results), traced, wanted)) & receiving(results)


def _seed(position: int, output: Node) -> Node:
    return placeholder(("gradient", position), output.dtype, output.shape)


def _sources_among(nodes: Sequence[Node], traced: Traced, wanted: Sequence[bool]) -> list[Node]:
    """The arguments whose gradients are wanted, and then the accumulator if an operand's is."""
    indices = {index for index, flag in enumerate(wanted[traced.operand_count :]) if flag}
    sources = [node for node in nodes if node.kind is NodeKind.ARGUMENT and node.index in indices]
    if any(wanted[: traced.operand_count]):
        sources += [node for node in nodes if node.kind is NodeKind.ACCUMULATOR]
    return sources


class Gradients:
    """`inputs` are always `a`, the arrays of `b`, then the run-time arguments. `wanted` has a flag for each."""

    def __init__(self, fused: Fused, traced: Traced, wanted: Sequence[bool]) -> None:
        check_differentiable(traced, wanted)
        self._wanted, self._constants = wanted, traced.constants
        self._operand_count = traced.operand_count
        self._is_grouped = traced.is_grouped
        self._results = results_of(traced.graph)
        nodes = ordered(self._results)
        self._accumulator = next((node for node in nodes if node.kind is NodeKind.ACCUMULATOR), None)
        self._arguments = {
            node: self._operand_count + node.index
            for node in nodes
            if isinstance(node.index, int) and node.kind is NodeKind.ARGUMENT
        }
        self._sides = [side for side, flags in enumerate((wanted[:1], wanted[1 : self._operand_count])) if any(flags)]
        self._sources = _sources_among(nodes, traced, wanted)
        # Simplifying an empty graph loses its dependences, and all of their gradients are zero.
        self._is_empty = traced.has_empty_input
        active = connected(self._results, self._sources)
        self.differentiable = [
            x in active or (x.is_floating and (self._is_empty or not x.count)) for x in self._results
        ]
        self._seeds = [_seed(i, x) for i, x in enumerate(self._results)]
        self._outputs = self._results

        self._kept = self._choose_kept()
        self.keeps_product = not all(node.reduces for node in self._kept)
        self.recomputes_product = self._uses_product and not self.keeps_product
        self.kept = [node.unrounded() if node.reduces else node for node in self._kept]
        self.leading: Node | None = None
        has_room = len(self._results + self._kept) < MOST_RESULTS
        if self._accumulator and self._kept and not self.keeps_product and has_room:
            self.leading = leading_columns(self._accumulator, traced.buffers[0].shape[-1])
        if self.leading:
            self.kept.append(self.leading)
        self._extras = [node for node in self.kept if node not in self._results]
        # A kept product is an output like any other, so that a second derivative can pass through it.
        self._outputs = self._results + self._extras * self.keeps_product
        self.differentiable += [x in active for x in self._outputs[len(self._results) :]]
        self._seeds += [_seed(i, x) for i, x in enumerate(self._outputs)][len(self._results) :]
        self._forward = Program(self._results + self._extras, fused)
        self._forward_into = Program(self._results + self.kept, fused)
        self._lenient = fused.with_options(strict=False)
        self._products = (GroupedGradients if traced.is_grouped else OperandGradients)(self._lenient)
        self._passes: dict[tuple[bool, ...], _Backward] = {}

    def forward(self, inputs: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results with any product that is kept, and then all that is kept, which may be among them."""
        outputs = self._forward(*self._operands(inputs), self._values(inputs))
        values = dict(zip(self._results + self._extras, outputs, strict=True))
        return outputs[: len(self._outputs)], [values[node] for node in self.kept]

    def forward_into(self, inputs: Sequence[Any], results: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        self._forward_into(*self._operands(inputs), self._values(inputs), out=(*results, *kept))

    def needs(self, position: int) -> bool:
        """Whether the backward pass reads an input. Autograd need not hold the others."""
        if position >= self._operand_count:
            return position in self._needed or self._is_empty
        # Each operand's gradient takes the other operand, and the ends of the groups are part of `b`.
        is_ends = self._is_grouped and position == self._operand_count - 1
        return self.recomputes_product or self._is_empty or (1 if position == 0 else 0) in self._sides or is_ends

    def backward(
        self, inputs: Sequence[Any], kept: Sequence[Tensor] | None, seeds: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """With nothing `kept`, it starts again from the inputs, in a way that is itself differentiable."""
        seeds = [*seeds, *[None] * (len(self._outputs) - len(seeds))]
        present = [seed is not None for seed in seeds]
        key = (kept is None, *present)
        if key not in self._passes:
            dtype = str(gradient_dtype(inputs[0].dtype)).removeprefix("torch.")
            given = None if kept is None else self._kept
            derivatives = self._differentiate(present)
            self._passes[key] = _Backward(derivatives, self._accumulator, dtype, given, self.leading, self._lenient)
        values = self._values(inputs)
        values.update(zip(self._kept, kept or (), strict=False))
        if kept and self.leading:
            values[self.leading] = kept[-1]
        values.update(zip(self._seeds, seeds, strict=True))
        a, b = self._operands(inputs)
        matrices, ends = parts_of(b)
        with torch._C._DisableAutocast():
            b = from_parts([_joined(matrices)], ends)
            of_operands, of_arguments = self._passes[key](a, b, values, self._sides, self._products)

        gradients = {self._arguments[node]: gradient for node, gradient in of_arguments.items()}
        if 0 in of_operands:
            gradients[0] = of_operands[0]
        if 1 in of_operands:
            pieces = of_operands[1].split([x.shape[-1] for x in matrices], -1) if matrices[1:] else [of_operands[1]]
            gradients.update(enumerate(pieces, 1))
        if self._is_empty:
            gradients = {**{at: torch.zeros_like(x) for at, x in enumerate(inputs) if self._wanted[at]}, **gradients}
        return [gradients.get(at) if flag else None for at, flag in enumerate(self._wanted)]

    def _operands(self, inputs: Sequence[Any]) -> tuple[Tensor, Any]:
        a, *b = inputs[: self._operand_count]
        return a, from_parts(b[:-1], b[-1]) if self._is_grouped else from_parts(b, None)

    def _values(self, inputs: Sequence[Any]) -> dict[Node, Any]:
        everything = [*inputs, *self._constants]
        return {node: everything[at] for node, at in self._arguments.items()}

    def _differentiate(self, present: Sequence[bool]) -> Derivatives:
        pairs = zip(self._outputs, self._seeds, present, strict=True)
        return differentiate(
            [(result, seed) for result, seed, is_present in pairs if is_present], self._sources, share_at_bound
        )

    def _choose_kept(self) -> list[Node]:
        derivatives = self._differentiate(self.differentiable)
        roots = _roots_of(derivatives)
        nodes, forward = ordered(roots), set(ordered(self._results))
        self._needed = {self._arguments[node] for node in nodes if node in self._arguments}
        self._uses_product = self._accumulator in nodes
        room = MOST_RESULTS - len(self._results)
        if self._accumulator is None or not self._uses_product or not room:
            return []
        unreduced = reached(ordered(self._results), [self._accumulator], lambda node: not node.reduces)
        if unreduced.isdisjoint(self._results) and not self._is_grouped:  # chunks do not follow groups
            return _statistics(roots, forward, {*self._seeds, *derivatives.scatters})[:room]
        common = _last_common_value(self._accumulator, roots, forward, self._results)
        # A second derivative passes through the kept value, and must then need no more than the first one does.
        further = ordered(
            _roots_of(differentiate([(common, _seed(-1, common))], self._sources, share_at_bound)), [common]
        )
        needs_more = any(self._arguments[x] not in self._needed for x in further if x in self._arguments)
        needs_more |= common is not self._accumulator and self._accumulator in further
        return [self._accumulator if needs_more else common]


def _roots_of(derivatives: Derivatives) -> list[Node]:
    scattered = [node for scatter in derivatives.scatters.values() for node in (scatter.indices, scatter.values)]
    return [*derivatives.gradients.values(), *scattered]


def _statistics(roots: Sequence[Node], forward: Collection[Node], late: Collection[Node]) -> list[Node]:
    """The reductions that a backward pass reads, and that the forward pass has or can have in the same sweep."""
    nodes = ordered(roots)
    unknown = reached(nodes, late)
    reduced = reached(nodes, {node for node in nodes if node.reduces})
    known = {
        node
        for node in nodes
        if node.reduces and node not in unknown and (node in forward or node.operands[0] not in reduced)
    }
    return [node for node in ordered(roots, known) if node in known]


def _last_common_value(node: Node, roots: Sequence[Node], forward: Collection[Node], results: Sequence[Node]) -> Node:
    """The last value through which the backward pass sees the accumulator. It may be stored as a result anyway."""
    nodes = ordered(roots)
    while node not in results and node not in roots:
        user, *others = [other for other in nodes if node in other.operands]
        if others or user not in forward or user.kind is not NodeKind.POINTWISE or user.dtype != node.dtype:
            break
        node = user
    return node


def _joined(matrices: Sequence[Tensor]) -> Tensor:
    """The gradient of `a` sums over all of `b`'s columns, which one product can do only if they are one matrix."""
    if len(matrices) == 1:
        return matrices[0]
    is_transposed = matrices[0].stride(-2) < matrices[0].stride(-1)
    return torch.cat([x.mT for x in matrices], -2).mT if is_transposed else torch.cat(list(matrices), -1)


class _Backward:
    """Runs of generated kernels, with a scatter between two wherever the forward pass gathered."""

    def __init__(
        self,
        derivatives: Derivatives,
        accumulator: Node | None,
        dtype: str,
        kept: Sequence[Node] | None,
        leading: Node | None,
        like: Fused,
    ) -> None:
        self._scatters = derivatives.scatters
        self._of_arguments = {x: gradient for x, gradient in derivatives.gradients.items() if x is not accumulator}
        found = derivatives.gradients.get(accumulator) if accumulator else None
        self._of_accumulator = found and found.relabel(dtype)
        sources = {total: (scatter.indices, scatter.values) for total, scatter in self._scatters.items()}
        self._stored = {*self._of_arguments.values(), *(node for pair in sources.values() for node in pair)}
        targets = [*self._of_arguments.values(), *filter(None, [self._of_accumulator])]
        given = set(kept or ())
        self._runs = []
        for stage in in_stages(targets, sources):
            gradient = self._of_accumulator if self._of_accumulator in stage else None
            chunks = None if kept is None else plan_chunks(stage, gradient, given, leading, like)
            self._runs.append(chunks or Evaluation(stage, like, given))

    def __call__(
        self, a: Tensor, b: Any, values: dict[Node, Any], sides: Sequence[int], products: Any
    ) -> tuple[dict[int, Tensor], dict[Node, Tensor]]:
        of_operands: dict[int, Tensor] = {}
        for run in self._runs:
            if isinstance(run, Evaluation):
                run(a, b, values)
            else:
                of_operands.update(run(a, b, values, self._stored, sides, products))
            for total, scatter in self._scatters.items():
                if total not in values and scatter.indices in values and scatter.values in values:
                    terms = values[scatter.values]
                    indices = values[scatter.indices].expand(terms.shape)
                    values[total] = terms.new_zeros(total.shape).scatter_add(scatter.dim, indices, terms)
        if self._of_accumulator and not of_operands:
            of_operands = {side: products.compute(side, values[self._of_accumulator], a, b) for side in sides}
        return of_operands, {node: values[gradient] for node, gradient in self._of_arguments.items()}
