"""A `Fused` called from code that torch.compile is tracing. The call joins the graph as one operator."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from postlude._arguments import Missing, items_of, substituted
from postlude._arrays.torch import TORCH, autocast_dtype
from postlude._call import Call
from postlude._dynamo import LIVE
from postlude._errors import ArgumentError, Error
from postlude._fused import Fused
from postlude._operands import PerGroup
from postlude._specialisation import Specialisation
from postlude._text import Text
from postlude._torch.operators import BACKWARD, CALL, FORWARD, Hole, Site, gradients_of, memo_bytes
from postlude._torch.products import operand_dims, shape_of_b
from postlude._torch.sketch import hint, sketch, sketching

_CONSTANT = "postlude.constant"  # a graph holds no objects, so it has this and a position in the list below
_constants: list[Any] = []
_identities: dict[Hashable, int] = {}


def call_in_graph(fused: Fused, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """Dynamo traces this."""
    if type(a) is not Tensor and type(a) is not torch.nn.Parameter:
        return _outside_graph(fused, a, b, args, kwargs, out)
    return _as_operator(id(fused), _encoded((a, b, args, kwargs)), out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(fused: Fused, a: Any, b: Any, args: Any, kwargs: Any, out: Any) -> Any:
    return fused(a, b, *args, out=out, **kwargs)


def _encoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _encoded(item) for name, item in value.items()}
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [_encoded(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Missing):
        return _CONSTANT, _remember_missing(value.dtype, value.default)
    return (_CONSTANT, _remember(value)) if callable(value) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(value: Any) -> int:
    _constants.append(value)
    return len(_constants) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember_missing(dtype: str, default: float) -> int:
    return _remember(Missing(dtype, default))  # type: ignore[no-any-return]


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _decoded(item) for name, item in value.items()}
    if isinstance(value, list):  # FX has its own kinds of both
        return [_decoded(item) for item in value]
    if items_of(value) is None:
        return value
    if len(value) == 2 and isinstance(value[0], str) and value[0] == _CONSTANT:
        return _constants[value[1]]
    return getattr(type(value), "_make", tuple)(map(_decoded, value))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_operator(identity: int, encoded: Any, out: Any) -> Any:
    """Dynamo does not look inside, and AOTAutograd runs it on fake tensors."""
    fused: Fused = LIVE[identity]
    a, b, args, kwargs = _decoded(encoded)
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
    found, inputs = _traced(fused, filled, hint)
    shapes = _result_shapes(fused, filled, found, free_symbols([*tensors, *sizes]))
    dtypes = [getattr(torch, dtype) for dtype, _ in found.traced.graph.results]
    outputs = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if out is not None and [tuple(x.shape) for x in outputs] != shapes:
        raise ArgumentError(f"out has shapes {[tuple(x.shape) for x in outputs]}, and the results have {shapes}")
    if outputs and any(map(TORCH.needs_gradient, [*tensors, *outputs])):
        raise ArgumentError("out= cannot be used with a tensor that needs a gradient")

    wanted = tuple(map(TORCH.needs_gradient, tensors))
    kinds = tuple(zip([x.dtype for x in outputs] or dtypes, map(len, shapes), strict=True))
    site = Site(fused, arguments, kinds, autocast_dtype(a.device.type), wanted)
    key = site.register(f"call {_identities.setdefault((fused, repr(arguments), site.autocast), len(_identities))}")
    layouts = [n for shape in shapes for n in (*shape, *make_contiguous_strides_for(shape))]
    if any(wanted):
        flags = iter(wanted)
        with sketching():
            gradients = gradients_of(fused, found, tuple(hasattr(x, "shape") and next(flags) for x in inputs))
        room = memo_bytes(gradients, _product_shape(a, b))
        results = _Differentiable.apply(key, sizes, layouts, room, gradients.differentiable, *tensors)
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


def _traced(fused: Fused, arguments: Any, size: Callable[[Any], int]) -> tuple[Specialisation, list[Any]]:
    a, b, args, kwargs = substituted(0, arguments, lambda _, x: sketch(x, size))
    fused = fused.with_options(target="auto") if fused._options.target == "reference" else fused  # it would copy
    with sketching():
        call = Call(a, b, args, kwargs, None, fused._specialiser.constant_slots)
        found, _ = fused._specialiser.find(call)
        return found, found.inputs(call)


def _product_shape(a: Tensor, b: Any) -> list[Any]:
    columns = shape_of_b(b)
    return [columns[of_b or 0] if of_a is None else a.shape[of_a] for of_a, of_b in operand_dims(a.shape, columns)]


def _result_shapes(fused: Fused, arguments: Any, found: Specialisation, symbols: Any) -> list[tuple[Any, ...]]:
    """The trace knows them only for the sizes at hand."""
    shapes = [tuple(shape) for _, shape in found.traced.graph.results]
    if not symbols:
        return shapes
    if isinstance(fused._function, Text):
        return _proportional_shapes(fused, arguments, shapes)

    def stand_in(_: Hashable, x: Any) -> Any:
        if isinstance(x, Missing):
            return a.new_empty(1, dtype=getattr(torch, x.dtype))
        if isinstance(x, PerGroup):
            return x.values.new_empty(a.shape[0], *x.values.shape[1:])
        return x.new_empty(x.shape) if isinstance(x, Tensor) else x

    # Nothing uses these operations, so they leave the graph again.
    a, b, *others = arguments
    args, kwargs = substituted(0, others, stand_in, PerGroup)
    dtype = torch.int32 if a.dtype == torch.int8 else torch.float32 if a.dtype.itemsize == 1 else a.dtype
    results = fused._function(a.new_empty(_product_shape(a, b), dtype=dtype), *args, **kwargs)
    return [tuple(x.shape) for x in torch.utils._pytree.tree_leaves(results)]


def _proportional_shapes(fused: Fused, arguments: Any, shapes: Sequence[tuple[int, ...]]) -> list[tuple[Any, ...]]:
    """Text cannot run on fake tensors, so this doubles each size in turn, and sees which extents double with it."""
    leaves = torch.utils._pytree.tree_leaves(arguments)
    numbers = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x]) if isinstance(n, torch.SymInt)]
    extents = [extent for shape in shapes for extent in shape]
    factors: list[list[Any]] = [[] for _ in extents]
    for symbol, number in {n.node.expr: n for n in numbers if not n.node.expr.is_number}.items():

        def doubled(n: Any, symbol: Any = symbol) -> int:
            return hint(n) * (2 if isinstance(n, torch.SymInt) and n.node.expr == symbol else 1)

        try:
            larger = [n for _, shape in _traced(fused, arguments, doubled)[0].traced.graph.results for n in shape]
        except Error:
            larger = []
        if len(larger) != len(extents) or any(n not in (m, 2 * m) for m, n in zip(extents, larger, strict=True)):
            guard_scalar(number)  # the graph is then for this size alone
            continue
        for found, extent, other in zip(factors, extents, larger, strict=True):
            found += [number] * (other != extent)
    scaled = iter(
        [extent * math.prod(own) // math.prod(map(hint, own)) for extent, own in zip(extents, factors, strict=True)]
    )
    return [tuple(next(scaled) for _ in shape) for shape in shapes]
