"""ATen operations as graph values. Each takes ATen's own arguments, with values in the place of tensors.

An operation with a row of the same name in the operation table needs no entry, and nor does one that PyTorch can
decompose. Some that it can are here all the same, because the first decomposition imports Dynamo, which takes longer
than compiling a kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from postlude._core import Value, where
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites
from postlude._trace.composites import clamp, op
from postlude._trace.torch.layouts import LAYOUTS, full_like
from postlude._trace.torch.products import PRODUCTS
from postlude._trace.torch.random import RANDOM
from postlude._trace.torch.reductions import REDUCTIONS, relabelled
from postlude._trace.torch.scatters import SCATTERS
from postlude._trace.views import Span, resolve_dim, take


def _chosen(option: str, given: str | None, operations: dict[str | None, str]) -> str:
    if given not in operations:
        raise ArgumentError(f"{option} must be one of {', '.join(map(repr, operations))}, not {given!r}")
    return operations[given]


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _with_alpha(name: str, x: Any, y: Any, alpha: Any = 1) -> Value:
    """`alpha` takes no part in promotion."""
    plain = op(name, x, y)
    if alpha == 1:
        return plain
    return op(name, x, (y.relabel(plain.dtype) if isinstance(y, Value) else y) * alpha).relabel(plain.dtype)


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    return op(
        _chosen("rounding_mode", rounding_mode, {None: "div", "trunc": "trunc_divide", "floor": "floor_divide"}), x, y
    )


def _held(x: Value) -> str:
    return "float32" if composites.is_floating(x) and x.dtype != "float64" else x.dtype


def _power(x: Any, y: Any) -> Value:
    """PyTorch refuses a negative number as an integer's exponent, though not a tensor that holds one."""
    exponent, result = y if isinstance(y, Value) else Value(y), op("pow", x, y)
    if composites.is_floating(result) or not exponent.weak:
        return result
    return op("pow", x, composites.checked_exponent(exponent)).relabel(result.dtype)


def _lerp(x: Value, y: Value, weight: Any) -> Value:
    """From the nearer end, as PyTorch does, so that a weight of 1 gives `y` exactly."""
    return where(op("abs", weight) < 0.5, x + (y - x) * weight, y - (y - x) * (1 - weight))


def _nan_to_num(x: Value, *args: Any, **options: Any) -> Value:
    if not composites.is_floating(x):
        return x
    return composites.made_finite(x, torch.finfo(getattr(torch, x.dtype)).max, *args, **options)


def _logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return op("log", x / (1.0 - x))


def _gelu(x: Value, approximate: str = "none") -> Value:
    return op(_chosen("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, op("softplus", x * beta) / beta)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, op("expm1", x * input_scale) * (alpha * scale))


def _leaky_relu(x: Value, slope: Any = 0.01) -> Value:
    return where(x > 0, x, x * slope)


def _rrelu(x: Value, _: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, **__: Any) -> Value:
    if training:
        raise UnsupportedError("rrelu is not supported in training; draw its slopes with uniform_")
    return _leaky_relu(x, (lower + upper) / 2)


def _glu(x: Value, dim: int = -1) -> Value:
    half, odd = divmod(x.shape[resolve_dim(dim, len(x.shape))], 2)
    if odd:
        raise ArgumentError(f"glu cannot halve dimension {dim} of {tuple(x.shape)}")
    return take(x, dim, Span(0, half)) * op("sigmoid", take(x, dim, Span(half, half)))


OPERATIONS: dict[str, Callable[..., Any]] = {
    **composites.POINTWISE,
    "add": functools.partial(_with_alpha, "add"),
    "sub": functools.partial(_with_alpha, "sub"),
    "rsub": lambda x, y, alpha=1: _with_alpha("sub", y, x, alpha),
    "div": _divide,
    "pow": _power,
    "sgn": functools.partial(op, "sign"),
    "round": composites.rounded,
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "bitwise_not": lambda x: ~x,
    "__lshift__": functools.partial(op, "bitwise_left_shift"),
    "__rshift__": functools.partial(op, "bitwise_right_shift"),
    "masked_fill": lambda x, mask, value: where(mask, full_like(x, value, []), x),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y * z, value),
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y / z, value),
    "frac": lambda x: x - op("trunc", x),
    "nan_to_num": _nan_to_num,
    "isposinf": lambda x: x.eq(math.inf),
    "isneginf": lambda x: x.eq(-math.inf),
    "logit": _logit,
    "lerp": _lerp,
    # Activations.
    "gelu": _gelu,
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
    "softshrink": lambda x, lambd=0.5: where(op("abs", x) <= lambd, 0, x - op("copysign", lambd, x.detach())),
    "threshold": lambda x, threshold, value: where(x.relabel(_held(x)) <= threshold, value, x).relabel(x.dtype),
    "log_sigmoid_forward": lambda x: (-op("softplus", -x), x),
    "glu": _glu,
    # What decompositions end in.
    "convert_element_type": relabelled,
    **PRODUCTS,
    **REDUCTIONS,
    **LAYOUTS,
    **SCATTERS,
    **RANDOM,
}
