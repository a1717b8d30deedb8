"""A fused call on DTensors. Each rank fuses its own part of the product, and DTensor moves whatever must move.

On a rank, the gradient of anything replicated is a partial sum: the ranks' gradients add up to the true one.
"""

import itertools
import warnings
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.placement_types import Placement

from postlude._core import NodeKind
from postlude._errors import ArgumentError, UnsupportedError
from postlude._fused import Fused
from postlude._graphs.cuts import Cuts, NotLocalError
from postlude._graphs.node import Node, ordered, results_of
from postlude._graphs.shards import Shard
from postlude._operands import from_parts
from postlude._torch.autograd.gradients import check_differentiable, differentiated_nodes
from postlude._torch.autograd.program import Evaluation
from postlude._torch.dtensor import collectives
from postlude._torch.dtensor.placements import MeshLayout, leaves_a_rank_out, read_placements
from postlude._trace.trace import Traced
from postlude._trace.views import contiguous_strides


class Distributed:
    """Runs the calls of one signature. `inputs` are `a`, the matrices of `b`, then the run-time arguments."""

    def __init__(self, fused: Fused, traced: Traced, inputs: Sequence[Any]) -> None:
        a, *b = inputs[: traced.operand_count]
        _check(a.device_mesh, traced, inputs)
        self._traced = traced
        self._results = results_of(traced.graph)
        wanted = [isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in inputs]
        if any(wanted):
            check_differentiable(traced, wanted)
        differentiated = differentiated_nodes(self._results, traced, wanted)
        self._layout, self._shard = _plan(self._results, differentiated, a, b, fused._options.strict)
        stages = self._shard.stages()
        nodes = ordered(itertools.chain(*stages))
        self._summed = [node for node in nodes if node.kind is NodeKind.ACCUMULATOR and self._layout.summing]
        self._product = Evaluation([node.unrounded() for node in self._summed], fused)
        self._stages = [Evaluation(stage, fused, self._summed) for stage in stages]

    def __call__(self, inputs: Sequence[Any]) -> list[DTensor]:
        layout, count = self._layout, self._traced.operand_count
        b = from_parts([self._local(matrix, layout.of_b) for matrix in inputs[1:count]], None)
        a = self._local(inputs[0], layout.of_a)
        arguments = [*inputs[count:], *self._traced.constants]
        values: dict[Node, Any] = dict(self._shard.offsets)
        for name, (node, cuts) in self._shard.pieces.items():
            assert isinstance(node.index, int)
            values[name] = self._piece(arguments[node.index], cuts)
        self._product(a, b, values)
        for node in self._summed:
            values[node] = collectives.summed(values.pop(node.unrounded()), layout.mesh, layout.summing)
        for stage in self._stages:
            stage(a, b, values)
            self._exchange(values)
        results: list[DTensor] = []
        seen: set[Node] = set()
        for whole, local, cuts in zip(self._results, self._shard.results, self._shard.cuts, strict=True):
            # Results are distinct arrays, and a summed product is still unrounded.
            is_shared = local in seen or local.kind is NodeKind.ARGUMENT
            result = values[local].to(getattr(torch, local.dtype), copy=is_shared)
            results.append(self._distributed(result, whole, cuts))
            seen.add(local)
        return results

    def saves(self, position: int) -> bool:
        return torch.is_grad_enabled()

    def _exchange(self, values: dict[Node, Any]) -> None:
        """Shares the partials that are ready, in one collective for each set of axes."""
        ready: dict[tuple[int, ...], dict[Node, Tensor]] = {}
        for rows, exchange in self._shard.exchanges.items():
            if rows not in values and exchange.partial in values:
                ready.setdefault(exchange.axes, {})[rows] = values[exchange.partial]
        for axes, partials in ready.items():
            stacks = collectives.stacked(list(partials.values()), self._layout.mesh, self._layout.mesh_dims(axes))
            values.update(zip(partials, stacks, strict=True))

    def _local(self, x: DTensor, placements: Sequence[Placement]) -> Tensor:
        working = self._layout.working_dims
        of_gradient = [
            Partial() if dim in working and own.is_replicate() else own for dim, own in enumerate(placements)
        ]
        moved = x if x.placements == tuple(placements) else x.redistribute(placements=placements)
        if any(own.is_partial() for own in x.placements):
            # PyTorch 2.9 does not sum a partial gradient on its way back to a partial tensor. This step sums it first.
            moved = moved.redistribute(placements=placements)
        return collectives.arrived(moved.to_local(grad_placements=of_gradient))

    def _piece(self, x: Any, cuts: Cuts) -> Any:
        """The part of an argument that this rank needs. Where no placement describes it, it is cut from the whole."""
        if isinstance(x, DTensor):
            placed = tuple(
                cut if cut and self._layout.is_placement(axis, cut, x.shape) else None for axis, cut in enumerate(cuts)
            )
            x = self._local(x, self._layout.placements(placed))
            cuts = tuple(None if done else cut for cut, done in zip(cuts, placed, strict=True))
        for axis, cut in enumerate(cuts):
            if cut:
                windows = [self._shard.window(axis, run) for run in cut.runs]
                runs = zip(x.split(cut.runs, cut.dim), windows, strict=True)
                x = torch.cat([run.narrow(cut.dim, window.start, len(window)) for run, window in runs], cut.dim)
        return x

    def _distributed(self, local: Tensor, whole: Node, cuts: Cuts) -> DTensor:
        mesh, placements = self._layout.mesh, self._layout.placements(cuts)
        # Every rank is given the whole gradient of a replicated result, and only one may count it.
        replicated = [dim for dim in self._layout.working_dims if placements[dim].is_replicate()]
        local = collectives.leaving(local, counts=not any(map(mesh.get_local_rank, replicated)))
        shape, strides = torch.Size(whole.shape), tuple(contiguous_strides(whole.shape))
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)


def _plan(
    results: Sequence[Node], differentiated: Container[Node], a: DTensor, b: Sequence[DTensor], strict: bool
) -> tuple[MeshLayout, Shard]:
    """Gives up, one at a time, the axes along which a rank cannot work alone."""

    def give_up(problem: str) -> None:
        if strict:
            raise UnsupportedError(f"strict: {problem}") from None
        warnings.warn(f"{problem}; every rank computes all of it", RuntimeWarning, stacklevel=6)

    summing, sharings = read_placements(a, b)
    if summing and strict:
        raise UnsupportedError("strict: K is sharded, so the product is stored in order to be summed")
    if summing and leaves_a_rank_out(a.device_mesh, summing, a.shape[-1]):
        give_up("K is sharded, and some ranks have none of it")
        summing = ()
    while True:
        try:
            layout = MeshLayout(a, b, summing, sharings)
            shard = Shard(results, layout.axes, layout.coordinates, differentiated=differentiated)
            for result, cuts in zip(results, shard.cuts, strict=True):
                for axis, cut in enumerate(cuts):
                    if cut and not layout.is_placement(axis, cut, result.shape):
                        raise NotLocalError(axis, "no placement describes how a result would be sharded")
            return layout, shard
        except NotLocalError as error:
            dim = list(sharings)[error.axis]
            give_up(f"the product is sharded along dimension {dim}, and {error}")
            del sharings[dim]


def _check(mesh: DeviceMesh, traced: Traced, inputs: Sequence[Any]) -> None:
    if traced.is_grouped:
        raise UnsupportedError("a grouped product cannot take DTensors; call it on each rank's own experts and rows")
    tensors = [x for x in inputs if isinstance(x, DTensor)]
    if other := next((x.device_mesh for x in tensors if x.device_mesh != mesh), None):
        raise ArgumentError(f"a is on {mesh} and another input is on {other}; put them on one mesh")
    if mesh.get_coordinate() is None:
        raise ArgumentError(f"this rank is not in {mesh}, so it cannot take part in the call")
