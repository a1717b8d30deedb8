"""A `Fused` called from code that torch.compile is tracing. The call joins the graph as one operator."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from postlude._arguments import substituted
from postlude._arrays.torch import TORCH, autocast_dtype
from postlude._constants import constant_key
from postlude._dynamo import LIVE
from postlude._errors import ArgumentError
from postlude._fused import Fused
from postlude._torch.fake_calls import product_shape, symbolic_shapes, traced
from postlude._torch.graph_constants import can_encode, decoded, encoded
from postlude._torch.operators import BACKWARD, CALL, FORWARD, Hole, Site, gradients_of, memo_bytes
from postlude._torch.sketch import sketching

_identities: dict[Hashable, int] = {}


def call_in_graph(fused: Fused, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """Dynamo traces this."""
    if (type(a) is not Tensor and type(a) is not torch.nn.Parameter) or not can_encode((args, kwargs)):
        return _outside_graph(fused, a, b, args, kwargs, out)
    return _as_operator(id(fused), encoded((a, b, args, kwargs)), out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(fused: Fused, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    return fused(a, b, *args, out=out, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_operator(identity: int, call: Any, out: Any) -> Any:
    """Dynamo does not look inside, and AOTAutograd runs it on fake tensors."""
    fused: Fused = LIVE[identity]
    a, b, args, kwargs = decoded(call)
    if not is_fake(a):  # the back end runs Dynamo's graph as it is
        return fused(a, b, *args, out=out, **kwargs)
    a, b = TORCH.operands(a, b)
    tensors: list[Tensor] = []
    sizes: list[torch.SymInt] = []

    def extract(_: Hashable, x: Any) -> Any:
        if isinstance(x, Tensor):
            tensors.append(x if x.dim() else x.to(a.device))
            return Hole(True, len(tensors) - 1)
        if isinstance(x, torch.SymInt):
            sizes.append(x)
            return Hole(False, len(sizes) - 1)
        return guard_scalar(x) if isinstance(x, torch.SymFloat | torch.SymBool) else x

    arguments = substituted(0, (a, b, args, kwargs), extract)
    filled = Site(fused, arguments, ()).filled(tensors, sizes)
    found, inputs = traced(fused, filled)
    shapes = [tuple(shape) for _, shape in found.traced.graph.results]
    if free_symbols([*tensors, *sizes]):
        shapes = symbolic_shapes(fused, filled, shapes)
    dtypes = [getattr(torch, dtype) for dtype, _ in found.traced.graph.results]
    outputs = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if out is not None and [tuple(x.shape) for x in outputs] != shapes:
        raise ArgumentError(f"out has shapes {[tuple(x.shape) for x in outputs]}, and the results have {shapes}")
    if outputs and any(map(TORCH.needs_gradient, [*tensors, *outputs])):
        raise ArgumentError("out= cannot be used with a tensor that needs a gradient")

    wanted = tuple(map(TORCH.needs_gradient, tensors))
    kinds = tuple(zip([x.dtype for x in outputs] or dtypes, map(len, shapes), strict=True))
    site = Site(fused, arguments, kinds, autocast_dtype(a.device.type), wanted)
    number = _identities.setdefault((fused, constant_key(arguments), site.autocast), len(_identities))
    key = site.register(f"call {number}")
    layouts = [n for shape in shapes for n in (*shape, *make_contiguous_strides_for(shape))]
    if any(wanted):
        flags = iter(wanted)
        with sketching():
            gradients = gradients_of(fused, found, tuple(hasattr(x, "shape") and next(flags) for x in inputs))
        room = memo_bytes(gradients, product_shape(a, b))
        results = _Differentiable.apply(key, sizes, layouts, room, gradients.differentiable[: len(shapes)], *tensors)
    else:
        results = CALL(key, [x.detach() for x in tensors], sizes, layouts)
    return found.traced.pack([x.copy_(result) for x, result in zip(outputs, results, strict=False)] or results)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, sizes: Any, layouts: Any, room: Any, differentiable: Any, *tensors: Tensor) -> Any:
        *results, memo = FORWARD(key, tensors, sizes, layouts, room)
        ctx.key, ctx.sizes = key, sizes
        ctx.save_for_backward(memo, *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(results, differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        memo, *tensors = ctx.saved_tensors
        found = iter(BACKWARD(ctx.key, tensors, ctx.sizes, memo, seeds))
        return tuple(next(found) if flag else None for flag in ctx.needs_input_grad)
