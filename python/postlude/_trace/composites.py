"""Operations that PyTorch and NumPy both build from the table's, in the same way."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from postlude import _core
from postlude._core import Fault, Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.views import Span, resolve_dim, take


def op(name: str, *operands: Any) -> Value:
    return _core.apply(name, operands)


def is_floating(x: Value) -> bool:
    return "float" in x.dtype


def truth(x: Any) -> Value:
    return (x if isinstance(x, Value) else Value(x)).relabel("bool")


def _is_infinite(x: Value) -> Value:
    return op("abs", x).eq(math.inf) if is_floating(x) else _core.full(x.shape, False, "bool")


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else op("clamp_min", x, low)
    return x if high is None else op("clamp_max", x, high)


def rounded(x: Value, decimals: int = 0) -> Value:
    if decimals == 0 or (decimals > 0 and not is_floating(x)):
        return op("round", x)
    scale = 10.0 ** abs(decimals)
    return (op("round", x * scale) / scale if decimals > 0 else op("round", x / scale) * scale).relabel(x.dtype)


def _unless_nan(name: str, x: Value, y: Value) -> Value:
    """fmax and fmin."""
    return _core.where(op("isnan", x), y, _core.where(op("isnan", y), x, op(name, x, y)))


def made_finite(x: Value, largest: float, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    """nan_to_num, of a floating value."""
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    bounded = _core.where(x.eq(math.inf), high, _core.where(x.eq(-math.inf), low, x))
    return _core.where(op("isnan", x), 0 if nan is None else nan, bounded)


def log_add_exp(x: Value, y: Value) -> Value:
    return op("maximum", x, y) + op("log1p", op("exp", _core.where(x.eq(y), 0, -op("abs", x - y))))


def all_dims(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    return list(range(len(x.shape))) if dims is None else list(dims) if isinstance(dims, Sequence) else [dims]


def root(x: Value, order: float = 2) -> Value:
    """Its slope is infinite at zero, where a norm's gradient is taken to be zero."""
    return _core.where(x.eq(0), 0, _core.where(x.eq(0), 1, x) ** (1 / order))


def norm(x: Value, order: float, dims: Sequence[int], keepdim: bool) -> Value:
    if order == 2:
        return root(_core.sum(x * x, dims, keepdim))
    if order == 0:
        return _core.sum(x.ne(0).relabel(x.dtype), dims, keepdim)
    if math.isinf(order):
        return (_core.amax if order > 0 else _core.amin)(op("abs", x), dims, keepdim)
    if order < 1:  # the slope is infinite at zero, where PyTorch takes it to be zero
        powers = _core.where(x.eq(0), 0 if order > 0 else math.inf, _core.where(x.eq(0), 1, op("abs", x)) ** order)
    else:
        powers = op("abs", x) ** order
    total = _core.sum(powers, dims, keepdim)
    return root(total, order) if order > 0 else total ** (1 / order)


def triangle(x: Value, diagonal: int, lower: bool) -> Value:
    if len(x.shape) < 2:
        raise ArgumentError(f"a triangle needs two dimensions, and the shape is {tuple(x.shape)}")
    rows, columns = _core.reshape(_core.arange(x.shape[-2]), [x.shape[-2], 1]), _core.arange(x.shape[-1])
    return _core.where(columns - rows <= diagonal if lower else columns - rows >= diagonal, x, Value(0).to(x.dtype))


def roll(x: Value, shift: int, dim: int) -> Value:
    extent = x.shape[resolve_dim(dim, len(x.shape))]
    cut = -shift % max(extent, 1)
    return _core.cat([take(x, dim, Span.between(cut, extent)), take(x, dim, Span(0, cut))], dim)


def repeat(x: Value, counts: Sequence[int], each_element: bool = False) -> Value:
    """Tiles `x` along each dimension, or with `each_element` repeats its elements in place."""
    rank = max(len(x.shape), len(counts))
    shape, counts = [1] * (rank - len(x.shape)) + x.shape, [1] * (rank - len(counts)) + list(counts)
    x = _core.reshape(x, shape)
    for dim, count in enumerate(counts):
        if count != 1:
            at = dim + each_element
            x = _core.expand(_core.reshape(x, [*shape[:at], 1, *shape[at:]]), [*shape[:at], count, *shape[at:]])
            shape[dim] *= count
            x = _core.reshape(x, shape)
    return x


def listed(numbers: Sequence[int]) -> Value:
    """A line of integers, computed from each one's position."""
    positions = _core.arange(len(numbers))
    line = _core.full([len(numbers)], numbers[0], "int64")
    for position, number in enumerate(numbers[1:], 1):
        line = _core.where(positions.eq(position), number, line)
    return line


def checked_index(indices: Value, extent: int) -> Value:
    return _core.where(_core.check(Fault.INDEX, (indices >= 0) & (indices < extent), indices), indices, 0)


def checked_exponent(exponent: Value) -> Value:
    """Of an integer."""
    return _core.where(_core.check(Fault.EXPONENT, exponent >= 0, 0), exponent, Value(0).to(exponent.dtype))


def from_end(indices: Value, extent: int, wraps: bool = False) -> Value:
    """Python's negative indices. One that is out of bounds stays as it is for the error to show, unless it `wraps`."""
    if "int" not in indices.dtype:
        raise UnsupportedError("indexing by a mask gives a shape that depends on the data; use where")
    indices = indices.relabel("int64")
    if wraps and extent:
        return op("remainder", indices, extent)
    return _core.where((indices < 0) & (indices + extent >= 0), indices + extent, indices)


def index(x: Value, indices: Sequence[Value | None], apart: bool = False, wraps: bool = False) -> Value:
    """`x[indices]`, where None stands for a whole dimension. Indices that are `apart` put their shape first."""
    given = {dim: from_end(item, x.shape[dim], wraps) for dim, item in enumerate(indices) if item is not None}
    (first, position), *others = given.items()
    if not others:
        return _core.index_select(x, first, position)
    rows = x.shape[0]
    if (
        len(others) == 1
        and first == 0
        and len(x.shape) == 2
        and _is_iota(indices[0], rows)
        and given[1].shape == [rows]
    ):
        return _core.reshape(_core.gather(x, 1, _core.reshape(given[1], [rows, 1])), [rows])

    flat = Flattened(x.shape, given, apart)
    return _core.index_select(flat.of(x), flat.dim, flat.position)


class Flattened:
    """Several indices as one `position`, along the dimension `dim` that theirs are flattened into."""

    def __init__(self, shape: Sequence[int], given: Mapping[int, Value], apart: bool) -> None:
        (first, position), *others = given.items()
        if others:
            position = checked_index(position, shape[first])
        for dim, item in others:
            position = position * shape[dim] + checked_index(item, shape[dim])
        rest = [dim for dim in range(len(shape)) if dim not in given]
        self.position = position
        self.dim = first if max(given) - first == len(others) and not apart else 0
        self._order = [*rest[: self.dim], *given, *rest[self.dim :]]
        self._moved = [shape[dim] for dim in self._order]
        self._end, self._count = self.dim + len(given), math.prod(shape[dim] for dim in given)

    def shape_with(self, *extents: int) -> list[int]:
        return [*self._moved[: self.dim], *extents, *self._moved[self._end :]]

    def of(self, x: Value) -> Value:
        return _core.reshape(_core.permute(x, self._order), self.shape_with(self._count))

    def undone(self, flat: Value) -> Value:
        inverse = sorted(range(len(self._order)), key=self._order.__getitem__)
        return _core.permute(_core.reshape(flat, self._moved), inverse)


def _is_iota(x: Value | None, count: int) -> bool:
    return x is not None and x.is_iota and x.shape == [count]


# The pointwise operations that PyTorch and NumPy call by one name.
POINTWISE: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(op, name) for name in _core.operation_names()},
    "logical_not": lambda x: ~truth(x),
    "logical_and": lambda x, y: truth(x) & truth(y),
    "logical_or": lambda x, y: truth(x) | truth(y),
    "logical_xor": lambda x, y: truth(x) ^ truth(y),
    "isinf": _is_infinite,
    "isfinite": lambda x: ~(_is_infinite(x) | op("isnan", x)),
    "fmax": functools.partial(_unless_nan, "maximum"),
    "fmin": functools.partial(_unless_nan, "minimum"),
    "logaddexp": log_add_exp,
}
