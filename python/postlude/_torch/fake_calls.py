"""A call on fake tensors: its trace at the sizes in hand, and its results' shapes at any size."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from postlude import _core
from postlude._arguments import Missing, substituted
from postlude._call import Call
from postlude._derived import Derived
from postlude._dispatcher import Dispatcher
from postlude._operands import PerGroup, parts_of
from postlude._parameters import SEED
from postlude._specialisation import Specialisation
from postlude._text import Text
from postlude._torch.meta_tensors import as_meta, hidden_from_tracers
from postlude._torch.private import tree_leaves


def meta_arguments(fused: Dispatcher, arguments: Any) -> Any:
    """`arguments` are (args, kwargs)."""
    # The reference target runs on the host, and a graph means the same on any device.
    on_host = fused._options.target == "reference" or isinstance(fused._function, Text | Derived)
    return substituted(0, arguments, lambda _, x: as_meta(x, torch.device("cpu") if on_host else None))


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


def symbolic_shapes(fused: Dispatcher, arguments: Any) -> list[tuple[Any, ...]]:
    """The shapes of what the function returns. Text and modules cannot run on fake tensors, so their trace says.

    It does for a function with random numbers too, whose draws would stay in the graph.
    """
    if isinstance(fused._function, Text) or not fused._parameters.is_epilogue or SEED in arguments[1]:
        found, inputs = traced(fused, arguments)
        sizes, graph = symbolic_sizes(found, arguments, inputs), found.symbolic.graph
        return [tuple(sizes.shape(graph[node])) for node in graph.result_nodes[: found.symbolic.returned_count]]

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


def symbolic_sizes(found: Specialisation, arguments: Any, inputs: Sequence[Any]) -> _core.ForeignSizes:
    """The trace's sizes in terms of PyTorch's symbols. The graph being compiled takes on the trace's guards."""
    for number in tree_leaves(arguments):
        if isinstance(number, torch.SymInt) and not any(number is x for x in inputs):  # the trace needed its value
            guard_scalar(number)
    numbers = [n for x in inputs if isinstance(x, Tensor) for n in (*x.shape, *x.stride())]
    sizes = _core.ForeignSizes(numbers, torch.sym_min, torch.sym_max)
    sizes.require(found.trace.plans)
    return sizes
