"""NumPy's functions that are simplest written in NumPy, since its own versions insist on plain arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from postlude._errors import UnsupportedError
from postlude._trace.numpy.products import PRODUCTS


def _at_least(rank: int, x: Any) -> Any:
    if rank == 3 and 0 < x.ndim < 3:
        return _at_least(2, x)[..., None]
    return x[(None,) * (rank - x.ndim)] if x.ndim < rank else x


def _each_at_least(rank: int) -> Callable[..., Any]:
    return lambda *arrays: _at_least(rank, *arrays) if len(arrays) == 1 else tuple(_at_least(rank, x) for x in arrays)


def _is_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


def _average(x: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    if np.shape(weights) != x.shape:
        weights = np.reshape(weights, [-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)])
    return (x * weights).sum(axis, keepdims=keepdims) / (np.ones_like(x) * weights).sum(axis, keepdims=keepdims)


def _nan_sum(x: Any, *args: Any, **options: Any) -> Any:
    return np.where(np.isnan(x), np.zeros_like(x), x).sum(*args, **options)


def _nan_mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if x.dtype.kind in "biu":
        return x.mean(axis, keepdims=keepdims)
    return _nan_sum(x, axis, keepdims=keepdims) / (~np.isnan(x)).sum(axis, x.dtype, keepdims=keepdims)


def _nan_extreme(name: str, identity: float) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if x.dtype.kind in "biu":
            return getattr(x, name)(axis, keepdims=keepdims)
        found = getattr(np.where(np.isnan(x), np.full_like(x, identity), x), name)(axis, keepdims=keepdims)
        return np.where(np.isnan(x).all(axis, keepdims=keepdims), np.full_like(found, math.nan), found)

    return reduce


def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode != "constant" or np.ndim(constant_values):
        raise UnsupportedError("pad is supported only with one constant value")
    for dim, widths in enumerate(np.broadcast_to(pad_width, (x.ndim, 2))):
        before, after = (
            np.full_like(x, constant_values, shape=(*x.shape[:dim], n, *x.shape[dim + 1 :])) for n in widths
        )
        x = np.concatenate([before, x, after], dim)
    return x


def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    x = np.moveaxis(x, axis, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == np.bool_ else x[1:] - x[:-1]
    return np.moveaxis(x, 0, axis)


def _copy_to(dst: Any, src: Any, *, where: Any = True) -> None:
    dst[...] = src if where is True else np.where(where, src, dst)


REWRITES: dict[str, Callable[..., Any]] = {
    **PRODUCTS,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x, axis=None: x.size if axis is None else x.shape[axis],
    "iscomplexobj": lambda x: False,
    "real": lambda x: x,
    "divmod": lambda x, y: (x // y, x % y),
    "isclose": _is_close,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "select": _select,
    "outer": lambda x, y: np.reshape(x, (-1, 1)) * np.reshape(y, -1),
    "copyto": _copy_to,
    # Reductions.
    "ptp": lambda x, axis=None, *, keepdims=False: x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims),
    "count_nonzero": lambda x, axis=None, *, keepdims=False: (x != 0).sum(axis, keepdims=keepdims),
    "average": _average,
    "nansum": _nan_sum,
    "nanmean": _nan_mean,
    "nanmax": _nan_extreme("max", -math.inf),
    "nanmin": _nan_extreme("min", math.inf),
    # Layouts.
    **{f"atleast_{rank}d": _each_at_least(rank) for rank in (1, 2, 3)},
    "broadcast_arrays": lambda *arrays: tuple(
        np.broadcast_to(x, np.broadcast_shapes(*map(np.shape, arrays))) for x in arrays
    ),
    "unstack": lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
    "hstack": lambda arrays: np.concatenate([_at_least(1, x) for x in arrays], int(arrays[0].ndim > 1)),
    "vstack": lambda arrays: np.concatenate([_at_least(2, x) for x in arrays]),
    "dstack": lambda arrays: np.concatenate([_at_least(3, x) for x in arrays], 2),
    "column_stack": lambda arrays: np.concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in arrays], 1),
    "append": lambda x, values, axis=None: np.concatenate([x, values], axis),
    "fliplr": lambda x: x[:, ::-1],
    "flipud": lambda x: x[::-1],
    "pad": _pad,
    "diff": _diff,
}
