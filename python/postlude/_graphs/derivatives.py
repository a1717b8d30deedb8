"""Reverse-mode differentiation. The formula for each pointwise operation is in the operation table."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType

from postlude import _core
from postlude._core import NodeKind, Reduction
from postlude._graphs.node import (
    Node,
    apply,
    concatenate,
    full,
    iota,
    ordered,
    peak_of,
    placeholder,
    reached,
    shift_for,
    size,
    where,
    with_extent,
)
from postlude._graphs.rules import rule_of

_FORMULAS: dict[str, list[CodeType]] = {
    name: [compile(formula.strip(), f"<gradient of {name}>", "eval") for formula in formulas.split(";") if formula]
    for name, formulas in _core.gradient_formulas().items()
}
_OPERATIONS = {name: functools.partial(apply, name) for name in _FORMULAS}


@dataclasses.dataclass(frozen=True)
class Scatter:
    """The gradient of a gather, which no kernel can compute: `values`, added up at `indices` along `dim`."""

    dim: int
    indices: Node  # they broadcast to the values
    values: Node


@dataclasses.dataclass(frozen=True)
class Derivatives:
    gradients: dict[Node, Node]  # of each source that the results depend on
    scatters: dict[Node, Scatter]  # what each placeholder in them stands for


def connected(results: Iterable[Node], sources: Collection[Node]) -> set[Node]:
    """The nodes that have a gradient with respect to `sources`, even if that is zero, as a floor's is."""
    return reached(ordered(results), sources, _carries_gradient)


def receiving(results: Sequence[Node]) -> set[Node]:
    """The nodes that a gradient of `results` arrives at, as no detach or integer lies in its way."""
    return set(ordered(results, {node for node in ordered(results) if not _carries_gradient(node)}))


def _carries_gradient(node: Node) -> bool:
    return node.is_floating and not node.is_detach


def _has_slope(node: Node) -> bool:
    return _carries_gradient(node) and (node.kind is not NodeKind.POINTWISE or bool(_FORMULAS[node.op]))


def differentiate(
    seeds: Sequence[tuple[Node, Node]], sources: Collection[Node], share_at_bound: Callable[[Node], float]
) -> Derivatives:
    """`seeds` pairs results with their gradients. `share_at_bound` is the slope of a clamp at a bound."""
    results = [result for result, _ in seeds]
    nodes = ordered(results)
    active = reached(nodes, sources, _has_slope)
    gradients: dict[Node, Node] = {}
    scatters: dict[Node, Scatter] = {}

    def add(node: Node, gradient: Node) -> None:
        gradients[node] = gradients[node] + gradient if node in gradients else gradient

    def tied(g: Node, bound: Node) -> Node:
        share = share_at_bound(bound)
        return g * share if share else full(g.shape, 0, g.dtype)

    for result, seed in seeds:
        if result in active:
            add(result, seed)
    for node in reversed(nodes):
        if node not in gradients:
            continue
        if node.kind is NodeKind.GATHER and not node.is_pick:
            source, indices = node.operands
            indices = indices.operands[0] if indices.kind is NodeKind.BROADCAST else indices
            total = placeholder(("scatter", node), node.unrounded().dtype, source.shape)
            scatters[total] = Scatter(node.dims[0], indices, gradients[node].unrounded())
            add(source, total.relabel(source.dtype))
            continue
        if node.kind is NodeKind.COMPOSITE:
            for operand, gradient in _through_composite(node, gradients[node], active):
                add(operand, gradient)
            continue
        for position, operand in enumerate(node.operands):
            if operand in active:
                add(operand, _pull_back(node, position, gradients[node], tied))
    # What lies only behind flat operations has a gradient of zeros, as opposed to none.
    behind = receiving(results)
    for source in sources:
        if source in behind and source not in gradients:
            gradients[source] = full(source.shape, 0, source.dtype)
    return Derivatives({source: gradients[source] for source in sources if source in gradients}, scatters)


def _through_composite(node: Node, g: Node, active: Collection[Node]) -> list[tuple[Node, Node]]:
    value, *operands = node.operands
    wanted = [position for position, operand in enumerate(operands) if operand in active]
    gradients = rule_of(node)(operands, g, wanted) if wanted else {}
    if gradients is None:
        return [(value, g)] if value in active else []
    return [(operands[position], gradient) for position, gradient in gradients.items()]


def _pull_back(node: Node, position: int, g: Node, tied: Callable[[Node, Node], Node]) -> Node:
    """The gradient of one operand, from that of the node."""
    x = node.operands[position]
    match node.kind:
        case NodeKind.POINTWISE:
            names = {**_OPERATIONS, **dict(zip("xyz", node.operands, strict=False)), "r": node, "g": g, "tied": tied}
            gradient: Node | int = eval(_FORMULAS[node.op][position], names)
            return gradient if isinstance(gradient, Node) else full(x.shape, gradient, x.dtype)
        case NodeKind.CAST | NodeKind.RELABEL:
            return g.relabel(x.dtype)
        case NodeKind.RESHAPE:
            return g.reshape(x.shape)
        case NodeKind.PERMUTE:
            return g.permute([node.dims.index(dim) for dim in range(len(x.shape))])
        case NodeKind.BROADCAST:
            return g.sum([dim for dim, extent in enumerate(x.shape) if extent != node.shape[dim]])
        case NodeKind.SLICE:
            return _among_zeros(g, node.dims[0], node.start, node.step, x.shape[node.dims[0]])
        case NodeKind.CONCATENATE:
            (dim,) = node.dims
            return g.slice(dim, sum(piece.shape[dim] for piece in node.operands[:position]), x.shape[dim])
        case NodeKind.GATHER:
            return where(iota(x.shape, node.dims[0]).eq(node.operands[1]), g, 0)
        case NodeKind.REDUCE if node.reduction is Reduction.SHIFTED_DOT:
            terms, weights = node.operands
            return g * (_shifted(terms, node.dims) if position else weights)
        case _:
            return _through_reduction(node, g.relabel(x.dtype))


def _among_zeros(g: Node, dim: int, start: int, step: int, extent: int) -> Node:
    """Undoes a slice."""
    count = g.shape[dim]
    if step < 0:
        return _among_zeros(g.slice(dim, count - 1, count, -1), dim, start + (count - 1) * step, -step, extent)

    def padded(x: Node, along: int, before: int, whole: int) -> Node:
        zeros = [full(with_extent(x.shape, along, n), 0, x.dtype) for n in (before, whole - before - x.shape[along])]
        return concatenate([zeros[0], x, zeros[1]], along)

    if step > 1:
        offset = start % step
        start -= offset
        rows = padded(g.reshape(with_extent(g.shape, dim, count, 1)), dim + 1, offset, step)
        g = rows.reshape(with_extent(g.shape, dim, count * step)).slice(dim, 0, min(count * step, extent - start))
    return padded(g, dim, start, extent)


def _shifted(x: Node, dims: Sequence[int]) -> Node:
    return x - shift_for(peak_of(x, dims))


def _through_reduction(node: Node, g: Node) -> Node:
    (x,), dims = node.operands, node.dims
    match node.reduction:
        case Reduction.SUM:
            return g.broadcast(x.shape)
        case Reduction.LOGSUMEXP:
            # A shard's part of a line may be all masked. It then has no weight, which must not become NaN.
            total = where(node.eq(-math.inf) & g.eq(0), 0, node)
            return g * apply("exp", x - total)
        case Reduction.SHIFTED_EXP_SUM:
            return g * apply("exp", _shifted(x, dims))
        case Reduction.SQUARED_DEVIATION:
            return 2 * g * (x - x.sum(dims) / size(x.count // node.count).relabel(x.dtype))
        case Reduction.PRODUCT:
            return g * _product_of_others(x, dims)
        case _:
            wins = winners(node)
            return where(wins, g / wins.relabel(x.dtype).sum(dims), 0)


def _product_of_others(x: Node, dims: Sequence[int]) -> Node:
    """Zeros, infinities and NaNs cannot be divided out of a product, so they are counted instead."""
    kinds = (x.eq(0), 0.0), (apply("abs", x).eq(math.inf), math.inf), (apply("isnan", x), math.nan)
    factors = where(kinds[0][0] | kinds[1][0] | kinds[2][0], where(x < 0, -1, full(x.shape, 1, x.dtype)), x)
    product = factors.reduce(Reduction.PRODUCT, dims) / factors
    for flags, factor in kinds:
        counts = flags.relabel("int64")
        product = where((counts.sum(dims) - counts).eq(0), product, product * factor)
    return product


def winners(extreme: Node) -> Node:
    """Which terms of a maximum or minimum share its gradient."""
    (x,), dims = extreme.operands, extreme.dims
    # Another kernel may round x differently, so equality alone could find no winner.
    first = x.reduce(Reduction.ARGMAX if extreme.reduction is Reduction.MAX else Reduction.ARGMIN, dims)
    strides = [size(math.prod(x.shape[later] for later in dims if later > dim)) for dim in dims]
    offsets = (iota(x.shape, dim) * stride for dim, stride in zip(dims, strides, strict=True))
    return x.eq(extreme) | first.eq(sum(offsets, full((), 0, "int64")))
