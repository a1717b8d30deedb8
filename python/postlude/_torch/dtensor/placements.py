"""Between DTensor's placements on a mesh, and the axes and cuts by which a graph is sharded."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from postlude import _core

Cuts: TypeAlias = Sequence[_core.Cut | None]  # one for each axis


@dataclasses.dataclass(frozen=True)
class Sharing:
    """The mesh dimensions that share out a product by one cut, as they do an input's dimension of `extent`."""

    cut: _core.Cut
    extent: int
    mesh_dims: list[int] = dataclasses.field(default_factory=list)


def read_placements(mesh: DeviceMesh, segment: _core.Graph, inputs: Sequence[Any]) -> list[Sharing]:
    """Each mesh dimension follows the first operand that is sharded along it, so `a` wins if the two disagree."""
    candidates = [(x.cut, inputs[x.origin.input], x.origin.dim) for x in _core.candidates_of(segment)]
    sharings: dict[int, Sharing] = {}
    for mesh_dim in range(mesh.ndim):
        for cut, x, dim in candidates if mesh.size(mesh_dim) > 1 else ():
            if isinstance(x, DTensor) and type(own := x.placements[mesh_dim]) is Shard and own.is_shard(dim):
                sharings.setdefault(cut.dim, Sharing(cut, x.shape[dim])).mesh_dims.append(mesh_dim)
                break
    return list(sharings.values())


def _bounds(mesh: DeviceMesh, mesh_dims: Sequence[int], extent: int) -> tuple[int, ...]:
    """Where DTensor's shards begin and end: each mesh dimension in turn splits as torch.chunk does."""
    bounds: tuple[int, ...] = (0, extent)
    for count in map(mesh.size, mesh_dims):
        pairs = itertools.pairwise(bounds)
        starts = [min(low + i * math.ceil((high - low) / count), high) for low, high in pairs for i in range(count)]
        bounds = (*starts, extent)
    return bounds


class MeshLayout:
    """How a product lies on a mesh, with an axis for each of `sharings`."""

    def __init__(self, mesh: DeviceMesh, sharings: Sequence[Sharing]) -> None:
        self.mesh = mesh
        self._sharings = list(sharings)
        self.axes = [_core.Axis(x.cut, _bounds(mesh, x.mesh_dims, x.extent)) for x in sharings]
        self.coordinates = [self._coordinate(sharing) for sharing in sharings]
        self.working_dims = self.mesh_dims(range(len(sharings)))  # along which ranks do different work

    def obstacle(self) -> _core.NotLocal | None:
        for index, axis in enumerate(self.axes):
            runs = axis.cut.runs
            # A rank with an empty part would trace another graph than the rest, and not join their collectives.
            if any(start == end for start, end in itertools.pairwise(axis.bounds)):
                return _core.NotLocal(index, "some ranks have none of it")
            if len(runs) > 1 and not all(self._is_natural(index, run) for run in runs):
                return _core.NotLocal(index, "the matrices of b are not shared out in the same proportions")
            if not all(map(axis.divides, runs)):
                return _core.NotLocal(index, "an input's shards do not line up with it")
        return None

    def mesh_dims(self, axes: Sequence[int]) -> list[int]:
        return [dim for axis in axes for dim in self._sharings[axis].mesh_dims]

    def is_placement(self, axis: int, cut: _core.Cut, shape: Sequence[int]) -> bool:
        """Whether DTensor would cut a tensor of this shape in the same places."""
        return len(cut.runs) == 1 and self._is_natural(axis, shape[cut.dim])

    def placements(self, cuts: Cuts) -> list[Placement]:
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        for sharing, cut in zip(self._sharings, cuts, strict=True):
            for mesh_dim in sharing.mesh_dims if cut else ():
                placements[mesh_dim] = Shard(cut.dim)  # type: ignore[union-attr]
        return placements

    def _coordinate(self, sharing: Sharing) -> int:
        coordinate = 0
        for mesh_dim in sharing.mesh_dims:
            coordinate = coordinate * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(mesh_dim)
        return coordinate

    def _is_natural(self, axis: int, extent: int) -> bool:
        bounds, own = self.axes[axis].bounds, _bounds(self.mesh, self._sharings[axis].mesh_dims, extent)
        return all(bound * extent == other * bounds[-1] for bound, other in zip(bounds, own, strict=True))
