"""ATen's reductions, and the normalisations and losses made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._core import Fault, Value, where
from postlude._errors import ArgumentError
from postlude._trace import composites
from postlude._trace.composites import op
from postlude._trace.tracer import dtype_in_function

Dims = int | Sequence[int] | None


def relabelled(x: Value, dtype: torch.dtype | None) -> Value:
    return x if dtype is None else x.relabel(dtype_in_function(dtype))


def _dims(x: Value, dims: Dims) -> list[int]:
    """To ATen, an empty list means every dimension."""
    return composites.all_dims(x, None if dims == [] else dims)


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def handle(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        return relabelled(reduce(relabelled(x, dtype), _dims(x, dim), keepdim), dtype)

    return handle


def _extreme(reduce: Callable[..., Value], position: Callable[..., Value]) -> Callable[..., Any]:
    def handle(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        found = reduce(x, _dims(x, dim), keepdim)
        if dim is None:
            return found
        if composites.is_floating(x) and x.shape:
            # Of tied elements, the one whose index is returned gets all of the gradient.
            chosen = _core.reshape(_core.gather(x, dim, position(x, [dim], True)), found.shape)
            found = _core.composite(found.detach(), [chosen], _core.SURROGATE_RULE)
        return found, position(x, [dim], keepdim)

    return handle


def _top_k(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """The results are always sorted, which `sorted=False` also allows."""
    return _core.topk(x, k, dim, largest)


def _logical(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def handle(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return reduce(x, composites.all_dims(x, dim), keepdim).relabel("uint8" if x.dtype == "uint8" else "bool")

    return handle


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def handle(x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        spread = _core.var(x, _dims(x, dim), keepdim, 1 if correction is None else correction)
        spread = composites.root(spread) if root else spread
        return (spread, _core.mean(x, _dims(x, dim), keepdim)) if with_mean else spread

    return handle


def _distances(x: Value, y: Value, order: float, compute_mode: int | None) -> Value:
    """`torch.cdist` comes here only where PyTorch does not use a product, as for few points."""
    rows = _core.reshape(x, [*x.shape[:-1], 1, x.shape[-1]])
    columns = _core.reshape(y, [*y.shape[:-2], 1, *y.shape[-2:]])
    return _vector_norm(rows - columns, order, [-1])


def _vector_norm(
    x: Value, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return composites.norm(relabelled(x, dtype), 2 if ord is None else ord, _dims(x, dim), keepdim)


def _normalised_dims(x: Value, shape: Sequence[int]) -> list[int]:
    if x.shape[len(x.shape) - len(shape) :] != list(shape):
        raise ArgumentError(f"cannot normalise {tuple(x.shape)} over a shape of {tuple(shape)}")
    return list(range(-len(shape), 0))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    y = x if weight is None else x * weight
    return (y if bias is None else y + bias).relabel(x.dtype)


def _standardised(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    mean, scale = _core.mean(x, dims, True), op("rsqrt", _core.var(x, dims, True, 0) + eps)
    return (x - mean) * scale, mean, scale


def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Any:
    y, mean, scale = _standardised(x, _normalised_dims(x, shape), eps)
    return _affine(y, weight, bias), mean.detach(), scale.detach()


def rms_norm(x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    eps = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps if eps is None else eps
    scale = op("rsqrt", _core.mean(x * x, _normalised_dims(x, shape), True) + eps)
    return _affine(x * scale, weight, None), scale.detach()


def _group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    span = channels // groups * area
    y, mean, scale = _standardised(_core.reshape(x, [batch, groups, span]), [-1], eps)
    weight, bias = (
        None if z is None else _core.reshape(z, [channels] + [1] * (len(x.shape) - 2)) for z in (weight, bias)
    )
    return _affine(_core.reshape(y, x.shape), weight, bias), *(_core.reshape(z, [batch, groups]) for z in (mean, scale))


def _safe_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """A line that is all -inf gives zeros."""
    x = relabelled(x, dtype)
    is_masked = _core.all(x.eq(-math.inf), [dim], True)
    return where(is_masked, 0, _core.softmax(where(is_masked, 0, x), dim))


def _squared_error(x: Value, target: Value, reduction: int = 1) -> Value:
    losses = (x - target) * (x - target)
    return (
        losses if reduction == 0 else (_core.mean if reduction == 1 else _core.sum)(losses, _dims(losses, None), False)
    )


def _binary_cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = 0) -> Value:
    """For each element: the tracer has taken the reduction out."""
    in_range = _core.check(Fault.PROBABILITY, (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), 0)
    losses = (target - 1) * op("maximum", op("log1p", -x), -100) - target * op("maximum", op("log", x), -100)
    return where(in_range, losses if weight is None else losses * weight, math.nan).relabel(x.dtype)


def _nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int) -> Any:
    classes = min(len(x.shape) - 1, 1)
    others = x.shape[:classes] + x.shape[classes + 1 :]
    if math.prod(target.shape) != math.prod(others) or (classes and target.shape != others):
        raise ArgumentError(
            f"logits of shape {tuple(x.shape)} need labels of shape {tuple(others)}, not {tuple(target.shape)}"
        )
    target = _core.reshape(target, others)
    counted = target.relabel("int64").ne(ignore_index)
    target = where(counted, target, 0)  # an ignored label need not be a class
    picked = _core.gather(x, classes, _core.reshape(target, [*others[:classes], 1, *others[classes:]]))
    mass = counted.relabel(x.dtype) if weight is None else where(counted, _core.index_select(weight, 0, target), 0)
    losses = where(counted, -_core.reshape(picked, others) * mass, 0)
    total_mass, total = _core.sum(mass, _dims(mass, None), False), _core.sum(losses, _dims(losses, None), False)
    return (losses, total / total_mass, total)[reduction], total_mass


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(getattr(_core, name)) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: _reduction(getattr(_core, name)) for name in ("amax", "amin", "argmax", "argmin")},
    "max": _extreme(_core.amax, _core.argmax),
    "min": _extreme(_core.amin, _core.argmin),
    "topk": _top_k,
    "aminmax": lambda x, dim=None, keepdim=False: tuple(f(x, _dims(x, dim), keepdim) for f in (_core.amin, _core.amax)),
    "nansum": _reduction(lambda x, *how: _core.sum(where(op("isnan", x), False, x), *how)),
    "count_nonzero": lambda x, dim=None: _core.sum(x.ne(0), _dims(x, dim), False),
    "mse_loss": _squared_error,
    "binary_cross_entropy": _binary_cross_entropy,
    "any": _logical(_core.any),
    "all": _logical(_core.all),
    "var": _spread(False, False),
    "std": _spread(True, False),
    "var_mean": _spread(False, True),
    "std_mean": _spread(True, True),
    "norm": _vector_norm,
    "linalg_vector_norm": _vector_norm,
    "_cdist_forward": _distances,
    "_softmax": lambda x, dim, widen: _core.softmax(x.relabel("float32") if widen else x, dim),
    "_safe_softmax": _safe_softmax,
    "_log_softmax": lambda x, dim, widen: _core.log_softmax(x.relabel("float32") if widen else x, dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_fused_rms_norm": rms_norm,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
}
