"""What a graph computes on one part of the accumulator: a rank's shard, or a chunk of a backward pass."""

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence
from typing import TypeAlias

from postlude._core import NodeKind, Reduction
from postlude._graphs.node import Node, Shape, apply, ordered, placeholder, size, where, with_extent


class NotLocalError(Exception):
    """An element needs values from several shards along this axis, other than through a reduction."""

    def __init__(self, axis: int, reason: str) -> None:
        super().__init__(reason)
        self.axis = axis


@dataclasses.dataclass(frozen=True)
class Cut:
    """A dimension is a series of runs, and a shard has the same fraction of each. Most often there is one run."""

    dim: int
    runs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Axis:
    """A way in which the accumulator is shared out: shard i has `bounds[i]:bounds[i + 1]` of `bounds[-1]`."""

    cut: Cut
    bounds: tuple[int, ...]

    def window(self, shard: int, extent: int) -> range:
        """A shard's part of a run."""
        return range(*(extent * bound // self.bounds[-1] for bound in self.bounds[shard : shard + 2]))

    def divides(self, extent: int) -> bool:
        return all(extent * bound % self.bounds[-1] == 0 for bound in self.bounds)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Every shard along `axes` contributes its `partial`, which is a row, and sees all of the rows in order."""

    partial: Node
    axes: tuple[int, ...]


Cuts: TypeAlias = tuple[Cut | None, ...]  # one for each axis


class Shard:
    """`results` as the shard at `coordinates` computes them. Shards of one size have the very same nodes."""

    def __init__(
        self, results: Sequence[Node], axes: Sequence[Axis], coordinates: Sequence[int], given: Container[Node] = ()
    ) -> None:
        self.pieces: dict[Node, tuple[Node, Cuts]] = {}  # placeholders for parts of the graph's inputs
        self.offsets: dict[Node, int] = {}  # placeholders for where this shard starts
        self.exchanges: dict[Node, Exchange] = {}  # placeholders for what the shards know between them
        self._axes, self._coordinates, self._given = axes, coordinates, given
        self._whole: Cuts = (None,) * len(axes)
        self._cuts: dict[Node, Cuts] = {}  # of the nodes that depend on the accumulator; the others are cut on demand

        nodes = ordered(results, given)
        for node in nodes:
            if node.kind is NodeKind.ACCUMULATOR:
                self._cuts[node] = tuple(axis.cut for axis in axes)
            elif node not in given and any(operand in self._cuts for operand in node.operands):
                self._cuts[node] = tuple(self._inherited(node, axis) for axis in range(len(axes)))
        self.cuts = [self._cuts.get(result, self._whole) for result in results]

        demands: dict[Node, dict[Cuts, list[Cuts]]] = {node: {} for node in nodes}
        for result, cuts in zip(results, self.cuts, strict=True):
            demands[result][cuts] = []
        for node in reversed(nodes):
            for cuts, operand_cuts in demands[node].items():
                for position, operand in enumerate(() if node in given else node.operands):
                    operand_cuts.append(self._demand(node, cuts, position))
                    demands[operand].setdefault(operand_cuts[-1], [])

        local: dict[tuple[Node, Cuts], Node] = {}
        for node in nodes:
            for cuts, operand_cuts in demands[node].items():
                operands = tuple(local[pair] for pair in zip(node.operands, operand_cuts, strict=False))
                local[node, cuts] = self._localise(node, cuts, operands, operand_cuts[0] if operands else cuts)
        self.results = [local[pair] for pair in zip(results, self.cuts, strict=True)]

    def _inherited(self, node: Node, axis: int) -> Cut | None:
        """How the node is cut, given how its operands are."""
        cuts = [self._cuts[x][axis] if x in self._cuts else None for x in node.operands]
        if node.kind is NodeKind.GATHER and cuts[0] and cuts[0].dim == node.dims[0]:
            cuts[0] = None
        cut = next(filter(None, cuts), None)
        if cut is None:
            return None
        match node.kind:
            case NodeKind.RESHAPE:
                return self._reshaped(cut, axis, node.operands[0].shape, node.shape)
            case NodeKind.PERMUTE:
                return Cut(node.dims.index(cut.dim), cut.runs)
            case NodeKind.REDUCE if cut.dim in node.dims:
                return None
            case NodeKind.SLICE if cut.dim in node.dims:
                return self._sliced(cut, axis, node.start, node.shape[cut.dim], node.step)
            case NodeKind.CONCATENATE if cut.dim in node.dims:
                if not all(piece and piece.dim == cut.dim for piece in cuts):
                    raise NotLocalError(axis, "it is concatenated with something that is not sharded alike")
                return Cut(cut.dim, tuple(run for piece in cuts if piece for run in piece.runs))
        return cut

    def _demand(self, node: Node, cuts: Cuts, position: int) -> Cuts:
        """How an operand must be cut, for the node to be cut as `cuts`."""
        operand = node.operands[position]
        own = self._cuts.get(operand, self._whole)
        wanted: list[Cut | None] = []
        for axis, (cut, has) in enumerate(zip(cuts, own, strict=True)):
            spans = node.kind is NodeKind.REDUCE or (node.kind is NodeKind.GATHER and position == 0)
            if spans and has and has.dim in node.dims:
                if cut:
                    raise NotLocalError(axis, "it is indexed by something that is sharded too")
                wanted.append(has)
            else:
                wanted.append(cut and self._cut_behind(node, position, cut, axis))
            if has and has != wanted[-1]:
                raise NotLocalError(axis, "an element needs the product in two different layouts")
            if (found := wanted[-1]) and any(other and other.dim == found.dim for other in wanted[:-1]):
                raise NotLocalError(axis, "it is merged with another sharded dimension")
        return tuple(wanted)

    def _cut_behind(self, node: Node, position: int, cut: Cut, axis: int) -> Cut | None:
        operand = node.operands[position]
        match node.kind:
            case NodeKind.RESHAPE:
                return self._reshaped(cut, axis, node.shape, operand.shape)
            case NodeKind.PERMUTE:
                return Cut(node.dims[cut.dim], cut.runs)
            case NodeKind.BROADCAST if operand.shape[cut.dim] == 1:
                return None
            case NodeKind.GATHER if cut.dim in node.dims and position == 0:
                return None
            case NodeKind.CONCATENATE if cut.dim in node.dims:
                start = sum(piece.shape[cut.dim] for piece in node.operands[:position])
                return self._sliced(cut, axis, start, operand.shape[cut.dim], 1)
            case NodeKind.SLICE if cut.dim in node.dims:
                if operand in self._cuts and self._cuts[operand][axis]:
                    return self._cuts[operand][axis]
                if node.step != 1:
                    raise NotLocalError(axis, "an argument is sliced with a step along it")
                after = operand.shape[cut.dim] - node.start - node.shape[cut.dim]
                runs = tuple(run for run in (node.start, *cut.runs, after) if run)
                if not all(map(self._axes[axis].divides, runs)):
                    raise NotLocalError(axis, "an argument's slice does not line up with the shards")
                return Cut(cut.dim, runs)
        return cut

    def _reshaped(self, cut: Cut, axis: int, before: Shape, after: Shape) -> Cut:
        inner = math.prod(before[cut.dim + 1 :])
        for dim, extent in enumerate(after):
            stride = math.prod(after[dim + 1 :])
            runs = tuple(run * inner // stride for run in cut.runs)
            if any(run * inner % stride for run in cut.runs) or not all(map(self._axes[axis].divides, runs)):
                continue
            runs = runs[:1] if len(set(runs)) == 1 else runs
            if extent % sum(runs) == 0:
                return Cut(dim, runs * (extent // sum(runs)))
        raise NotLocalError(axis, f"the shards do not line up with a reshape between {before} and {after}")

    def _sliced(self, cut: Cut, axis: int, start: int, count: int, step: int) -> Cut:
        ends = [0, *itertools.accumulate(cut.runs)]
        if step == 1 and start in ends and start + count in ends:
            return Cut(cut.dim, cut.runs[ends.index(start) : ends.index(start + count)])
        strides_all = step > start and count * step == ends[-1] and not any(run % step for run in cut.runs)
        if strides_all and all(self._axes[axis].divides(run // step) for run in cut.runs):
            return Cut(cut.dim, tuple(run // step for run in cut.runs))
        raise NotLocalError(axis, "a slice takes different amounts from different shards")

    def window(self, axis: int, extent: int) -> range:
        return self._axes[axis].window(self._coordinates[axis], extent)

    def _offset(self, axis: int, cut: Cut) -> Node:
        if len(cut.runs) > 1:
            raise NotLocalError(axis, "positions along it are needed, and a shard's are not consecutive")
        offset = placeholder(("offset", axis, cut.runs[0]), "int64", ())
        self.offsets[offset] = self.window(axis, cut.runs[0]).start
        return offset

    def _localise(self, node: Node, cuts: Cuts, operands: tuple[Node, ...], source_cuts: Cuts) -> Node:
        shape = node.shape
        for axis, cut in enumerate(cuts):
            if cut:
                shape = with_extent(shape, cut.dim, len(self.window(axis, shape[cut.dim])))
        if node in self._given or node.kind is NodeKind.ARGUMENT:
            piece = placeholder((node, cuts), node.dtype, shape)
            self.pieces[piece] = node, cuts
            return piece
        local = node.changed(shape=shape, operands=operands)
        along = {axis: cut for axis, cut in enumerate(source_cuts) if cut and (cut.dim in node.dims or not operands)}
        match node.kind:
            case NodeKind.IOTA:
                return sum((self._offset(*pair) for pair in along.items()), local)
            case NodeKind.SLICE if along and node.step == 1:
                return local.changed(start=len(self.window(next(iter(along)), node.start)))
            case NodeKind.GATHER if along:
                return self._gathered(local, along)
            case NodeKind.REDUCE if along:
                return self._reduced(local, node.operands[0].shape, along)
        return local

    def _exchanged(self, partial: Node, axes: Sequence[int]) -> Node:
        row = partial.unrounded().reshape((1, partial.count))
        count = math.prod(len(self._axes[axis].bounds) - 1 for axis in axes)
        # Named by position, so that shards of different sizes agree on it.
        rows = placeholder(("exchange", len(self.exchanges)), row.dtype, (count, partial.count))
        self.exchanges[rows] = Exchange(row, tuple(axes))
        return rows

    def _gathered(self, local: Node, along: dict[int, Cut]) -> Node:
        """Each shard offers the elements that it has, and zero for the rest."""
        ((axis, cut),) = along.items()
        source, indices = local.operands
        indices = indices - self._offset(axis, cut)
        inside = apply("minimum", apply("maximum", indices, 0), size(source.shape[cut.dim] - 1))
        offered = where(inside.eq(indices), local.changed(operands=(source, inside)), 0)
        numbers = offered.relabel("int32") if local.dtype == "bool" else offered
        return self._exchanged(numbers, [axis]).sum([0]).relabel(local.dtype).reshape(local.shape)

    def _reduced(self, local: Node, whole: Shape, along: dict[int, Cut]) -> Node:
        (x,), axes = local.operands, list(along)
        if local.reduction is Reduction.SQUARED_DEVIATION:
            span = size(x.count // local.count).relabel(x.dtype)
            counts = self._exchanged(span, axes)
            means = self._exchanged(x.sum(local.dims) / span, axes)
            apart = means - (means * counts).sum([0]) / counts.sum([0])
            combined = (self._exchanged(local, axes) + apart * apart * counts).sum([0])
        elif local.reduction in (Reduction.ARGMAX, Reduction.ARGMIN):
            extreme = Reduction.MAX if local.reduction is Reduction.ARGMAX else Reduction.MIN
            values = self._exchanged(x.reduce(extreme, local.dims).detach(), axes)
            positions = self._exchanged(self._global_position(local, whole, along), axes)
            wins = values.eq(values.reduce(extreme, [0])) | apply("isnan", values)
            combined = where(wins, positions, size(math.prod(whole))).reduce(Reduction.MIN, [0])
        else:
            combined = self._exchanged(local, axes).reduce(local.reduction, [0])
        return combined.relabel(local.dtype).reshape(local.shape)

    def _global_position(self, local: Node, whole: Shape, along: dict[int, Cut]) -> Node:
        offsets = {cut.dim: self._offset(axis, cut) for axis, cut in along.items()}
        position, rest, stride = size(0), local, 1
        for dim in reversed(local.dims):
            extent = size(local.operands[0].shape[dim])
            position += (apply("fmod", rest, extent) + offsets.get(dim, 0)) * size(stride)
            rest, stride = apply("trunc_divide", rest, extent), stride * whole[dim]
        return position
