"""`postlude.ops` on NumPy and CuPy arrays."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from postlude import _core
from postlude._arrays import find_framework
from postlude._errors import ArgumentError
from postlude._trace.numpy.array import TracedArray, numpy_dtype
from postlude._trace.numpy.table import RENAMED

_NUMPY_NAMES = {ours: theirs for theirs, ours in reversed(RENAMED.items())}


def _is_floating(x: Any) -> bool:
    return "float" in np.result_type(x).name


def _from_table(name: str, *operands: Any) -> Any:
    """A pointwise operation that NumPy lacks, such as erf. Real arrays get the table's exact values, on the host."""
    if traced := [x for x in operands if isinstance(x, TracedArray)]:
        return traced[0].apply(name, operands)
    on_host = [framework.moved(x, None) if (framework := find_framework(x)) else x for x in operands]
    dtype = np.result_type(*on_host)
    doubles = [np.array(x, np.float64, order="C") for x in np.broadcast_arrays(*on_host)]
    _core.evaluate_reals(name, [x.ctypes.data for x in doubles], doubles[0].size)
    result = doubles[0].astype(dtype if _is_floating(dtype) else np.float64)
    for x in operands:
        if framework := find_framework(x):
            return framework.moved(result, framework.gpu(x))
    return result[()]


def _trunc_divide(x: Any, y: Any) -> Any:
    return np.trunc(x / y) if _is_floating(np.result_type(x, y)) else (x - np.fmod(x, y)) // y


def _logsumexp(x: Any, dims: tuple[int, ...], keepdim: bool) -> Any:
    if isinstance(x, TracedArray):  # as one reduction, which fuses at any width
        return np.logaddexp.reduce(x, axis=dims, keepdims=keepdim)  # type: ignore[call-overload]
    peak = np.amax(x, dims, keepdims=True)
    peak = np.where(np.isinf(peak), 0, peak)
    result = peak + np.log(np.sum(np.exp(x - peak), dims, keepdims=True))
    return result if keepdim else np.squeeze(result, dims)


def _log_softmax(x: Any, dim: int) -> Any:
    x = x if _is_floating(x) else x.astype(np.result_type(x.dtype, np.float16))
    shifted = x - np.amax(x, dim, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), dim, keepdims=True))


def _softmax(x: Any, dim: int) -> Any:
    weights = np.exp(x - np.amax(x, dim, keepdims=True))
    return weights / np.sum(weights, dim, keepdims=True)


def _position(find: Callable[..., Any], x: Any, dims: tuple[int, ...], keepdim: bool) -> Any:
    """NumPy looks along one dimension only, so the dimensions are merged first."""
    dims = tuple(sorted(dim % x.ndim for dim in dims))
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    found = find(np.transpose(x, (*kept, *dims)).reshape(*(x.shape[dim] for dim in kept), -1), -1)
    return found.reshape([1 if dim in dims else x.shape[dim] for dim in range(x.ndim)]) if keepdim else found


def _top_k(x: Any, k: int, dim: int, largest: bool, _: bool) -> tuple[Any, Any]:
    if isinstance(x, TracedArray):
        return x.top_k(k, dim, largest)
    if not 0 <= k <= x.shape[dim]:
        raise ArgumentError(f"topk cannot select {k} of {x.shape[dim]} values")
    # NumPy only sorts upwards. Reversing both the values and their order still gives a tie to the lower index.
    order = np.argsort(np.flip(x, dim) if largest else x, dim, kind="stable")
    indices = np.take(x.shape[dim] - 1 - np.flip(order, dim) if largest else order, range(k), dim)
    return np.take_along_axis(x, indices, dim), indices


def _expand(x: Any, shape: Sequence[int]) -> Any:
    return np.broadcast_to(x, [x.shape[dim] if shape[dim] == -1 else shape[dim] for dim in range(-len(shape), 0)])


def _split(x: Any, sizes: int | Sequence[int], dim: int) -> tuple[Any, ...]:
    if isinstance(sizes, int):
        return tuple(np.split(x, list(range(sizes, x.shape[dim], sizes)), dim))
    if sum(sizes) != x.shape[dim]:
        raise ArgumentError(f"cannot split an extent of {x.shape[dim]} into {tuple(sizes)}")
    return tuple(np.split(x, list(itertools.accumulate(sizes[:-1])), dim))


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one dimension."""
    return (*[slice(None)] * (dim % x.ndim), index)


def _index_add(x: Any, dim: int, index: Any, source: Any) -> Any:
    total = x.copy()
    np.add.at(total, _along(x, dim, index), source)
    return total


def _index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    result = x.copy()
    result[_along(x, dim, index)] = source
    return result


def _gather(x: Any, dim: int, index: Any) -> Any:
    used = tuple(slice(None if axis == dim % x.ndim else extent) for axis, extent in enumerate(index.shape))
    return np.take_along_axis(x[used], index, dim)


def _pad(x: Any, amounts: Sequence[int], _: str, value: Any) -> Any:
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    kept = tuple(slice(-min(before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, pairs, strict=True))
    return np.pad(x[kept], np.maximum(pairs, 0), constant_values=value)


def _reduction(name: str) -> Callable[..., Any]:
    return lambda x, dims, keepdim: getattr(np, name)(x, dims, keepdims=keepdim)


# The rest are NumPy's under some name, or else pointwise and the table's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: np.maximum(x, 0),
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "round": np.round,
    "sign": lambda x: np.where(np.isnan(x), 0, np.sign(x)),
    "trunc_divide": _trunc_divide,
    "bitwise_not": np.invert,
    "to": lambda x, dtype: x.astype(numpy_dtype(dtype)),
    **{name: _reduction(name) for name in ("sum", "prod", "mean", "amax", "amin", "any", "all")},
    "argmax": functools.partial(_position, np.argmax),
    "argmin": functools.partial(_position, np.argmin),
    "var": lambda x, dims, correction, keepdim: np.var(x, dims, ddof=correction, keepdims=keepdim),
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "topk": _top_k,
    "permute": np.transpose,
    "transpose": np.swapaxes,
    "unsqueeze": np.expand_dims,
    "expand": _expand,
    "split": _split,
    "chunk": lambda x, chunks, dim: _split(x, max(-(-x.shape[dim] // chunks), 1), dim),
    "cat": np.concatenate,
    "repeat_interleave": np.repeat,
    "pad": _pad,
    "gather": _gather,
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_select": lambda x, dim, index: np.take(x, index, dim),
}


def call(name: str, *arguments: Any) -> Any:
    function = _FUNCTIONS.get(name) or getattr(np, _NUMPY_NAMES.get(name, name), None)
    return function(*arguments) if function else _from_table(name, *arguments)
