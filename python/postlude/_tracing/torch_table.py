"""ATen operations as graph values. Each takes ATen's own arguments, with values in the place of tensors.

An operation with a row of the same name in the operation table needs no entry, and nor does one that PyTorch can
decompose. Some that it can are here all the same, because the first decomposition imports SymPy, which takes longer
than compiling a kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._arrays.framework import dtype_name
from postlude._core import Value, where
from postlude._errors import ArgumentError, UnsupportedError
from postlude._tracing import composites
from postlude._tracing.composites import clamp, op, truth
from postlude._tracing.views import View, flip, resolve_dim, take

Dims = int | Sequence[int] | None


def _as(x: Value, dtype: torch.dtype | None) -> Value:
    return x if dtype is None else x.relabel(dtype_name(dtype))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    return op({None: "div", "trunc": "trunc_divide", "floor": "floor_divide"}[rounding_mode], x, y)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, op("softplus", x * beta) / beta)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, op("expm1", x * input_scale) * (alpha * scale))


def _leaky_relu(x: Value, slope: Any = 0.01) -> Value:
    return where(x > 0, x, x * slope)


def _rrelu(x: Value, _: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, **__: Any) -> Value:
    if training:
        raise UnsupportedError("random numbers are not supported")
    return _leaky_relu(x, (lower + upper) / 2)


def _glu(x: Value, dim: int = -1) -> Value:
    half, odd = divmod(x.shape[resolve_dim(dim, len(x.shape))], 2)
    if odd:
        raise ArgumentError(f"glu cannot halve dimension {dim} of {tuple(x.shape)}")
    return take(x, dim, range(half)) * op("sigmoid", take(x, dim, range(half, 2 * half)))


def _dims(x: Value, dims: Dims) -> list[int]:
    """To ATen, an empty list means every dimension."""
    return composites.all_dims(x, None if dims == [] else dims)


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def handle(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        return _as(reduce(_as(x, dtype), _dims(x, dim), keepdim), dtype)

    return handle


def _extreme(reduce: Callable[..., Value], position: Callable[..., Value]) -> Callable[..., Any]:
    def handle(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        found = reduce(x, _dims(x, dim), keepdim)
        return found if dim is None else (found, position(x, [dim], keepdim))

    return handle


def _logical(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def handle(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return reduce(x, composites.all_dims(x, dim), keepdim).relabel("uint8" if x.dtype == "uint8" else "bool")

    return handle


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def handle(x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        spread = _core.var(x, _dims(x, dim), keepdim, 1 if correction is None else correction)
        spread = op("sqrt", spread) if root else spread
        return (spread, _core.mean(x, _dims(x, dim), keepdim)) if with_mean else spread

    return handle


def _vector_norm(
    x: Value, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return composites.norm(_as(x, dtype), 2 if ord is None else ord, _dims(x, dim), keepdim)


def _normalised_dims(x: Value, shape: Sequence[int]) -> list[int]:
    if x.shape[len(x.shape) - len(shape) :] != list(shape):
        raise ArgumentError(f"cannot normalise {tuple(x.shape)} over a shape of {tuple(shape)}")
    return list(range(-len(shape), 0))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    y = x if weight is None else x * weight
    return (y if bias is None else y + bias).relabel(x.dtype)


def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Any:
    dims = _normalised_dims(x, shape)
    mean, scale = _core.mean(x, dims, True), op("rsqrt", _core.var(x, dims, True, 0) + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _rms_norm(x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    eps = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps if eps is None else eps
    scale = op("rsqrt", _core.mean(x * x, _normalised_dims(x, shape), True) + eps)
    return _affine(x * scale, weight, None), scale


def _nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int) -> Any:
    classes = min(len(x.shape) - 1, 1)
    others = x.shape[:classes] + x.shape[classes + 1 :]
    if math.prod(target.shape) != math.prod(others) or (classes and target.shape != others):
        raise ArgumentError(
            f"logits of shape {tuple(x.shape)} need labels of shape {tuple(others)}, not {tuple(target.shape)}"
        )
    target = _core.reshape(target, others)
    picked = _core.gather(x, classes, _core.reshape(target, [*others[:classes], 1, *others[classes:]]))
    counted = target.ne(ignore_index)
    mass = counted.relabel(x.dtype) if weight is None else where(counted, _core.index_select(weight, 0, target), 0)
    losses = where(counted, -_core.reshape(picked, others) * mass, 0)
    total_mass, total = _core.sum(mass, _dims(mass, None), False), _core.sum(losses, _dims(losses, None), False)
    return (losses, total / total_mass, total)[reduction], total_mass


def _dtype_for(dtype: torch.dtype | None, *numbers: Any) -> str:
    if dtype is not None:
        return dtype_name(dtype)
    if any(isinstance(number, float) for number in numbers):
        return dtype_name(torch.get_default_dtype())
    return "bool" if all(isinstance(number, bool) for number in numbers) else "int64"


def _full(shape: Sequence[int], fill: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return _core.full(shape, fill, _dtype_for(dtype, fill))


def _full_like(x: Value, fill: Any, shape: Sequence[int] | None = None, *, dtype: Any = None, **_: Any) -> Value:
    return _core.full(x.shape if shape is None else shape, fill, x.dtype if dtype is None else dtype_name(dtype))


def _arange(*bounds: float, dtype: torch.dtype | None = None, **_: Any) -> Value:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    steps = _core.arange(math.ceil((end - start) / step))
    if (start, step) != (0, 1):
        steps = (steps.relabel("float64") if isinstance(start + step, float) else steps) * step + start
    return steps.to(_dtype_for(dtype, *bounds))


def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return _core.reshape(composites.roll(_core.reshape(x, [-1]), shifts[0], 0), x.shape)
    return functools.reduce(lambda y, move: composites.roll(y, *move), zip(shifts, dims, strict=True), x)


def _pad(x: Value, pads: Sequence[int], value: float = 0) -> Value:
    for i, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = len(x.shape) - 1 - i
        ends = [_full_like(x, value, [*x.shape[:dim], max(n, 0), *x.shape[dim + 1 :]]) for n in (before, after)]
        x = _core.cat([ends[0], take(x, dim, range(max(-before, 0), x.shape[dim] + min(after, 0))), ends[1]], dim)
    return x


def _index_put(x: Value, indices: Sequence[Value], value: Value, accumulate: bool = False) -> Value:
    if accumulate or len(indices) != 1:
        raise UnsupportedError("scattering is not supported")
    return composites.masked_assignment(x, indices[0], value)


def _filled(fill: float) -> dict[str, Callable[..., Value]]:
    return {
        "{}": lambda shape, **options: _full(shape, fill, **options),
        "{}_like": lambda x, **options: _full_like(x, fill, **options),
        "new_{}": lambda x, shape, **options: _full_like(x, fill, shape, **options),
    }


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(op, name) for name in _core.operation_names()},
    "add": lambda x, y, alpha=1: op("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: op("sub", x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: op("sub", y, _scaled(x, alpha)),
    "div": _divide,
    "sgn": functools.partial(op, "sign"),
    "round": composites.rounded,
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "fmax": functools.partial(composites.unless_nan, "maximum"),
    "fmin": functools.partial(composites.unless_nan, "minimum"),
    "logaddexp": composites.log_add_exp,
    "isinf": composites.is_infinite,
    "bitwise_not": lambda x: ~x,
    "__lshift__": functools.partial(op, "bitwise_left_shift"),
    "__rshift__": functools.partial(op, "bitwise_right_shift"),
    "logical_not": lambda x: ~truth(x),
    "logical_and": lambda x, y: truth(x) & truth(y),
    "logical_or": lambda x, y: truth(x) | truth(y),
    "logical_xor": lambda x, y: truth(x) ^ truth(y),
    "masked_fill": lambda x, mask, value: where(mask, _full_like(x, value, []), x),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y * z, value),
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    # Activations.
    "gelu": lambda x, approximate="none": op({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x),
    "softplus": _softplus,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "rrelu_with_noise": _rrelu,
    "hardtanh": lambda x, min_val=-1, max_val=1: clamp(x, min_val, max_val).relabel(x.dtype),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, lambd=0.5: where(op("abs", x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: x - clamp(x, -lambd, lambd),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x).relabel(x.dtype),
    "log_sigmoid_forward": lambda x: (-op("softplus", -x), x),
    "glu": _glu,
    # Reductions.
    **{name: _reduction(getattr(_core, name)) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: _reduction(getattr(_core, name)) for name in ("amax", "amin", "argmax", "argmin")},
    "max": _extreme(_core.amax, _core.argmax),
    "min": _extreme(_core.amin, _core.argmin),
    "any": _logical(_core.any),
    "all": _logical(_core.all),
    "var": _spread(False, False),
    "std": _spread(True, False),
    "var_mean": _spread(False, True),
    "std_mean": _spread(True, True),
    "norm": _vector_norm,
    "linalg_vector_norm": _vector_norm,
    "_softmax": lambda x, dim, widen: _core.softmax(x.relabel("float32") if widen else x, dim),
    "_log_softmax": lambda x, dim, widen: _core.log_softmax(x.relabel("float32") if widen else x, dim),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    # Layouts that copy.
    "clone": lambda x, **_: x,
    "cat": lambda pieces, dim=0: _core.cat([x for x in pieces if x.shape != [0]] or pieces, dim),
    "stack": lambda pieces, dim=0: _core.stack(pieces, dim),
    "flip": lambda x, dims: functools.reduce(flip, dims, x),
    "roll": _roll,
    "repeat": composites.repeat,
    "constant_pad_nd": _pad,
    "tril": lambda x, diagonal=0: composites.triangle(x, diagonal, True),
    "triu": lambda x, diagonal=0: composites.triangle(x, diagonal, False),
    "gather": lambda x, dim, index, **_: _core.gather(x, dim, index),
    "index": composites.index,
    "index_select": lambda x, dim, index: _core.index_select(x, dim, _core.reshape(index, [-1])),
    "embedding": lambda table, index, *_: _core.index_select(table, 0, index),
    "index_put": _index_put,
    # Tensors from nothing.
    "arange": _arange,
    "scalar_tensor": lambda fill, dtype=None, **_: _core.full([], fill, _dtype_for(dtype, 0.0)),
    "full": _full,
    "full_like": _full_like,
    "new_full": lambda x, shape, fill, **options: _full_like(x, fill, shape, **options),
    "fill": _full_like,
    "zero": lambda x: _full_like(x, 0),
    **{
        pattern.format(name): make
        for name, fill in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0))
        for pattern, make in _filled(fill).items()
    },
    # What decompositions end in.
    "convert_element_type": _as,
    "isfinite": lambda x: ~(composites.is_infinite(x) | op("isnan", x)),
}


def _split(x: View, size: int, dim: int = 0) -> list[View]:
    whole, rest = divmod(x.shape[resolve_dim(dim, len(x.shape))], max(size, 1))
    return x.split(dim, [size] * whole + [rest] * (rest > 0 or whole == 0))


def _view(x: View, shape: Any, *_: Any) -> View:
    if isinstance(shape, torch.dtype):
        raise UnsupportedError("viewing a tensor as another dtype is not supported; cast it")
    return x.reshape(shape)


def _broadcast_in_dim(x: View, shape: Sequence[int], dims: Sequence[int]) -> View:
    return x.reshape([x.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(shape))]).expand(shape)


# These take and give views, so that writing to one shows in the others.
VIEWS: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("alias", "detach", "view_of"), lambda x: x),
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias"), _view),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "split_with_sizes": lambda x, sizes, dim=0: x.split(dim, sizes),
    "unbind": lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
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
