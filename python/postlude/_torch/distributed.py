"""A fused call on DTensors. Each rank fuses its own part of the product, and DTensor moves whatever must move.

On a rank, the gradient of anything replicated is a partial sum: the ranks' gradients add up to the true one.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from postlude._core import NodeKind
from postlude._errors import ArgumentError, UnsupportedError
from postlude._fused import Fused
from postlude._graphs import shards
from postlude._graphs.node import Node, in_stages, ordered, results_of
from postlude._graphs.shards import Axis, Cut, Cuts, NotLocalError
from postlude._torch import collectives
from postlude._torch.products import operand_dims, shape_of_b
from postlude._torch.program import Evaluation
from postlude._tracing.trace import Traced
from postlude._tracing.views import contiguous_strides


@dataclasses.dataclass(frozen=True)
class _Sharing:
    """The mesh dimensions that share out a dimension of the product, and the operands' dimensions along it."""

    mesh_dims: tuple[int, ...]
    of_a: int | None
    of_b: int | None


class Distributed:
    """Runs the calls of one signature. `inputs` are `a`, the matrices of `b`, then the run-time arguments."""

    def __init__(self, fused: Fused, traced: Traced, inputs: Sequence[Any]) -> None:
        a, *b = inputs[: traced.operand_count]
        self._mesh: DeviceMesh = a.device_mesh
        self._traced = traced
        _check(self._mesh, traced, inputs)
        self._results = results_of(traced.graph)
        dims = operand_dims(a.shape, shape_of_b(tuple(b)))
        self._summing, sharings = _read_placements(a, b[0], dims)
        if self._summing and fused._options.strict:
            raise UnsupportedError("strict: K is sharded, so the product is stored in order to be summed")

        while True:
            try:
                self._shard = self._plan(sharings, [a.shape, *(x.shape for x in b)])
                break
            except NotLocalError as error:
                dim = list(sharings)[error.axis]
                problem = f"the product is sharded along dimension {dim}, and {error}"
                if fused._options.strict:
                    raise UnsupportedError(f"strict: {problem}") from None
                warnings.warn(f"{problem}; every rank computes all of it", RuntimeWarning, stacklevel=4)
                del sharings[dim]

        sources = {rows: [exchange.partial] for rows, exchange in self._shard.exchanges.items()}
        stages = in_stages(self._shard.results, sources)
        nodes = ordered(itertools.chain(*stages))
        self._summed = [node for node in nodes if node.kind is NodeKind.ACCUMULATOR and self._summing]
        self._product = Evaluation([node.unrounded() for node in self._summed], fused)
        self._stages = [Evaluation(stage, fused, self._summed) for stage in stages]

    def __call__(self, inputs: Sequence[Any]) -> list[DTensor]:
        count = self._traced.operand_count
        a, b = self._operands(inputs[0], inputs[1:count])
        arguments = [*inputs[count:], *self._traced.constants]
        values: dict[Node, Any] = dict(self._shard.offsets)
        for name, (node, cuts) in self._shard.pieces.items():
            assert isinstance(node.index, int)
            values[name] = self._piece(arguments[node.index], cuts)
        self._product(a, b, values)
        for node in self._summed:
            values[node] = collectives.summed(values.pop(node.unrounded()), self._mesh, self._summing)
        for stage in self._stages:
            stage(a, b, values)
            for rows, exchange in self._shard.exchanges.items():
                if rows not in values and exchange.partial in values:
                    mesh_dims = [dim for axis in exchange.axes for dim in self._sharings[axis].mesh_dims]
                    values[rows] = collectives.stacked(values[exchange.partial], self._mesh, mesh_dims)
        parts = zip(self._results, self._shard.results, self._shard.cuts, strict=True)
        results: list[DTensor] = []
        seen: set[Node] = set()
        for whole, local, cuts in parts:
            is_shared = local in seen or local.kind is NodeKind.ARGUMENT  # results are distinct arrays
            results.append(self._distributed(values[local].clone() if is_shared else values[local], whole, cuts))
            seen.add(local)
        return results

    def _plan(self, sharings: Mapping[int, _Sharing], shapes: Sequence[torch.Size]) -> shards.Shard:
        self._sharings = list(sharings.values())
        self._axes: list[Axis] = []
        coordinates = []
        for index, (dim, sharing) in enumerate(sharings.items()):
            if sharing.of_a is not None:
                runs = [shapes[0][sharing.of_a]]
            else:  # the matrices of b lie side by side, and each is sharded on its own
                runs = [
                    shape[sharing.of_b or 0] for shape in shapes[1 : None if sharing.of_b == len(shapes[1]) - 1 else 2]
                ]
            axis = Axis(Cut(dim, tuple(runs)), self._bounds(runs[0], sharing))
            if any(start == end for start, end in itertools.pairwise(axis.bounds)):
                raise NotLocalError(index, "some ranks have none of it")
            if not all(self._is_natural(axis, sharing, run) for run in runs):
                raise NotLocalError(index, "the matrices of b are not shared out in the same proportions")
            self._axes.append(axis)
            coordinates.append(0)
            for mesh_dim in sharing.mesh_dims:
                coordinates[-1] = coordinates[-1] * self._mesh.size(mesh_dim) + self._mesh.get_local_rank(mesh_dim)
        shard = shards.Shard(self._results, self._axes, coordinates)
        for result, cuts in zip(self._results, shard.cuts, strict=True):
            for index, cut in enumerate(cuts):
                if cut and not self._is_placement(index, cut, result.shape):
                    raise NotLocalError(index, "no placement describes how a result would be sharded")
        return shard

    def _bounds(self, extent: int, sharing: _Sharing) -> tuple[int, ...]:
        """Where DTensor's shards begin and end: each mesh dimension in turn splits as torch.chunk does."""
        bounds = [0, extent]
        for count in map(self._mesh.size, sharing.mesh_dims):
            pairs = itertools.pairwise(bounds)
            bounds = [min(lo + i * math.ceil((hi - lo) / count), hi) for lo, hi in pairs for i in range(count)] + [
                extent
            ]
        return tuple(bounds)

    def _is_natural(self, axis: Axis, sharing: _Sharing, extent: int) -> bool:
        own = self._bounds(extent, sharing)
        return all(bound * extent == other * axis.bounds[-1] for bound, other in zip(axis.bounds, own, strict=True))

    def _is_placement(self, index: int, cut: Cut, shape: Sequence[int]) -> bool:
        return len(cut.runs) == 1 and self._is_natural(self._axes[index], self._sharings[index], shape[cut.dim])

    def _placements(self, dims: Sequence[int | None], summed: int | None = None) -> list[Placement]:
        """`dims` has a tensor's dimension along each axis, and `summed` its dimension along K."""
        placements: list[Placement] = [Replicate()] * self._mesh.ndim
        groups = [*(sharing.mesh_dims for sharing in self._sharings), self._summing]
        for mesh_dims, dim in zip(groups, [*dims, summed], strict=True):
            for mesh_dim in mesh_dims:
                placements[mesh_dim] = Replicate() if dim is None else Shard(dim)
        return placements

    @property
    def _working_dims(self) -> list[int]:
        """The mesh dimensions along which ranks do different work."""
        return [*self._summing, *(dim for sharing in self._sharings for dim in sharing.mesh_dims)]

    def _local(self, x: DTensor, placements: Sequence[Placement]) -> Tensor:
        working = self._working_dims
        of_gradient = [
            Partial() if dim in working and own.is_replicate() else own for dim, own in enumerate(placements)
        ]
        moved = x if x.placements == tuple(placements) else x.redistribute(placements=placements)
        return collectives.arrived(moved.to_local(grad_placements=of_gradient))

    def _operands(self, a: DTensor, b: Sequence[DTensor]) -> tuple[Tensor, Any]:
        of_a = self._placements([sharing.of_a for sharing in self._sharings], a.dim() - 1)
        of_b = self._placements([sharing.of_b for sharing in self._sharings], max(b[0].dim() - 2, 0))
        matrices = tuple(self._local(x, of_b) for x in b)
        return self._local(a, of_a), matrices if len(b) > 1 else matrices[0]

    def _piece(self, x: Any, cuts: Cuts) -> Any:
        """The part of an argument that this rank needs. Where no placement describes it, it is cut from the whole."""
        if isinstance(x, DTensor):
            placed = [cut if cut and self._is_placement(i, cut, x.shape) else None for i, cut in enumerate(cuts)]
            x = self._local(x, self._placements([cut.dim if cut else None for cut in placed]))
            cuts = tuple(None if done else cut for cut, done in zip(cuts, placed, strict=True))
        for index, cut in enumerate(cuts):
            if cut:
                windows = [self._shard.window(index, run) for run in cut.runs]
                runs = zip(x.split(cut.runs, cut.dim), windows, strict=True)
                x = torch.cat([run.narrow(cut.dim, window.start, len(window)) for run, window in runs], cut.dim)
        return x

    def _distributed(self, local: Tensor, whole: Node, cuts: Cuts) -> DTensor:
        placements = self._placements([cut.dim if cut else None for cut in cuts])
        # Every rank is given the whole gradient of a replicated result, and only one may count it.
        replicated = [dim for dim in self._working_dims if placements[dim].is_replicate()]
        local = collectives.leaving(local, counts=not any(map(self._mesh.get_local_rank, replicated)))
        layout: Any = {"shape": torch.Size(whole.shape), "stride": tuple(contiguous_strides(whole.shape))}
        return DTensor.from_local(local, self._mesh, placements, **layout)


def _check(mesh: DeviceMesh, traced: Traced, inputs: Sequence[Any]) -> None:
    if traced.is_grouped:
        raise UnsupportedError("a grouped product cannot take DTensors; call it on each rank's own experts and rows")
    tensors = [x for x in inputs if isinstance(x, DTensor)]
    if other := next((x.device_mesh for x in tensors if x.device_mesh != mesh), None):
        raise ArgumentError(f"a is on {mesh} and another input is on {other}; put them on one mesh")
    if mesh.get_coordinate() is None:
        raise ArgumentError(f"this rank is not in {mesh}, so it cannot take part in the call")
    if traced.why_not_differentiable and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise UnsupportedError(traced.why_not_differentiable)


def _read_placements(
    a: DTensor, b: DTensor, dims: Sequence[tuple[int | None, int | None]]
) -> tuple[tuple[int, ...], dict[int, _Sharing]]:
    """The mesh dimensions that share out K, and those that share out the product. Where the two disagree, `a` wins."""
    summing: list[int] = []
    shared: dict[int, list[int]] = {}
    for mesh_dim, placements in enumerate(zip(a.placements, b.placements, strict=True)):
        side = next((side for side, placement in enumerate(placements) if type(placement) is Shard), None)
        if side is None or a.device_mesh.size(mesh_dim) == 1:
            continue
        along = [
            dim for dim, pair in enumerate(dims) if placements[side].is_shard(pair[side]) and pair[side] is not None
        ]
        depth = (a.dim() - 1, max(b.dim() - 2, 0))[side]
        if along:
            shared.setdefault(along[0], []).append(mesh_dim)
        elif placements[side].is_shard(depth):
            summing.append(mesh_dim)
    return tuple(summing), {dim: _Sharing(tuple(mesh_dims), *dims[dim]) for dim, mesh_dims in shared.items()}
