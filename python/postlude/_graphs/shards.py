"""What a graph computes on one part of the accumulator: a rank's shard, or a chunk of a backward pass."""

import dataclasses
import math
from collections.abc import Container, Sequence

from postlude._core import NodeKind, Reduction
from postlude._graphs.cuts import Axis, Cut, Cuts, Cutting, NotLocalError
from postlude._graphs.derivatives import winners
from postlude._graphs.node import (
    Node,
    Shape,
    apply,
    in_stages,
    peak_of,
    placeholder,
    shift_for,
    size,
    where,
    with_extent,
)
from postlude._graphs.rules import with_surrogate

_EXTREMES = (Reduction.MAX, Reduction.MIN)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Every shard along `axes` contributes its `partial`, which is a row, and sees all of the rows in order."""

    partial: Node
    axes: tuple[int, ...]


class Shard:
    """`results` as the shard at `coordinates` computes them. Shards of one size have the very same nodes.

    A gradient will pass through the nodes that are `differentiated`.
    """

    def __init__(
        self,
        results: Sequence[Node],
        axes: Sequence[Axis],
        coordinates: Sequence[int],
        given: Container[Node] = (),
        differentiated: Container[Node] = (),
    ) -> None:
        self.pieces: dict[Node, tuple[Node, Cuts]] = {}  # placeholders for parts of the graph's inputs
        self.offsets: dict[Node, int] = {}  # placeholders for where this shard starts
        self.exchanges: dict[Node, Exchange] = {}  # placeholders for what the shards know between them
        self._axes, self._coordinates, self._given = axes, coordinates, given
        self._differentiated = differentiated
        cutting = Cutting(results, axes, given)
        self.cuts = cutting.of_results
        local: dict[tuple[Node, Cuts], Node] = {}
        for node, demands in cutting.demands.items():
            for cuts, operand_cuts in demands.items():
                operands = tuple(local[pair] for pair in zip(node.operands, operand_cuts, strict=False))
                local[node, cuts] = self._localise(node, cuts, operands, operand_cuts[0] if operands else cuts)
        self.results = [local[pair] for pair in zip(results, self.cuts, strict=True)]

    def stages(self) -> list[list[Node]]:
        """The results and partials, in runs with an exchange between each and the next."""
        return in_stages(self.results, {rows: [exchange.partial] for rows, exchange in self.exchanges.items()})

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
            case NodeKind.REDUCE if along and node.reduction in _EXTREMES and node in self._differentiated:
                return self._shared_extreme(local, list(along))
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
        x, axes = local.operands[0], list(along)
        if local.reduction is Reduction.SQUARED_DEVIATION:
            span = size(x.count // local.count).relabel(x.dtype)
            counts = self._exchanged(span, axes)
            means = self._exchanged(x.sum(local.dims) / span, axes)
            apart = means - (means * counts).sum([0]) / counts.sum([0])
            combined = (self._exchanged(local, axes) + apart * apart * counts).sum([0])
        elif local.reduction in (Reduction.SHIFTED_EXP_SUM, Reduction.SHIFTED_DOT):
            peaks, parts = self._exchanged(peak_of(x, local.dims), axes), self._exchanged(local, axes)
            shift = shift_for(peaks.reduce(Reduction.MAX, [0]))
            if local.reduction is Reduction.SHIFTED_EXP_SUM:
                combined = (parts * apply("exp", peaks - shift).relabel(parts.dtype)).sum([0])
            else:
                masses = self._exchanged(local.operands[1].sum(local.dims), axes)
                combined = (parts + masses * (shift_for(peaks) - shift)).sum([0])
        elif local.reduction in (Reduction.ARGMAX, Reduction.ARGMIN):
            extreme = Reduction.MAX if local.reduction is Reduction.ARGMAX else Reduction.MIN
            values = self._exchanged(x.reduce(extreme, local.dims).detach(), axes)
            positions = self._exchanged(self._global_position(local, whole, along), axes)
            wins = values.eq(values.reduce(extreme, [0])) | apply("isnan", values)
            combined = where(wins, positions, size(math.prod(whole))).reduce(Reduction.MIN, [0])
        else:
            combined = self._exchanged(local, axes).reduce(local.reduction, [0])
        return combined.relabel(local.dtype).reshape(local.shape)

    def _shared_extreme(self, local: Node, axes: Sequence[int]) -> Node:
        """Tied elements share the gradient evenly, so each shard's share is in proportion to how many it has."""
        extremes = self._exchanged(local, axes)
        counts = self._exchanged(winners(local).relabel("int64").sum(local.dims), axes)
        combined = extremes.reduce(local.reduction, [0])
        ties = where(winners(combined), counts, 0).relabel(extremes.dtype)
        surrogate = (extremes * (ties / ties.sum([0]))).sum([0])
        return with_surrogate(combined, surrogate).relabel(local.dtype).reshape(local.shape)

    def _global_position(self, local: Node, whole: Shape, along: dict[int, Cut]) -> Node:
        offsets = {cut.dim: self._offset(axis, cut) for axis, cut in along.items()}
        position, rest, stride = size(0), local, 1
        for dim in reversed(local.dims):
            extent = size(local.operands[0].shape[dim])
            position += (apply("fmod", rest, extent) + offsets.get(dim, 0)) * size(stride)
            rest, stride = apply("trunc_divide", rest, extent), stride * whole[dim]
        return position
