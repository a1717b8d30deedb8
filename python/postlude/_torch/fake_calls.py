"""A call on fake tensors: its trace at the sizes in hand, and its results' shapes at any size."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from postlude._arguments import Missing, substituted
from postlude._call import Call
from postlude._derived import Derived
from postlude._dispatcher import Dispatcher
from postlude._errors import Error
from postlude._operands import PerGroup, parts_of
from postlude._specialisation import Specialisation
from postlude._text import Text
from postlude._torch.meta_tensors import as_meta, hidden_from_tracers, hint
from postlude._torch.private import tree_leaves

_PROBES = 2, 1048583  # the least that a symbol can be, and a prime past the bounds of any likely slice


# What stays the same in a trace whatever the sizes, and the numbers that may change with them.
Description = tuple[Hashable, list[int]]


def meta_arguments(fused: Dispatcher, arguments: Any, size: Callable[[Any], int] = hint) -> Any:
    """`arguments` are (args, kwargs), and `size` gives each symbolic size a value."""
    # The reference target runs on the host, and a graph means the same on any device.
    on_host = fused._options.target == "reference" or isinstance(fused._function, Text | Derived)
    return substituted(0, arguments, lambda _, x: as_meta(x, size, torch.device("cpu") if on_host else None))


def find_trace(fused: Dispatcher, meta_tensors: Any) -> tuple[Specialisation, Call]:
    with hidden_from_tracers():
        call = fused._specialiser.call(*meta_tensors)
        return fused._specialiser.find(call)[0], call


def traced(fused: Dispatcher, arguments: Any) -> tuple[Specialisation, list[Any]]:
    """Also returns the tensors and run-time numbers among `arguments`, in the order that the graph knows them by."""
    found, call = find_trace(fused, meta_arguments(fused, arguments))
    with hidden_from_tracers():
        leaves = call.with_leaves(fused._specialiser.constant_slots).leaves or []
    args, kwargs = arguments
    by_slot: dict[Hashable, Any] = {}
    for slot, value in [*enumerate(args), *kwargs.items()]:
        substituted(slot, value, by_slot.setdefault, PerGroup)
    return found, [x.values if isinstance(x := by_slot[leaf.slot], PerGroup) else x for leaf in leaves]


def _product_shape(a: Tensor, b: Any) -> list[Any]:
    matrices, ends = parts_of(b)
    first = matrices[0].shape[ends is not None :]
    columns = [sum(x.shape[-1] for x in matrices)] if len(first) > 1 else []
    return [*torch.broadcast_shapes(a.shape[:-2], first[:-2]), *a.shape[-2:-1], *columns]


def symbolic_shapes(fused: Dispatcher, arguments: Any, shapes: Sequence[tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """`shapes` are the results' at the sizes in hand."""
    if isinstance(fused._function, Text) or not fused._parameters.is_epilogue:
        extents = iter(symbolic_extents(fused, arguments, _describe_results))
        return [tuple(next(extents) for _ in shape) for shape in shapes]

    def stand_in(_: Hashable, x: Any) -> Any:
        if isinstance(x, Missing):
            return a.new_empty(1, dtype=getattr(torch, x.dtype))
        if isinstance(x, PerGroup):
            return x.values.new_empty(a.shape[0], *x.values.shape[1:])
        return x.new_empty(x.shape) if isinstance(x, Tensor) else x

    # Nothing uses these operations, so they leave the graph again.
    (a, b, *args), kwargs = arguments
    args, kwargs = substituted(0, (args, kwargs), stand_in, PerGroup)
    dtype = torch.int32 if a.dtype == torch.int8 else torch.float32 if a.dtype.itemsize == 1 else a.dtype
    results = fused._function(a.new_empty(_product_shape(a, b), dtype=dtype), *args, **kwargs)
    return [tuple(x.shape) for x in tree_leaves(results)]


def symbolic_extents(fused: Dispatcher, arguments: Any, describe: Callable[[Specialisation], Description]) -> list[Any]:
    """Changes each size in turn, and sees which extents grow with it. Text and modules cannot run on fake tensors."""
    structure, extents = describe(find_trace(fused, meta_arguments(fused, arguments))[0])

    def extents_at(changed: Sequence[torch.SymInt], value: int) -> list[int] | None:
        """None if the trace fails, as the call then would."""
        expressions = [number.node.expr for number in changed]

        def size(n: Any) -> int:
            return value if isinstance(n, torch.SymInt) and n.node.expr in expressions else hint(n)

        try:
            other_structure, others = describe(find_trace(fused, meta_arguments(fused, arguments, size))[0])
        except Error:
            return None
        return others if other_structure == structure else [*extents, 0]  # which no prediction can equal

    sizes = [n for x in tree_leaves(arguments) for n in (x.shape if isinstance(x, Tensor) else [x])]
    pending = list({n.node.expr: n for n in sizes if isinstance(n, torch.SymInt) and n.node.expr.free_symbols}.values())
    factors: list[list[Any]] = [[] for _ in extents]
    while pending:
        together = [number := pending.pop(0)]
        if extents_at(together, 2 * hint(number)) is None:  # it may have to match another size, as a residual's rows do
            together += [other for other in pending if hint(other) == hint(number)]
        grows = _growing_extents(functools.partial(extents_at, together), extents, hint(number))
        if grows is None:
            guard_scalar(number)  # the graph is then for this size alone
            continue
        for other in together[1:]:
            guard_scalar(other == number)
        pending = [other for other in pending if not any(other is x for x in together)]
        for found, flag in zip(factors, grows, strict=True):
            found += [number] * flag
    return [extent * math.prod(own) // math.prod(map(hint, own)) for extent, own in zip(extents, factors, strict=True)]


def _describe_results(found: Specialisation) -> Description:
    results = found.traced.graph.results
    return tuple((dtype, len(shape)) for dtype, shape in results), [n for _, shape in results for n in shape]


def _growing_extents(
    extents_at: Callable[[int], list[int] | None], extents: Sequence[int], now: int
) -> list[bool] | None:
    """Whether each extent is in proportion to a size, which is `now`. None if one is neither that nor constant."""
    doubled = extents_at(2 * now)
    if doubled is None or len(doubled) != len(extents):
        return None
    grows = [after != before for before, after in zip(extents, doubled, strict=True)]
    for value in (2 * now, now + 1, *_PROBES):
        predicted = [extent * value // now if flag else extent for extent, flag in zip(extents, grows, strict=True)]
        if extents_at(value) not in (None, predicted):
            return None
    return grows
