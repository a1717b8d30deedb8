"""A call as the function's plain operations, for a tracer, transform or mode that has to see them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from postlude._arguments import Missing, substituted
from postlude._arrays.torch import TORCH
from postlude._derived import Derived
from postlude._dispatcher import Dispatcher
from postlude._errors import ArgumentError
from postlude._operands import PerGroup, parts_of
from postlude._parameters import without_hidden
from postlude._text import Text
from postlude._torch import private
from postlude._torch.plain import proxies
from postlude._torch.plain.graph import evaluate
from postlude._torch.private import tree_leaves
from postlude._torch.products import product, row_groups


def call_observed(
    fused: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any, call_text: Callable[..., Any]
) -> Any:
    """`call_text` takes text and its options as plain values, and then a call's arguments."""
    symbolic = [x for x in tree_leaves((args, kwargs, out)) if isinstance(x, Proxy)]
    if not symbolic:
        return call_plainly(fused, args, kwargs, out)
    record = functools.partial(proxies.record, symbolic[0].tracer)
    if isinstance(fused._function, Text):
        *origin, examples = fused._function.__reduce__()[1]
        recipe = tuple(origin), examples and tuple(examples.items()), dataclasses.astuple(fused._options)
        return record(call_text, recipe, tuple(args), dict(kwargs), out)
    results = call_function(fused, args, kwargs, record)
    return deliver(results, None, symbolic) if out is None else record(deliver, results, out)


def call_plainly(fused: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    inputs = tree_leaves((args, kwargs))
    outputs = outputs_of(out)
    if outputs and any(isinstance(x, Tensor) and TORCH.needs_gradient(x) for x in inputs + outputs):
        raise ArgumentError("out= cannot be used with a tensor that needs a gradient")
    if isinstance(fused._function, Text | Derived):
        args = TORCH.with_operands(args) if fused._parameters.is_epilogue else args
        return deliver(evaluate(fused, (tuple(args), dict(kwargs)), rounds=out is None), out)
    versions = [(x, None if x.is_inference() else private.version_of(x)) for x in inputs if isinstance(x, Tensor)]
    results = call_function(fused, args, kwargs)
    # An inference tensor does not count its writes, so it may have been written.
    return deliver(results, out, [x for x, version in versions if version is None or private.version_of(x) != version])


def call_inlined(fused: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    """For Dynamo to trace. It does not show which arguments are written, so any of them may have been."""
    inputs: list[Any] = []
    substituted(0, (tuple(args), fused._with_members(args, dict(kwargs))), lambda _, x: inputs.append(x))
    return deliver(call_function(fused, args, kwargs), out, [x for x in inputs if isinstance(x, Tensor)])


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def call_function(
    fused: Dispatcher, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[..., Any] = _run
) -> Any:
    """Dynamo may trace this. `run` takes each step that needs a dtype or a shape."""
    operands = tuple(args[:2]) if fused._parameters.is_epilogue else ()
    if operands:
        args = (run(_accumulator, *operands), *args[2:])
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, (Tensor, Proxy))]

    def as_seen(_: Hashable, x: Any) -> Any:
        if isinstance(x, Missing):
            return run(_filled, tensors[0], bool(operands), x.dtype, x.default)
        return run(_by_row, x.values, *operands) if isinstance(x, PerGroup) else x

    args, kwargs = substituted(0, (tuple(args), without_hidden(kwargs)), as_seen, PerGroup)
    return fused._function(*args, **kwargs)


def deliver(results: Any, out: Any, written: Sequence[Any] = ()) -> Any:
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


def _accumulator(a: Tensor, b: Any) -> Tensor:
    return product(a, *parts_of(b))


def _filled(like: Tensor, is_accumulator: bool, dtype: str, default: float) -> Tensor:
    shape = () if is_accumulator and not like.dim() else (1,)
    return torch.full(shape, default, dtype=getattr(torch, dtype), device=like.device)


def _by_row(values: Tensor, a: Any = None, b: Any = None) -> Tensor:
    _, ends = parts_of(b)
    if ends is None:
        raise ArgumentError("per_group needs b to be grouped(b, ends)")
    return values[row_groups(ends, a.shape[0])]
