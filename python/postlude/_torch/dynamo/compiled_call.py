"""A `Fused` called from code that torch.compile is tracing. The call joins the graph as one operator."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from postlude import _core
from postlude._arguments import substituted
from postlude._arrays.torch import TORCH
from postlude._dispatcher import Dispatcher
from postlude._errors import ArgumentError
from postlude._parameters import SEED
from postlude._specialisation import Specialisation
from postlude._text import Text
from postlude._torch import private
from postlude._torch.dynamo import guards
from postlude._torch.dynamo.graph_call import GraphCall, Modes
from postlude._torch.dynamo.graph_constants import can_encode, encoded
from postlude._torch.dynamo.operators import BACKWARD, CALL, FORWARD, WRITE, Placeholder, Site, memo_bytes
from postlude._torch.fake_calls import meta_arguments, symbolic_shapes, traced
from postlude._torch.meta_tensors import hidden_from_tracers
from postlude._torch.observers import has_function_mode
from postlude._torch.plain.call import call_inlined, call_plainly, outputs_of
from postlude._torch.private import comptime, is_fake, make_contiguous_strides_for


def call_in_graph(fused: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    """Dynamo traces this."""
    has_mode = has_function_mode()  # which Dynamo applies only to operations that it sees
    first = _first_tensor(args, kwargs)
    is_tensor = type(first) is Tensor or type(first) is torch.nn.Parameter
    fits = is_tensor and not has_mode and can_encode((args, kwargs))
    # An export cannot break its graph, so there Dynamo traces the function itself.
    needs_inlining = has_mode or (
        guards.is_exporting() and (not fits or guards.has_written() or fused._parameters.may_have_members)
    )
    if needs_inlining and first is not None and not isinstance(fused._function, Text):
        return call_inlined(fused, args, kwargs, out)
    if not fits:
        return _outside_graph(fused, args, kwargs, out)
    number = guards.add_call(id(fused))
    if fused._parameters.may_have_members:
        kwargs = fused._with_members(args, kwargs)
    call = encoded((args, kwargs), functools.partial(guards.keep, number))
    results = as_operator(number, call, out)
    comptime(guards.break_for_pending_writes)
    return results


def _first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    """Dynamo may trace this. A 0-d tensor may be on the host, so it comes last."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    tensors = [x for x in tensors if x.dim()] + tensors
    return tensors[0] if tensors else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(fused: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    return fused(*args, out=out, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def as_operator(number: int, call: Any, out: Any) -> Any:
    """Dynamo does not look inside, and AOTAutograd runs it on fake tensors."""
    origin = GraphCall.by_number[number]
    fused = origin.fused
    call = _as_built_in(call)
    args, kwargs = origin.decoded(call)
    first = _first_tensor(args, kwargs)
    assert first is not None
    if not is_fake(first):  # the back end runs Dynamo's graph as it is
        return fused(*args, out=out, **kwargs)
    if torch.compiler.is_exporting():
        return call_plainly(fused, args, kwargs, out)
    tensors: list[Tensor] = []
    sizes: list[torch.SymInt] = []

    def extract(_: Hashable, x: Any) -> Any:
        if isinstance(x, Tensor):
            tensors.append(x if x.dim() else x.to(first.device))
            return Placeholder(True, len(tensors) - 1)
        if isinstance(x, torch.SymInt):
            sizes.append(x)
            return Placeholder(False, len(sizes) - 1)
        return guard_scalar(x) if isinstance(x, torch.SymFloat | torch.SymBool) else x

    arguments = substituted(
        0, (TORCH.with_operands(call[0]) if fused._parameters.is_epilogue else call[0], call[1]), extract
    )
    with_tensors = Site(fused, arguments, ()).filled(tensors, sizes)
    filled, modes = origin.decoded(with_tensors), Modes.now(first.device.type)
    # The operator has no rule for torch.func or for forward mode.
    is_transformed = private.is_transforming() or private.has_tangents()
    wanted = tuple(not is_transformed and TORCH.needs_gradient(x) for x in tensors)
    origin.set_example(meta_arguments(fused, with_tensors), modes, wanted)
    if is_transformed:
        origin.is_frozen = True
        return call_plainly(fused, filled[0], filled[1], out)

    found, inputs = traced(fused, filled)
    if found.symbolic.lacks_seed:  # the graph draws it, so that the operators stay pure
        return as_operator(number, (call[0], {**call[1], SEED: TORCH.draw_seed(first)}), out)
    writes, count = found.traced.writes, found.traced.returned_count
    shapes = [tuple(shape) for _, shape in found.traced.graph.results[:count]]
    if shapes and free_symbols([*tensors, *sizes]):
        shapes = symbolic_shapes(fused, filled)
    outputs = outputs_of(out)
    if out is not None and [tuple(x.shape) for x in outputs] != shapes:
        raise ArgumentError(f"out has shapes {[tuple(x.shape) for x in outputs]}, and the results have {shapes}")
    if outputs and any(map(TORCH.needs_gradient, [*tensors, *outputs])):
        raise ArgumentError("out= cannot be used with a tensor that needs a gradient")

    shapes += [tuple(inputs[write.position].shape) for write in writes if write.result >= count]
    dtypes = [getattr(torch, dtype) for dtype, _ in found.traced.graph.results]
    dtypes[: len(outputs)] = [x.dtype for x in outputs]
    kinds = tuple(zip(dtypes, map(len, shapes), strict=True))
    site = Site(fused, arguments, kinds, origin, modes, tuple(x.requires_grad for x in tensors), bool(writes))
    key = site.register(repr((number, arguments, modes)))
    layouts = [n for shape in shapes for n in (*shape, *make_contiguous_strides_for(shape))]
    if any(wanted):
        with hidden_from_tracers():
            gradients = origin.gradients(found, inputs, wanted)
        room = memo_bytes(gradients, inputs)
        written = {write.position for write in writes}
        roles = [(gradients.needs(at), at in written) for at, x in enumerate(inputs) if isinstance(x, Tensor)]
        differentiable = gradients.differentiable[: len(shapes)]
        results = list(_Differentiable.apply(key, sizes, layouts, room, differentiable, roles, *tensors))
    elif not outputs and (places := _places_of_caches(found, inputs, tensors)):
        results = site.allocate(first, layouts)
        fresh = [x for at, x in enumerate(results) if all(write.result != at for write in writes)]
        unwritten = [x.detach() for at, x in enumerate(tensors) if at not in places]
        WRITE(key, unwritten, sizes, places, [tensors[at] for at in places], fresh)
        for write in writes:
            results[write.result] = inputs[write.position]
        return found.traced.pack(results)
    else:
        results = CALL(key, [x.detach() for x in tensors], sizes, layouts)
    for write in writes:
        TORCH.assign(inputs[write.position], results[write.result], write.is_recorded)
        results[write.result] = inputs[write.position]
    return found.traced.pack([x.copy_(result) for x, result in zip(outputs, results, strict=False)] or results)


def _places_of_caches(found: Specialisation, inputs: Sequence[Any], tensors: Sequence[Tensor]) -> list[int]:
    """Where the written arguments are among `tensors`, if the kernels should store straight into them.

    That spares an assignment through indices a copy of its whole cache. The graph may hand the operator a copy of
    what it writes, which would hide an overlap, so arguments that share a storage are left to the other operator.
    """
    if not found.traced.graph.has(_core.NodeKind.LAST_WRITER):
        return []
    written = [inputs[write.position] for write in found.traced.writes]
    storages = [x.untyped_storage() for x in tensors]
    places = [at for at, x in enumerate(tensors) if any(x is cache for cache in written)]
    is_apart = all(sum(storage is storages[at] for storage in storages) == 1 for at in places)
    return places if is_apart and len(places) == len(written) and not any(x.requires_grad for x in written) else []


def _as_built_in(value: Any) -> Any:
    """FX has its own kinds of list and dict."""
    if isinstance(value, dict):
        return {name: _as_built_in(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_built_in(item) for item in value]
    return getattr(type(value), "_make", tuple)(map(_as_built_in, value)) if isinstance(value, tuple) else value


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, sizes: Any, layouts: Any, room: Any, differentiable: Any, roles: Any, *tensors: Tensor
    ) -> Any:
        """`roles` says of each tensor whether the backward pass reads it, and whether the function writes it."""
        *results, memo = FORWARD(key, tensors, sizes, layouts, room)
        ctx.key, ctx.sizes = key, sizes
        # The backward pass needs only the layout of a tensor that it does not read, so that one may change meanwhile.
        ctx.unread = [None if is_read else x.detach() for x, (is_read, _) in zip(tensors, roles, strict=True)]
        read = [
            x.clone() if is_written else x for x, (is_read, is_written) in zip(tensors, roles, strict=True) if is_read
        ]
        ctx.save_for_backward(memo, *read)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(results, differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        memo, *read = ctx.saved_tensors
        tensors = [read.pop(0) if x is None else x for x in ctx.unread]
        found = iter(BACKWARD(ctx.key, tensors, ctx.sizes, memo, seeds))
        return tuple(next(found) if flag else None for flag in ctx.needs_input_grad)
