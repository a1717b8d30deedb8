"""A backward pass that recomputes the product a chunk at a time, so that nothing of its size is ever stored."""

from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from postlude._core import NodeKind
from postlude._fused import Fused
from postlude._graphs.cuts import Axis, Cut, NotLocalError
from postlude._graphs.node import Node, ordered
from postlude._graphs.shards import Shard
from postlude._torch.autograd.products import OperandGradients, compute_dtype, operand_dims
from postlude._torch.autograd.program import Evaluation

_FEWEST_CHUNKS = 8
_SMALLEST, _LARGEST = 2**21, 2**27  # elements in a chunk: enough to fill a device, and then no more memory than that
_TILE = 256  # whole tiles of every kernel
_LINE = 8  # columns that keep a chunk's lines aligned
_DEEP = 2048  # a K from which the product costs as much again as eager PyTorch's passes over it
_KEPT_SHARE = 4  # a tile can hold the same columns of four equal parts, and so store one of them


def leading_columns(accumulator: Node, depth: int) -> Node | None:
    """The part of the product that is better kept than recomputed, if any.

    It is unrounded, since a rounded logit would no longer cancel against its row's logsumexp.
    """
    *others, columns = accumulator.shape or (0,)
    is_chunked = accumulator.count >= _FEWEST_CHUNKS * _SMALLEST and columns > max(others, default=0)
    if not is_chunked or depth < _DEEP or columns % (_KEPT_SHARE * _LINE) or not accumulator.is_floating:
        return None
    return accumulator.slice(len(others), 0, columns // _KEPT_SHARE).unrounded()


def plan_chunks(
    targets: Sequence[Node], gradient: Node | None, given: Collection[Node], leading: Node | None, like: Fused
) -> "Chunks | None":
    """None if the product is small or not needed, or if the targets cannot be had from one sweep along any axis."""
    accumulator = next(iter(_accumulators(targets, given)), None)
    if accumulator is None:
        return None
    elements = min(max(accumulator.count // _FEWEST_CHUNKS, _SMALLEST), _LARGEST)
    for dim, extent in sorted(enumerate(accumulator.shape), key=lambda pair: -pair[1]):
        width = max(elements * extent // accumulator.count, 1)
        width = -(-width // _TILE) * _TILE if extent >= _TILE * _FEWEST_CHUNKS else width
        if width >= extent:
            continue
        kept = leading if dim == len(accumulator.shape) - 1 else None
        end = kept.shape[dim] if kept else 0
        # A sliver at the end would take another mainloop, which sums K in another order. It joins the chunk before it.
        starts = range(end, max(extent - width // 4, end + 1), width)
        axis = Axis(Cut(dim, (extent,)), (*range(0, end, width), *starts, extent))
        try:
            return Chunks(targets, gradient, given, kept, like, axis)
        except NotLocalError:
            continue
    return None


def _accumulators(targets: Sequence[Node], given: Collection[Node] = ()) -> tuple[Node, ...]:
    return tuple(x for x in ordered(targets, given) if x.kind is NodeKind.ACCUMULATOR and x not in given)


class Chunks:
    """`gradient`, if there is one, is the accumulator's. It is among the targets, and each chunk of it is used up."""

    def __init__(
        self,
        targets: Sequence[Node],
        gradient: Node | None,
        given: Collection[Node],
        leading: Node | None,
        like: Fused,
        axis: Axis,
    ) -> None:
        self._axis, self._leading = axis, leading
        self._shards = [Shard(targets, [axis], [index], given) for index in range(len(axis.bounds) - 1)]
        first = self._shards[0]
        self._cuts = {target: cut for target, (cut,) in zip(targets, first.cuts, strict=True)}
        self._gradient = None if gradient is None else targets.index(gradient)
        self._finished = {x: local for x, local in zip(targets, first.results, strict=True) if not self._cuts[x]}

        later = {node for stage in first.stages()[1:] for node in stage}
        cuts = [*self._cuts.values(), *(cut for _, (cut,) in first.pieces.values())]
        if (
            not later <= set(self._finished.values())
            or any(cut and len(cut.runs) > 1 for cut in cuts)
            or (gradient is not None and self._cuts[gradient] != axis.cut)
        ):
            raise NotLocalError(0, "one sweep is not enough")

        kept_chunks = axis.bounds.index(leading.shape[-1]) if leading else 0
        swept = [self._swept(shard) for shard in self._shards]
        # For each chunk, the nodes that are read from `leading`: its accumulator, or none.
        self._kept = [_accumulators(nodes) if index < kept_chunks else () for index, nodes in enumerate(swept)]
        programs = {pair: Evaluation(pair[0], like, pair[1]) for pair in set(zip(swept, self._kept, strict=True))}
        self._sweeps = [programs[pair] for pair in zip(swept, self._kept, strict=True)]
        self._finish = Evaluation(list(self._finished.values()), like)

    def _swept(self, shard: Shard) -> tuple[Node, ...]:
        cut = [local for local, (cut,) in zip(shard.results, shard.cuts, strict=True) if cut]
        return (*cut, *(exchange.partial for exchange in shard.exchanges.values()))

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        values: MutableMapping[Node, Any],
        stored: Collection[Node],
        sides: Sequence[int],
        products: OperandGradients,
    ) -> dict[int, Tensor]:
        """Adds the `stored` targets to `values`, and returns the gradients of the operands in `sides`."""
        operands, dims = (a, b), operand_dims(a.shape, b.shape)[self._axis.cut.dim]
        sides = () if self._gradient is None else sides
        # An operand that every chunk uses whole sums its gradient unrounded.
        wide = compute_dtype(a.dtype)
        totals = {
            side: torch.zeros_like(operands[side], dtype=wide)
            if dims[side] is None
            else torch.empty_like(operands[side])
            for side in sides
        }
        for target, cut in self._cuts.items():
            if cut and target in stored:
                values[target] = a.new_empty(target.shape, dtype=getattr(torch, target.dtype))
        rows: dict[Node, list[Tensor]] = {name: [] for name in self._shards[0].exchanges}

        for index, (shard, sweep) in enumerate(zip(self._shards, self._sweeps, strict=True)):
            part = self._narrowing(index)
            local = self._inputs(shard, values, part)
            parts = part(a, dims[0]), part(b, dims[1])
            for accumulator in self._kept[index]:
                assert self._leading
                local[accumulator] = values[self._leading][..., slice(*self._axis.bounds[index : index + 2])]
            sweep(*parts, local)
            for name, exchange in shard.exchanges.items():
                rows[name].append(local[exchange.partial])
            for (target, cut), result in zip(self._cuts.items(), shard.results, strict=True):
                if cut and target in stored:
                    part(values[target], cut.dim).copy_(local[result])
            for side, total in totals.items():
                update = products.add if dims[side] is None else products.write
                update(side, local[shard.results[self._gradient or 0]], *parts, part(total, dims[side]))

        local = self._inputs(self._shards[0], values, self._narrowing(0))
        local.update({name: torch.cat(partials) for name, partials in rows.items()})
        self._finish(a, b, local)
        values.update({target: local[result] for target, result in self._finished.items()})
        return {side: total.to(operands[side].dtype) for side, total in totals.items()}

    def _narrowing(self, index: int) -> Callable[[Any, int | None], Any]:
        def part(x: Any, dim: int | None) -> Any:
            if dim is None:
                return x
            window = self._axis.window(index, x.shape[dim])
            return x.narrow(dim, window.start, len(window))

        return part

    @staticmethod
    def _inputs(shard: Shard, values: MutableMapping[Node, Any], part: Callable[..., Any]) -> dict[Node, Any]:
        pieces = {name: part(values[node], cut and cut.dim) for name, (node, (cut,)) in shard.pieces.items()}
        return {**pieces, **shard.offsets}
