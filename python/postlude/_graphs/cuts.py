"""How each value of a graph is shared out, given how the accumulator is."""

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence
from typing import TypeAlias

from postlude._core import NodeKind
from postlude._graphs.node import Node, Shape, ordered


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


Cuts: TypeAlias = tuple[Cut | None, ...]  # one for each axis


class Cutting:
    """It is the same for every shard. Raises NotLocalError if some shard would need another's values."""

    def __init__(self, results: Sequence[Node], axes: Sequence[Axis], given: Container[Node]) -> None:
        self._axes = axes
        self._whole: Cuts = (None,) * len(axes)
        self._cuts: dict[Node, Cuts] = {}  # of the nodes that depend on the accumulator; the others are cut on demand

        nodes = ordered(results, given)
        for node in nodes:
            if node.kind is NodeKind.ACCUMULATOR:
                self._cuts[node] = tuple(axis.cut for axis in axes)
            elif node not in given and any(operand in self._cuts for operand in node.operands):
                self._cuts[node] = tuple(self._inherited(node, axis) for axis in range(len(axes)))
        self.of_results = [self._cuts.get(result, self._whole) for result in results]

        # For each node, operands first: each way in which it is needed, and how its operands are then cut.
        self.demands: dict[Node, dict[Cuts, list[Cuts]]] = {node: {} for node in nodes}
        for result, cuts in zip(results, self.of_results, strict=True):
            self.demands[result][cuts] = []
        for node in reversed(nodes):
            for cuts, operand_cuts in self.demands[node].items():
                for position, operand in enumerate(() if node in given else node.operands):
                    operand_cuts.append(self._demand(node, cuts, position))
                    self.demands[operand].setdefault(operand_cuts[-1], [])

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
        is_source = node.kind is NodeKind.GATHER and position == 0
        spanned = node.operands if node.kind is NodeKind.REDUCE else [operand] * is_source
        for axis, (cut, has) in enumerate(zip(cuts, own, strict=True)):
            line = next(filter(None, (self._cuts.get(x, self._whole)[axis] for x in spanned)), None)
            if line and line.dim in node.dims:
                if cut:
                    raise NotLocalError(axis, "it is indexed by something that is sharded too")
                wanted.append(line)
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
