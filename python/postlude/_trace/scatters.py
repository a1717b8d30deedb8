"""Assigning and adding through indices, as PyTorch and NumPy both do."""

import math
from collections.abc import Sequence

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.composites import Flattened, from_end, index
from postlude._trace.views import Span, View, take


def index_put(
    x: Value, indices: Sequence[Value | None], value: Value, adds: bool, apart: bool = False, wraps: bool = False
) -> Value:
    """`x[indices] = value`, or if it `adds`, a sum over repeated indices. The rest is as for `composites.index`."""
    given = {dim: item for dim, item in enumerate(indices) if item is not None}
    if any(item.dtype == "bool" for item in given.values()):
        return _masked(x, given, value, adds)
    flat = Flattened(x.shape, {dim: from_end(item, x.shape[dim], wraps) for dim, item in given.items()}, apart)
    shape, count = flat.shape_with(*flat.position.shape), math.prod(flat.position.shape)
    while len(value.shape) > len(shape) and value.shape[0] == 1:
        value = _core.reshape(value, value.shape[1:])
    values = _core.reshape(_core.expand(value, shape), flat.shape_with(count))
    return flat.undone(put_slices(flat.of(x), flat.dim, flat.position, values, adds))


def select_at(view: View, dim: int, position: Value, wraps: bool = False) -> View:
    """Indexing by one integer gives a view, through which writes go, even if only the kernel knows that integer."""
    indices = [*[None] * dim, position]
    return view.without_dim(
        dim,
        lambda whole: index(whole, indices, wraps=wraps),
        lambda whole, new: index_put(whole, indices, new, adds=False, wraps=wraps),
    )


def put_slices(x: Value, dim: int, indices: Value, values: Value, adds: bool) -> Value:
    """Each slice of `values` along `dim` goes to its own one of `indices`."""
    line = [math.prod(indices.shape) if other == dim else 1 for other in range(len(x.shape))]
    return _core.scatter(x, dim, _core.reshape(indices, line), values, adds)


def put_elements(x: Value, dim: int, indices: Value, values: Value, adds: bool) -> Value:
    """Each element of `values` has its own index. Along the other dimensions, they may cover only the start of `x`."""
    for other, (covered, extent) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != dim and covered < extent:
            start = put_elements(take(x, other, Span(0, covered)), dim, indices, values, adds)
            return _core.cat([start, take(x, other, Span.between(covered, extent))], other)
    return _core.scatter(x, dim, indices, values, adds)


def _masked(x: Value, given: dict[int, Value], value: Value, adds: bool) -> Value:
    (first, mask), *others = given.items()
    if others or math.prod(value.shape) != 1:
        raise UnsupportedError("assigning through a mask is not supported, but for `x[mask] = number`; use where")
    if mask.shape != x.shape[first : first + len(mask.shape)]:
        raise ArgumentError(f"a mask of shape {tuple(mask.shape)} does not match {tuple(x.shape)} at dimension {first}")
    mask = _core.reshape(mask, mask.shape + [1] * (len(x.shape) - first - len(mask.shape)))
    number = _core.reshape(value, []).to(x.dtype)
    return _core.where(mask, x + number if adds else number, x)
