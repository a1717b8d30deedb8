"""ATen's operations that write or add through indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import scatters
from postlude._trace.torch.layouts import as_indices, as_line
from postlude._trace.views import Span, resolve_dim, take


def _as_values(x: Value, source: Any) -> Value:
    """A number takes the dtype of `x`."""
    value = source if isinstance(source, Value) else Value(source)
    return value.to(x.dtype) if value.weak else value


def _slices(x: Value, dim: int, index: Value, source: Value, adds: bool) -> Value:
    line, dim = as_line(x), resolve_dim(dim, len(x.shape))
    expected = [math.prod(index.shape) if other == dim else extent for other, extent in enumerate(line.shape)]
    if len(index.shape) > 1 or as_line(source).shape != expected:
        raise ArgumentError(
            f"scattering slices of {tuple(x.shape)} takes a line of indices and a source of shape {tuple(expected)}, "
            f"not {tuple(index.shape)} and {tuple(source.shape)}"
        )
    return _core.reshape(scatters.put_slices(line, dim, index, as_line(source), adds), x.shape)


def _index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    return _slices(x, dim, index, source if alpha == 1 else (source * alpha).relabel(source.dtype), True)


def _index_fill(x: Value, dim: int, index: Value, value: Any) -> Value:
    indices = [None] * resolve_dim(dim, len(x.shape)) + [as_line(index)]
    return _core.reshape(scatters.index_put(as_line(x), indices, _as_values(x, value).to(x.dtype), False), x.shape)


def _scatter(x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    if reduce not in (None, "add"):
        raise UnsupportedError(f"scattering with reduce={reduce!r} is not supported")
    if 0 in index.shape:
        return x
    line, index, values = as_line(x), as_line(index), _as_values(x, source)
    values = as_line(values) if values.shape else _core.expand(values, index.shape)
    if not len(line.shape) == len(index.shape) == len(values.shape) or any(
        needed > extent for needed, extent in zip(index.shape, values.shape, strict=True)
    ):
        shapes = f"{tuple(values.shape)} into {tuple(x.shape)} with indices of shape {tuple(index.shape)}"
        raise ArgumentError(f"cannot scatter {shapes}")
    for other, extent in enumerate(index.shape):
        values = take(values, other, Span(0, extent))
    result = scatters.put_elements(line, resolve_dim(dim, len(x.shape)), index, values, reduce is not None)
    return _core.reshape(result, x.shape)


def _index_put(x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool = False, *_: Any) -> Value:
    return scatters.index_put(x, as_indices(indices), _as_values(x, value), accumulate)


SCATTERS: dict[str, Callable[..., Value]] = {
    "index_add": _index_add,
    "index_copy": lambda x, dim, index, source: _slices(x, dim, index, source, False),
    "index_fill": _index_fill,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, reduce="add"),
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "_unsafe_index_put": _index_put,
}
