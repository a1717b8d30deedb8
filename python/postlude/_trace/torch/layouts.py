"""ATen's views, the layout operations that copy, and tensors made from nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError
from postlude._trace import composites
from postlude._trace.sizes import plain
from postlude._trace.tracer import dtype_in_function
from postlude._trace.views import Span, View, flip, resolve_dim, take


def _dtype_for(dtype: torch.dtype | None, *numbers: Any) -> str:
    if dtype is not None:
        return dtype_in_function(dtype)
    if any(isinstance(number, float) for number in numbers):
        return dtype_in_function(torch.get_default_dtype())
    return "bool" if all(isinstance(number, bool) for number in numbers) else "int64"


def _full(shape: Sequence[int], fill: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return _core.full(shape, fill, _dtype_for(dtype, fill))


def full_like(x: Value, fill: Any, shape: Sequence[int] | None = None, *, dtype: Any = None, **_: Any) -> Value:
    return _core.full(x.shape if shape is None else shape, fill, x.dtype if dtype is None else dtype_in_function(dtype))


def _arange(*bounds: float, dtype: torch.dtype | None = None, **_: Any) -> Value:
    """Towards an integer dtype, PyTorch truncates the start and the step first; for int64, before it counts."""
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    name = _dtype_for(dtype, *bounds)
    if all(isinstance(x, int) for x in bounds) and plain(step) > 0 and end >= start:  # these may be sizes that vary
        steps = _core.arange((end - start - 1) // plain(step) + 1)
        return (steps if step == 1 and start == 0 else steps * step + start).to(name)
    if not all(map(math.isfinite, bounds)):
        raise ArgumentError(f"arange cannot go from {start} to {end} in steps of {step}")
    if name == "int64":
        start, end, step = int(start), int(end), int(step)
    if step == 0 or (end - start) * step < 0:
        raise ArgumentError(f"arange cannot go from {start} to {end} in steps of {step}")
    steps = _core.arange(math.ceil((end - start) / step))
    if "float" not in name:
        start, step = int(start), int(step)
    if (start, step) != (0, 1):
        steps = (steps.relabel("float64") if isinstance(start + step, float) else steps) * step + start
    return steps.to(name)


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    """From the nearer end, as PyTorch does. It reads tensors as numbers, so they get no gradient."""
    name = _dtype_for(dtype, 0.0)
    real = "float32" if "float" in name and name != "float64" else "float64"
    start, end = ((x if isinstance(x, Value) else Value(x)).detach().relabel(name).relabel(real) for x in (start, end))
    if start.shape or end.shape:
        raise ArgumentError("linspace takes numbers or 0-d tensors as its bounds")
    step, index = (end - start) / max(steps - 1, 1), _core.arange(steps).relabel(real)
    return _core.where(index < max(steps // 2, 1), start + step * index, end - step * (steps - 1 - index)).relabel(name)


def as_line(x: Value) -> Value:
    """Where it indexes, PyTorch takes a 0-d tensor for one of shape (1,)."""
    return _core.reshape(x, x.shape or [1])


def _gather(x: Value, dim: int, index: Value, **_: Any) -> Value:
    return _core.reshape(_core.gather(as_line(x), dim, as_line(index)), index.shape)


def _index_select(x: Value, dim: int, index: Value) -> Value:
    selected = _core.index_select(as_line(x), dim, _core.reshape(index, [-1]))
    return selected if x.shape else _core.reshape(selected, [])


def as_indices(indices: Sequence[Value | None]) -> list[Value | None]:
    """To PyTorch, bytes are a mask too."""
    return [composites.truth(at) if at and at.dtype == "uint8" else at for at in indices]


def _embedding(table: Value, index: Value, padding_idx: int = -1, *_: Any) -> Value:
    rows = _core.index_select(table, 0, index)
    if padding_idx < 0:
        return rows
    return _core.where(_core.reshape(index, [*index.shape, 1]).eq(padding_idx), rows.detach(), rows)


def _cat(pieces: Sequence[Value], dim: int = 0) -> Value:
    """A piece of shape (0,) fits anywhere, and adds only its dtype."""
    shaped = next((x for x in pieces if x.shape != [0]), pieces[0])
    empty = take(shaped, dim, Span(0, 0)).shape
    return _core.cat([_core.reshape(x, empty) if x.shape == [0] else x for x in pieces], dim)


def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if len(shifts) != max(len(dims), 1):
        raise ArgumentError(f"roll has {len(shifts)} shifts for {len(dims)} dimensions")
    if not dims:
        return _core.reshape(composites.roll(_core.reshape(x, [-1]), shifts[0], 0), x.shape)
    return functools.reduce(lambda y, move: composites.roll(y, *move), zip(shifts, dims, strict=True), x)


def _filled(fill: float) -> dict[str, Callable[..., Value]]:
    return {
        "{}": lambda shape, **options: _full(shape, fill, **options),
        "{}_like": lambda x, **options: full_like(x, fill, **options),
        "new_{}": lambda x, shape, **options: full_like(x, fill, shape, **options),
    }


LAYOUTS: dict[str, Callable[..., Any]] = {
    "clone": lambda x, **_: x,
    "cat": _cat,
    "stack": lambda pieces, dim=0: _core.stack(pieces, dim),
    "flip": lambda x, dims: functools.reduce(flip, dims, x) if x.shape else x,
    "roll": _roll,
    "repeat": composites.repeat,
    "constant_pad_nd": lambda x, amounts, value=0: _core.pad(x, amounts, value),
    "tril": lambda x, diagonal=0: composites.triangle(x, diagonal, True),
    "triu": lambda x, diagonal=0: composites.triangle(x, diagonal, False),
    "gather": _gather,
    "index": lambda x, indices: composites.index(x, as_indices(indices)),
    "index_select": _index_select,
    "embedding": _embedding,
    # Tensors from nothing.
    "arange": _arange,
    "linspace": _linspace,
    "scalar_tensor": lambda fill, dtype=None, **_: _core.full([], fill, _dtype_for(dtype, 0.0)),
    **dict.fromkeys(("empty_strided", "empty_permuted"), lambda shape, _, **options: _full(shape, 0.0, **options)),
    "full": _full,
    "full_like": full_like,
    "new_full": lambda x, shape, fill, **options: full_like(x, fill, shape, **options),
    "fill": full_like,
    "zero": lambda x: full_like(x, 0),
    **{
        pattern.format(name): make
        for name, fill in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0))
        for pattern, make in _filled(fill).items()
    },
}


def _split(x: View, size: int, dim: int = 0) -> list[View]:
    extent = x.shape[resolve_dim(dim, len(x.shape))]
    whole = plain(extent // max(size, 1))
    rest = extent - whole * max(size, 1)
    return x.split(dim, [size] * whole + [rest] * (rest > 0 or whole == 0))


def _view(x: View, shape: Any, *_: Any) -> View:
    return x.bitcast(dtype_in_function(shape)) if isinstance(shape, torch.dtype) else x.reshape(shape)


def _broadcast_in_dim(x: View, shape: Sequence[int], dims: Sequence[int]) -> View:
    return x.reshape([x.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(shape))]).expand(shape)


# These take and give views, so that writing to one shows in the others.
VIEWS: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("alias", "view_of"), lambda x: x),
    "detach": View.detach,
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias"), _view),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "split_with_sizes": lambda x, sizes, dim=0: x.split(dim, sizes),
    "unbind": lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[resolve_dim(dim, len(x.shape))])],
    "t": lambda x: x.transpose(0, -1),
    "transpose": View.transpose,
    "permute": View.permute,
    "select": View.select,
    "slice": lambda x, dim=0, start=None, end=None, step=1: x.slice(dim, slice(start, end, step)),
    "squeeze": lambda x, dim=None: x.squeeze([dim] if isinstance(dim, int) else dim),
    "unsqueeze": View.unsqueeze,
    "expand": lambda x, shape, **_: x.expand(shape),
    "broadcast_in_dim": _broadcast_in_dim,
}
