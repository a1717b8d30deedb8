"""ATen's random operations. Each draws from the call's seed, so none can take a generator of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._core import Fault, Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.tracer import dtype_in_function

_Distribution = Callable[[Sequence[int], str, Value], Value]


def _drawn(distribution: _Distribution, shape: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Value:
    return distribution(shape, dtype_in_function(dtype or torch.get_default_dtype()), _core.call_seed())


def _drawn_like(distribution: _Distribution, x: Value, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return _drawn(distribution, x.shape, dtype or getattr(torch, x.dtype))


def _uniform(x: Value, low: float = 0, high: float = 1) -> Value:
    if not low <= high:
        raise ArgumentError(f"uniform_ needs a range, and {low} to {high} is none")
    return _drawn_like(_core.rand, x) * (high - low) + low


def _exponential(x: Value, lambd: float = 1) -> Value:
    if not lambd > 0:
        raise ArgumentError(f"exponential_ needs a positive rate, not {lambd}")
    return _drawn_like(_core.exponential, x) / lambd


def _normal(mean: Any, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any) -> Value:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    if isinstance(std, Value):
        std = _core.where(_core.check(Fault.DEVIATION, std >= 0, 0), std, 0)
    elif not std >= 0:
        raise ArgumentError(f"a standard deviation cannot be {std}")
    noise = _drawn_like(_core.randn, mean + std) if size is None else _drawn(_core.randn, size, **options)
    result: Value = noise * std + mean
    return result.detach()


def _bernoulli(x: Value, p: Any = None) -> Value:
    return _core.bernoulli(x.shape, x if p is None else p, _core.call_seed()).relabel(x.dtype)


def _native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    """What `dropout` becomes on a GPU. On the CPU it becomes `bernoulli_`, which gives the same mask."""
    if train is False:
        return x, _core.full(x.shape, True, "bool")
    kept = _core.bernoulli(x.shape, 1 - p, _core.call_seed())
    return x * _core.where(kept, Value(1 / (1 - p) if p < 1 else 0.0).relabel(x.dtype), 0), kept


def _without_generator(draw: Callable[..., Any], *args: Any, generator: Any = None, **options: Any) -> Any:
    if generator is not None:
        raise UnsupportedError("generator= is not supported; a call draws from its device's default generator")
    return draw(*args, **options)


_DRAWS: dict[str, Callable[..., Any]] = {
    "rand": functools.partial(_drawn, _core.rand),
    "rand_like": functools.partial(_drawn_like, _core.rand),
    "randn": functools.partial(_drawn, _core.randn),
    "randn_like": functools.partial(_drawn_like, _core.randn),
    "uniform": _uniform,
    "normal": _normal,
    "normal_functional": lambda x, mean=0.0, std=1.0: _normal(mean, std, x.shape, dtype=getattr(torch, x.dtype)),
    "exponential": _exponential,
    "bernoulli": _bernoulli,
    "bernoulli_functional": lambda x, p=0.5: _bernoulli(x, p),
    "native_dropout": _native_dropout,
}
RANDOM = {name: functools.partial(_without_generator, draw) for name, draw in _DRAWS.items()}
