"""A call as the function's plain operations, for a tracer, transform or mode that has to see them."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves

from postlude._arguments import Missing, substituted
from postlude._arrays.torch import TORCH
from postlude._errors import ArgumentError
from postlude._fused import Fused
from postlude._graphs.replay import Replay
from postlude._operands import PerGroup
from postlude._options import Options
from postlude._text import Text
from postlude._torch.autograd.products import compute_dtype
from postlude._torch.plain import proxies
from postlude._torch.plain.graph import evaluate
from postlude._torch.plain.product import product, row_groups


def call_plainly(fused: Fused, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    inputs = tree_leaves((a, b, args, kwargs))
    outputs = outputs_of(out)
    if symbolic := [x for x in inputs + outputs if isinstance(x, Proxy)]:
        return _call_on_proxies(symbolic[0].tracer, fused, a, b, args, kwargs, out)
    if outputs and any(isinstance(x, Tensor) and TORCH.needs_gradient(x) for x in inputs + outputs):
        raise ArgumentError("out= cannot be used with a tensor that needs a gradient")
    if isinstance(fused._function, Text | Replay):
        a, b = TORCH.operands(a, b)
        # A derived graph may meet a maximum that a kernel kept, and a rounded product could exceed that.
        accumulator = product(*_widened((a, b))) if isinstance(fused._function, Replay) else product(a, b)
        results = evaluate(fused, accumulator, (a, b, tuple(args), dict(kwargs)), rounds=out is None)
        return deliver(results, out)
    versions = [(x, x._version) for x in inputs if isinstance(x, Tensor) and not x.is_inference()]
    results = call_function(fused._function, a, b, args, kwargs)
    return deliver(results, out, [x for x, version in versions if x._version != version])


def call_function(function: Any, a: Any, b: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo may trace this."""
    accumulator = product(a, b)

    def as_seen(_: Hashable, x: Any) -> Any:
        if isinstance(x, Missing):
            return _filled(accumulator, x.dtype, x.default)
        return _by_row(x.values, a, b) if isinstance(x, PerGroup) else x

    args, kwargs = substituted(0, (tuple(args), dict(kwargs)), as_seen, PerGroup)
    return function(accumulator, *args, **kwargs)


def deliver(results: Any, out: Any, written: Sequence[Tensor] = ()) -> Any:
    """Dynamo may trace this. The caller counts on what a kernel gives: contiguous results that share no memory.

    An argument that the function has `written` is returned as itself.
    """
    if results is None:
        return None

    def fresh(_: Hashable, x: Tensor) -> Tensor:
        return x if any(x is argument for argument in written) else x.clone(memory_format=torch.contiguous_format)

    results = substituted(0, results, fresh)
    if out is None:
        return results
    outputs = outputs_of(out)
    given, needed = ([tuple(x.shape) for x in tensors] for tensors in (outputs, tree_leaves(results)))
    if given != needed:
        raise ArgumentError(f"out has shapes {given}, and the results have {needed}")
    return substituted(0, results, lambda _, x: outputs.pop(0).copy_(x))


def outputs_of(out: Any) -> list[Any]:
    return [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]


def _filled(accumulator: Tensor, dtype: str, default: float) -> Tensor:
    shape = (1,) if accumulator.dim() else ()
    return torch.full(shape, default, dtype=getattr(torch, dtype), device=accumulator.device)


def _by_row(values: Tensor, a: Tensor, b: Any) -> Tensor:
    return values[row_groups(a, b)]


def _widened(operands: Any) -> Any:
    return substituted(0, operands, lambda _, x: x.to(compute_dtype(x.dtype)) if x.is_floating_point() else x)


def _call_on_proxies(tracer: Any, fused: Fused, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    record = functools.partial(proxies.record, tracer)
    if isinstance(fused._function, Text):
        *origin, examples = fused._function.__reduce__()[1]
        recipe = tuple(origin), examples and tuple(examples.items()), dataclasses.astuple(fused._options)
        return record(_call_text, recipe, a, b, tuple(args), dict(kwargs), out)
    accumulator = record(product, a, b)

    def as_seen(_: Hashable, x: Any) -> Any:
        if isinstance(x, Missing):
            return record(_filled, accumulator, x.dtype, x.default)
        return record(_by_row, x.values, a, b) if isinstance(x, PerGroup) else x

    args, kwargs = substituted(0, (tuple(args), dict(kwargs)), as_seen, PerGroup)
    results = fused._function(accumulator, *args, **kwargs)
    return deliver(results, None) if out is None else record(deliver, results, out)


def _call_text(recipe: Hashable, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    return _fused_from(recipe)(a, b, *args, out=out, **kwargs)


@functools.lru_cache(maxsize=256)
def _fused_from(recipe: Any) -> Fused:
    origin, examples, options = recipe
    text, file, first_line = origin
    return Fused(Text(text, file, first_line, examples and dict(examples)), Options(*options), {})
