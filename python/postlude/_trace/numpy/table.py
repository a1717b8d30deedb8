"""NumPy's functions as graph values, by name."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from postlude import _core
from postlude._core import Value, where
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites
from postlude._trace.composites import all_dims, op
from postlude._trace.sizes import is_size
from postlude._trace.tracer import dtype_in_function
from postlude._trace.views import View, resolve_dim

RENAMED = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "float_power": "pow",
    "rint": "round",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "expit": "sigmoid",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}


def _times_log(name: str, x: Value, y: Value) -> Value:
    return where(x.eq(0) & ~op("isnan", y), 0, x * op(name, y))


def _divided(name: str, x: Value, y: Value) -> Value:
    """NumPy gives 0 for an integer that is divided by zero, where PyTorch raises an error."""
    if composites.is_floating(y):
        return op(name, x, y)
    return where(y.eq(0), 0, op(name, x, where(y.eq(0), 1, y)))


# Each takes its operands in their common dtype.
UFUNCS: dict[str, Callable[..., Value]] = {
    **composites.POINTWISE,
    **{name: functools.partial(op, ours) for name, ours in RENAMED.items()},
    **{name: functools.partial(_divided, name) for name in ("floor_divide", "remainder", "fmod")},
    "power": lambda x, y: op("pow", x, y if composites.is_floating(y) else composites.checked_exponent(y)),
    "matmul": _core.matmul,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "sign": lambda x: where(op("isnan", x), x, op("sign", x)),
    "reciprocal": lambda x: op("reciprocal", x) if composites.is_floating(x) else _divided("trunc_divide", Value(1), x),
    "invert": lambda x: ~x,
    "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, where(op("isnan", x), x, x > 0)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "logaddexp2": lambda x, y: composites.log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
    # SciPy's.
    "exp10": lambda x: 10**x,
    "xlogy": functools.partial(_times_log, "log"),
    "xlog1py": functools.partial(_times_log, "log1p"),
    "entr": lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * op("log", x))),
    "logit": lambda x: op("log", x / (1 - x)),
    "log_expit": lambda x: -op("softplus", -x),
    "ndtr": lambda x: 0.5 * op("erfc", x * -math.sqrt(0.5)),
}

UFUNC_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "any",
    "logical_and": "all",
    "logaddexp": "logsumexp",
}

# How `initial=` joins a reduction.
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "amax": "maximum", "min": "minimum", "amin": "minimum"}


def _along(reduce: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axis, keepdims: reduce(x, all_dims(x, axis), keepdims)


def _variance(x: Value, axis: Any, keepdims: bool, ddof: float = 0, correction: float | None = None) -> Value:
    return _core.var(x, all_dims(x, axis), keepdims, ddof if correction is None else correction)


def _norm(x: Value, axis: Any, keepdims: bool, ord: Any = None) -> Value:
    dims = all_dims(x, axis)
    if len(dims) > 1 and ord not in (None, "fro"):
        raise UnsupportedError(f"a matrix norm of order {ord} is not supported")
    return composites.norm(x, 2 if ord in (None, "fro") else ord, dims, keepdims)


_SUMMING = ("axis", "dtype", "out", "keepdims", "initial", "where")
_CHOOSING = ("axis", "out", "keepdims", "initial", "where")
_SPREAD = ("axis", "dtype", "out", "ddof", "keepdims")

# The order of each one's further parameters, and the reduction.
REDUCTIONS: dict[str, tuple[tuple[str, ...], Callable[..., Value]]] = {
    **{name: (_SUMMING, _along(getattr(_core, name))) for name in ("sum", "prod", "mean")},
    **{name: (_CHOOSING, _along(getattr(_core, name))) for name in ("amax", "amin", "argmax", "argmin", "any", "all")},
    "logsumexp": (_SUMMING, _along(_core.logsumexp)),
    "max": (_CHOOSING, _along(_core.amax)),
    "min": (_CHOOSING, _along(_core.amin)),
    "var": (_SPREAD, _variance),
    "std": (_SPREAD, lambda *args, **options: op("sqrt", _variance(*args, **options))),
    "norm": (("ord", "axis", "keepdims"), _norm),
    "vector_norm": ((), lambda x, axis, keepdims, ord=2: composites.norm(x, ord, all_dims(x, axis), keepdims)),
}


def _integers(x: Any) -> list[int]:
    return [item if is_size(item) else int(item) for item in (x if isinstance(x, Sequence | np.ndarray) else [x])]


def _reshape(x: View, shape: Any, order: str = "C") -> View:
    if order != "C":
        raise UnsupportedError(f"reshaping in order {order!r} is not supported; transpose instead")
    return x.reshape(_integers(shape))


def _move_axes(x: View, source: Any, destination: Any) -> View:
    rank = len(x.shape)
    moved = {
        resolve_dim(to, rank): resolve_dim(at, rank)
        for at, to in zip(_integers(source), _integers(destination), strict=True)
    }
    rest = (dim for dim in range(rank) if dim not in moved.values())
    return x.permute([moved[dim] if dim in moved else next(rest) for dim in range(rank)])


def _squeeze(x: View, axis: Any = None) -> View:
    if axis is not None and any(x.shape[resolve_dim(dim, len(x.shape))] != 1 for dim in _integers(axis)):
        raise ArgumentError(f"cannot squeeze axis {axis} of {x.shape}")
    return x.squeeze(None if axis is None else _integers(axis))


def _expand_dims(x: View, axis: Any) -> View:
    axes = _integers(axis)
    return functools.reduce(View.unsqueeze, sorted(resolve_dim(dim, len(x.shape) + len(axes)) for dim in axes), x)


def _array_split(x: View, indices_or_sections: Any, axis: int = 0) -> list[View]:
    cuts = indices_or_sections
    if not isinstance(cuts, Sequence | np.ndarray):
        if cuts < 1:
            raise ArgumentError(f"cannot split an array into {cuts} pieces")
        each, longer = divmod(x.shape[resolve_dim(axis, len(x.shape))], cuts)
        cuts = [i * each + min(i, longer) for i in range(1, cuts)]
    return [x.slice(axis, slice(*bounds)) for bounds in itertools.pairwise([0, *_integers(cuts), None])]


def _split(x: View, indices_or_sections: Any, axis: int = 0) -> list[View]:
    pieces = _array_split(x, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and pieces[0].shape != pieces[-1].shape:
        raise ArgumentError(f"cannot split axis {axis} of {x.shape} into {indices_or_sections} equal pieces")
    return pieces


def _flip(x: View, axis: Any = None) -> View:
    dims = range(len(x.shape)) if axis is None else _integers(axis)
    return functools.reduce(lambda view, dim: view.slice(dim, slice(None, None, -1)), dims, x)


VIEWS: dict[str, Callable[..., View | list[View]]] = {
    "reshape": _reshape,
    "ravel": lambda x, order="C": _reshape(x if x.is_contiguous else View(x.read()), -1, order),
    "transpose": lambda x, axes=None: x.permute(range(len(x.shape))[::-1] if axes is None else _integers(axes)),
    "matrix_transpose": lambda x: x.transpose(-1, -2),
    "swapaxes": lambda x, axis1, axis2: x.transpose(axis1, axis2),
    "moveaxis": _move_axes,
    "squeeze": _squeeze,
    "expand_dims": _expand_dims,
    "broadcast_to": lambda x, shape: x.expand(_integers(shape)),
    "split": _split,
    "array_split": _array_split,
    "hsplit": lambda x, sections: _split(x, sections, min(len(x.shape) - 1, 1)),
    "vsplit": _split,
    "dsplit": lambda x, sections: _split(x, sections, 2),
    "flip": _flip,
}


def _flat_unless(x: Value, axis: int | None) -> tuple[Value, int]:
    return (_core.reshape(x, [-1]), 0) if axis is None else (x, resolve_dim(axis, len(x.shape)))


def _where(tracer: Any, condition: Any, *choices: Any) -> Value:
    if not choices:
        raise UnsupportedError("where with a condition alone gives a shape that depends on the data")
    return where(tracer.value_of(condition), *tracer.common(*choices))


def _grouped_matmul(tracer: Any, a: Any, b: Any, ends: Any) -> Value:
    left, right = tracer.common(a, b)
    return _core.grouped_matmul(left, right, tracer.value_of(ends))


def _sinc(tracer: Any, x: Any) -> Value:
    angle = tracer.value_of(x) * math.pi
    return where(angle.eq(0), 1, op("sin", angle) / angle)


def _clip(tracer: Any, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    bounds = [a_min if min is None else min, a_max if max is None else max]
    operands = [x, *(bound for bound in bounds if bound is not None)]
    value, *given = tracer.common(*operands, like=np.clip if len(operands) == 3 else None)
    return composites.clamp(value, *(None if bound is None else given.pop(0) for bound in bounds))


def _concatenate(tracer: Any, arrays: Sequence[Any], axis: int | None = 0) -> Value:
    return _core.cat([_flat_unless(x, axis)[0] for x in tracer.common(*arrays)], axis or 0)


def _take(tracer: Any, x: Any, indices: Any, axis: int | None = None) -> Value:
    value, dim = _flat_unless(tracer.value_of(x), axis)
    return composites.index(value, [*[None] * dim, tracer.value_of(indices)], wraps=tracer.wraps_indices)


def _take_along_axis(tracer: Any, x: Any, indices: Any, axis: int | None = -1) -> Value:
    value, dim = _flat_unless(tracer.value_of(x), axis)
    chosen = composites.from_end(tracer.value_of(indices), value.shape[dim], tracer.wraps_indices)
    shape = [-1 if d == dim else max(pair) for d, pair in enumerate(zip(value.shape, chosen.shape, strict=True))]
    return _core.gather(_core.expand(value, shape), dim, _core.expand(chosen, shape))


def _repeat(tracer: Any, x: Any, repeats: int, axis: int | None = None) -> Value:
    value, dim = _flat_unless(tracer.value_of(x), axis)
    return composites.repeat(value, [int(repeats) if d == dim else 1 for d in range(len(value.shape))], True)


def _roll(tracer: Any, x: Any, shift: Any, axis: Any = None) -> Value:
    value = tracer.value_of(x) if axis is not None else _core.reshape(tracer.value_of(x), [-1])
    for count, dim in np.broadcast(_integers(shift), _integers(axis or 0)):
        value = composites.roll(value, int(count), int(dim))
    return _core.reshape(value, x.shape)


def _full_like(tracer: Any, x: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    name = dtype_in_function(x.dtype if dtype is None else np.dtype(dtype))
    return _core.full(x.shape if shape is None else _integers(shape), tracer.value_of(fill_value), name)


def _nan_to_num(
    tracer: Any, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    if not copy:
        raise UnsupportedError("nan_to_num with copy=False is not supported; use its result")
    value: Value = tracer.value_of(x)
    if not composites.is_floating(value):
        return value
    largest = float(np.nextafter(x.dtype.type(math.inf), x.dtype.type(0)))
    return composites.made_finite(value, largest, nan, posinf, neginf)


def _filled_like(fill: float) -> Callable[..., Value]:
    return lambda tracer, x, *args, **options: _full_like(tracer, x, fill, *args, **options)


# Each takes the tracer, and then NumPy's own arguments.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "where": _where,
    "clip": _clip,
    "sinc": _sinc,
    "grouped_matmul": _grouped_matmul,
    **dict.fromkeys(
        ("round", "around"), lambda tracer, x, decimals=0: composites.rounded(tracer.value_of(x), int(decimals))
    ),
    "fix": lambda tracer, x: op("trunc", tracer.value_of(x)),
    "nan_to_num": _nan_to_num,
    "concatenate": _concatenate,
    "stack": lambda tracer, arrays, axis=0: _core.stack(tracer.common(*arrays), axis),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "repeat": _repeat,
    "tile": lambda tracer, x, reps: composites.repeat(tracer.value_of(x), _integers(reps)),
    "roll": _roll,
    "tril": lambda tracer, x, k=0: composites.triangle(tracer.value_of(x), k, True),
    "triu": lambda tracer, x, k=0: composites.triangle(tracer.value_of(x), k, False),
    "full_like": _full_like,
    "zeros_like": _filled_like(0),
    "empty_like": _filled_like(0),
    "ones_like": _filled_like(1),
}

# Those whose results are in C order, whatever their arguments' order.
REARRANGING = frozenset({"matmul", "grouped_matmul", "take", "take_along_axis", "repeat", "tile", "tril", "triu"})
# Those that give a 0-d array where the others give a scalar.
NEVER_SCALAR = frozenset({"where", "roll", "tile", "full_like", "zeros_like", "empty_like", "ones_like"})
