"""Between DTensor's placements on a mesh, and the axes and cuts by which a graph is sharded."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from postlude._graphs.cuts import Axis, Cut, Cuts, NotLocalError
from postlude._torch.autograd.products import operand_dims, shape_of_b


@dataclasses.dataclass(frozen=True)
class Sharing:
    """The mesh dimensions that share out a dimension of the product, and the operands' dimensions along it."""

    mesh_dims: tuple[int, ...]
    of_a: int | None
    of_b: int | None


def read_placements(a: DTensor, b: Sequence[DTensor]) -> tuple[tuple[int, ...], dict[int, Sharing]]:
    """The mesh dimensions that share out K, and those that share out the product. Where the two disagree, `a` wins."""
    dims, depths = operand_dims(a.shape, shape_of_b(tuple(b))), _depth_dims(a, b[0])
    summing: list[int] = []
    shared: dict[int, list[int]] = {}
    for mesh_dim, placements in enumerate(zip(a.placements, b[0].placements, strict=True)):
        side = next((side for side, placement in enumerate(placements) if type(placement) is Shard), None)
        if side is None or a.device_mesh.size(mesh_dim) == 1:
            continue
        placement = placements[side]
        if along := [dim for dim, pair in enumerate(dims) if pair[side] is not None and placement.is_shard(pair[side])]:
            shared.setdefault(along[0], []).append(mesh_dim)
        elif placement.is_shard(depths[side]):
            summing.append(mesh_dim)
    return tuple(summing), {dim: Sharing(tuple(mesh_dims), *dims[dim]) for dim, mesh_dims in shared.items()}


def leaves_a_rank_out(mesh: DeviceMesh, mesh_dims: Sequence[int], extent: int) -> bool:
    """A rank with an empty part would trace another graph than the rest, and not join their collectives."""
    return any(start == end for start, end in itertools.pairwise(_bounds(mesh, mesh_dims, extent)))


def _bounds(mesh: DeviceMesh, mesh_dims: Sequence[int], extent: int) -> tuple[int, ...]:
    """Where DTensor's shards begin and end: each mesh dimension in turn splits as torch.chunk does."""
    bounds: tuple[int, ...] = (0, extent)
    for count in map(mesh.size, mesh_dims):
        pairs = itertools.pairwise(bounds)
        starts = [min(low + i * math.ceil((high - low) / count), high) for low, high in pairs for i in range(count)]
        bounds = (*starts, extent)
    return bounds


def _depth_dims(a: DTensor, b: DTensor) -> tuple[int, int]:
    return a.dim() - 1, max(b.dim() - 2, 0)


class MeshLayout:
    """How a product lies on a mesh, with an axis for each of `sharings`. Raises NotLocalError if one cannot be kept."""

    def __init__(
        self, a: DTensor, b: Sequence[DTensor], summing: Sequence[int], sharings: Mapping[int, Sharing]
    ) -> None:
        self.mesh: DeviceMesh = a.device_mesh
        self.summing = summing
        self._sharings = list(sharings.values())
        self.axes = [self._axis(index, dim, a, b) for index, dim in enumerate(sharings)]
        self.coordinates = [self._coordinate(sharing) for sharing in self._sharings]
        self.working_dims = [*summing, *self.mesh_dims(range(len(sharings)))]  # along which ranks do different work
        depths = _depth_dims(a, b[0])
        self.of_a = self._placements([sharing.of_a for sharing in self._sharings], depths[0])
        self.of_b = self._placements([sharing.of_b for sharing in self._sharings], depths[1])

    def mesh_dims(self, axes: Sequence[int]) -> list[int]:
        return [dim for axis in axes for dim in self._sharings[axis].mesh_dims]

    def is_placement(self, axis: int, cut: Cut, shape: Sequence[int]) -> bool:
        """Whether DTensor would cut a tensor of this shape in the same places."""
        return len(cut.runs) == 1 and self._is_natural(self.axes[axis], self._sharings[axis], shape[cut.dim])

    def placements(self, cuts: Cuts) -> list[Placement]:
        return self._placements([cut.dim if cut else None for cut in cuts], None)

    def _placements(self, dims: Sequence[int | None], summed: int | None) -> list[Placement]:
        """`dims` has a tensor's dimension along each axis, and `summed` its dimension along K."""
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        groups = [*(sharing.mesh_dims for sharing in self._sharings), self.summing]
        for mesh_dims, dim in zip(groups, [*dims, summed], strict=True):
            for mesh_dim in mesh_dims:
                placements[mesh_dim] = Replicate() if dim is None else Shard(dim)
        return placements

    def _axis(self, index: int, dim: int, a: DTensor, b: Sequence[DTensor]) -> Axis:
        sharing = self._sharings[index]
        if sharing.of_a is not None:
            runs = [a.shape[sharing.of_a]]
        elif sharing.of_b == b[0].dim() - 1:  # the matrices lie side by side, and each is sharded on its own
            runs = [matrix.shape[-1] for matrix in b]
        else:
            runs = [b[0].shape[sharing.of_b or 0]]
        axis = Axis(Cut(dim, tuple(runs)), _bounds(self.mesh, sharing.mesh_dims, runs[0]))
        if leaves_a_rank_out(self.mesh, sharing.mesh_dims, runs[0]):
            raise NotLocalError(index, "some ranks have none of it")
        if not all(self._is_natural(axis, sharing, run) for run in runs):
            raise NotLocalError(index, "the matrices of b are not shared out in the same proportions")
        return axis

    def _coordinate(self, sharing: Sharing) -> int:
        coordinate = 0
        for mesh_dim in sharing.mesh_dims:
            coordinate = coordinate * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(mesh_dim)
        return coordinate

    def _is_natural(self, axis: Axis, sharing: Sharing, extent: int) -> bool:
        own = _bounds(self.mesh, sharing.mesh_dims, extent)
        return all(bound * extent == other * axis.bounds[-1] for bound, other in zip(axis.bounds, own, strict=True))
