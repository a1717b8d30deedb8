"""Traces PyTorch: records each ATen operation from the tables, or else from its decomposition."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._torch import private
from postlude._torch.autocast import as_operand
from postlude._torch.private import TorchDispatchMode
from postlude._trace.scatters import select_at
from postlude._trace.torch.calls import WRITE_WITH_DETACH, Calls
from postlude._trace.torch.derivatives import LOSSES, needs_rule, with_derivative
from postlude._trace.torch.layouts import VIEWS
from postlude._trace.torch.modules import protected
from postlude._trace.torch.sizes import as_constants, for_tracer
from postlude._trace.torch.table import OPERATIONS
from postlude._trace.torch.tensor import TracedTensor, mapped, real_dtype, tensors_in, view_of
from postlude._trace.tracer import Tracer, captured_array, dtype_in_function, needs_data, what_to_write
from postlude._trace.views import View

__all__ = ["TorchTracer", "TracedTensor"]

# The calls whose casts are the user's own, and so round. Any other call's are PyTorch's, and only relabel.
_CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "copy_", "__setitem__"}
    | {"tensor", "as_tensor", "asarray", "new_tensor"}
)
# The operations in place whose functional form is not their name without its underscore.
_FUNCTIONAL = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
_FUNCTIONAL |= {"normal_": "normal_functional", "bernoulli_": "bernoulli_functional"}
_WHOLE = frozenset({"_fused_rms_norm", "isfinite"})  # composite, but better as the table has them
_SCANS = frozenset({"cumsum", "cumprod"})  # their decompositions take quadratic time
# Their kernels give no gradient at a clamp's very bounds, though the clamps in their decompositions would.
_OPEN_CLAMPS = frozenset({"multi_margin_loss", "multilabel_margin_loss_forward", "grid_sampler_2d"})
_CLAMPS = (torch.ops.aten.clamp.default, torch.ops.aten.clamp_min.default)
_MAX_POOL = re.compile(r"(?:adaptive_)?max_pool(\d)d(?:_with_indices)?")
_MEAN = 1  # a loss's `reduction`, as ATen numbers them


def _by_name(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((x.name for x in private.schema_of(operation).arguments), args, strict=False)), **kwargs}


def _keeps_layout(operation: Any, kwargs: Mapping[str, Any]) -> bool:
    name = operation.overloadpacket.__name__
    is_elementwise = torch.Tag.pointwise in operation.tags or name in ("_to_copy", "flip") or name.endswith("_like")
    return is_elementwise and kwargs.get("memory_format") in (None, torch.preserve_format)


def _restrided(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    """Pooling marks its result as channels-last by the strides of extents of 1, which move nothing."""
    if tuple(shape) != x.shape or offset is not None:
        return NotImplemented
    return (
        x
        if all(n == 1 or old == new for n, old, new in zip(shape, x.stride(), strides, strict=True))
        else NotImplemented
    )


def _open_clamp(x: torch.Tensor, min: float | None = None, max: float | None = None) -> Any:
    return torch.ops.aten.hardtanh(x, -math.inf if min is None else min, math.inf if max is None else max)


def _typed_view_of(tensor: torch.Tensor) -> View:
    """A view of a number is a tensor like any other."""
    view = view_of(tensor)
    is_weak = not view.shape and view.read().weak
    return View(view.read().relabel(dtype_in_function(tensor.dtype))) if is_weak else view


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, tracer: "TorchTracer") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer
        self._decomposing: list[str] = []  # outermost first

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Shielding the mode from Dynamo would import it, which takes over a second."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In a decomposition, composite operations arrive whole.
        if operation.overloadpacket.__name__ not in _WHOLE and private.is_composite(operation):
            with self:
                return private.call_composite(operation, *args, **kwargs)
        if operation.overloadpacket.__name__ in LOSSES and not private.schema_of(operation).is_mutable:
            given = _by_name(operation, args, kwargs)
            if reduction := given.get("reduction", _MEAN):
                with self:
                    losses = operation(**given | {"reduction": 0})
                    return losses.mean() if reduction == _MEAN else losses.sum()
        if operation in _CLAMPS and not _OPEN_CLAMPS.isdisjoint(self._decomposing) and args[0].is_floating_point():
            with self:
                return _open_clamp(*args, **kwargs)
        if (
            operation is torch.ops.aten.copy_.default
            and torch.is_grad_enabled()
            and "batch_norm" in "".join(self._decomposing)
        ):
            with self, torch.no_grad():  # running statistics have no history
                return args[0].copy_(args[1].detach())
        args, kwargs = self._tracer.in_grad_mode(operation, args, kwargs)
        result = self._tracer.record(operation, args, kwargs)
        if result is not NotImplemented:
            return result
        name = operation.overloadpacket.__name__
        if name.endswith("_") and needs_rule(operation.namespace, name[:-1], torch.Tag.pointwise in operation.tags):
            with self:  # its own decomposition would go round the functional form, which is the one with a derivative
                return args[0].copy_(getattr(torch.ops.aten, name[:-1])(**_by_name(operation, args, kwargs)))
        result = self._decompose(operation, args, kwargs)
        if not isinstance(result, TracedTensor) or private.schema_of(operation).is_mutable:
            return result
        value = result.traced.read()
        composite = self._tracer.as_composite(operation, name, value, args, kwargs)
        return result if composite is value else self._tracer.wrap(View(composite, result.traced.strides))

    def _decompose(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self._tracer.call
        name = operation.overloadpacket.__name__
        is_plumbing = call in str(operation) or operation.namespace != "aten" or "as_strided" in name
        unsupported = f"{call} is not supported" + ("" if is_plumbing else f" (it needs {operation})")
        unsupported += what_to_write(call)
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise needs_data("a branch or a conversion to a number" if call.startswith("__") else call)
        decomposition = (
            _restrided
            if operation is torch.ops.aten.as_strided_.default
            else private.decomposition_table.get(operation)
        )
        if torch.Tag.nondeterministic_seeded in operation.tags or name in _SCANS or decomposition is None:
            raise UnsupportedError(unsupported)
        self._decomposing.append(name)
        try:
            with self:
                result = decomposition(*args, **kwargs)
                if "batch_norm" in name:  # its statistics have no gradient
                    result = result[0], *(x.detach() for x in result[1:])
                if (pooled := _MAX_POOL.fullmatch(name)) and result is not NotImplemented:
                    result = self._with_one_winner(args[0], int(pooled[1]), *result)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise UnsupportedError(unsupported)
        return result

    def _with_one_winner(self, x: torch.Tensor, rank: int, maxima: torch.Tensor, positions: torch.Tensor) -> Any:
        """Of tied elements in a pool, the one whose position is returned gets all of the gradient."""
        chosen = x.flatten(-rank).gather(-1, positions.flatten(-rank)).reshape(maxima.shape)
        value = _core.composite(view_of(maxima).read().detach(), [view_of(chosen).read()], _core.SURROGATE_RULE)
        return self._tracer.wrap(value), positions


class TorchTracer(Tracer):
    call = ""  # the user's call in progress
    has_symbols = True  # whether PyTorch is shown the sizes that vary as symbols, or else as constants

    def __init__(self, like: Any, embed: Callable[[Any], Value]) -> None:
        super().__init__(like, embed)
        self._device: torch.device = like.device
        self._sources: list[Value] = []  # the inputs that require a gradient
        self._records = torch.is_grad_enabled()  # in the caller's mode, whatever the function switches to

    @property
    def default_float(self) -> str:  # type: ignore[override]
        return dtype_in_function(torch.get_default_dtype())

    def wrap(self, value: Value | View, dtype: torch.dtype | None = None) -> TracedTensor:
        """`dtype` is what PyTorch is to take a weakly typed value for."""
        view = value if isinstance(value, View) else View(value)
        with torch.inference_mode(False):
            return TracedTensor(view, self._device, dtype or getattr(torch, view.dtype), self.has_symbols)

    def unwrap(self, result: Any) -> Value | None:
        return view_of(result).read() if isinstance(result, torch.Tensor) else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # The grad mode is restored even if the function leaves it changed.
        with torch.set_grad_enabled(self._records), self.operations(), Calls(self):
            yield

    def protecting(self, modules: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        return protected(modules)

    def operations(self) -> contextlib.AbstractContextManager[Any]:
        return _Operations(self)

    def needs_gradient(self, value: Value) -> None:
        self._sources.append(value)

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        return bool(self._sources) and view_of(tensor).read().has_gradient_from(self._sources)

    def as_composite(
        self, operation: Any, name: str, value: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The `value` that an operation gave, with PyTorch's own derivative if it may be differentiated."""
        if not (self._sources and self._records and isinstance(value, Value) and "float" in value.dtype):
            return value
        if not needs_rule(operation.namespace, name, torch.Tag.pointwise in operation.tags):
            return value
        args, kwargs = mapped(as_constants((args, kwargs)), torch.Tensor, lambda tensor: view_of(tensor).read())
        return with_derivative(value, name, args, kwargs, _tracer_for_rules)

    def refuse_gradients(self, cause: str, advice: str = "", through: Value | None = None) -> None:
        """With `through`, only if that value needs a gradient."""
        message = f"the function cannot be differentiated, as {cause}{advice and '; '}{advice}"
        if through not in (values := self.obstacles.setdefault(message, [])):
            values.append(through)

    def in_grad_mode(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Under `torch.no_grad()`, no gradient reaches an operation's arguments. `_write` sees to those in place."""
        if torch.is_grad_enabled():
            if not self._records and any(map(self.requires_grad, tensors_in(args, kwargs))):
                raise UnsupportedError("the function switches gradients on; do that around the call instead")
            return args, kwargs
        if not private.is_forward_grad_enabled():  # which only these two switch off
            self.refuse_gradients("it uses a torch.autograd.Function or inference mode", WRITE_WITH_DETACH)
        if not self._sources or private.schema_of(operation).is_mutable:
            return args, kwargs
        return mapped((args, kwargs), TracedTensor, lambda tensor: self.wrap(tensor.traced.detach(), tensor.dtype))

    def record(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """NotImplemented if the tables have no such operation."""
        args, kwargs = for_tracer((args, kwargs))
        name = operation.overloadpacket.__name__
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self.wrap(self._literal(args[0]))
        if name == "detach":
            return self.wrap(_typed_view_of(args[0]).detach(self._lose_history))
        if name == "embedding" and any(args[3:4]):
            self.refuse_gradients("it uses embedding with scale_grad_by_freq", through=view_of(args[0]).read())
        if name in VIEWS:
            return mapped(VIEWS[name](*mapped(args, torch.Tensor, _typed_view_of), **kwargs), View, self.wrap)
        outs = (
            [parameter.name for parameter in private.schema_of(operation).arguments if parameter.is_out]
            if kwargs
            else []
        )
        destinations = [kwargs[out] for out in outs]
        if name in _FUNCTIONAL or (name.endswith("_") and not name.endswith("__")):
            name, destinations = _FUNCTIONAL.get(name, name[:-1]), [args[0]]
        casts: dict[str, Callable[..., Value]] = {"_to_copy": self._converted, "copy": self._copied}
        handler = casts.get(name) or OPERATIONS.get(name)
        inputs = args, {key: value for key, value in kwargs.items() if key not in outs}
        values, options = mapped(inputs, torch.Tensor, lambda tensor: view_of(tensor).read())
        if handler is None:
            return NotImplemented
        mapped(inputs, complex, lambda _: dtype_in_function("complex"))
        result = self.as_composite(operation, name, handler(*values, **options), *inputs)
        if not destinations:
            like = [view_of(x) for x in tensors_in(args, {})] if _keeps_layout(operation, kwargs) else []
            return mapped(result, Value, lambda value: self._wrap_result(value, args, like))
        for destination, value in zip(destinations, result if isinstance(result, tuple) else [result], strict=True):
            view = view_of(destination)
            if outs and view.shape != tuple(value.shape):
                raise UnsupportedError(
                    f"{name} gives shape {tuple(value.shape)}, and cannot resize out= from {view.shape}"
                )
            if not torch.can_cast(getattr(torch, value.dtype), destination.dtype) and value.dtype != "bool":
                raise ArgumentError(f"{name} gives {value.dtype}, which cannot be written in place to {view.dtype}")
            self._write(view, value)
        return tuple(destinations) if isinstance(result, tuple) else destinations[0]

    def multiply(self, name: str, *tensors: torch.Tensor | None) -> Any:
        """Records matmul or linear whole. PyTorch would first fold, expand or copy the operands for its own kernels."""
        operation = getattr(torch.ops.aten, name).default
        return self.record(operation, *self.in_grad_mode(operation, tuple(map(as_operand, tensors)), {}))

    def select_at(self, tensor: torch.Tensor, dim: int, position: torch.Tensor) -> TracedTensor:
        (tensor,), _ = self.in_grad_mode(torch.ops.aten.select.int, (tensor,), {})
        return self.wrap(select_at(view_of(tensor), dim, view_of(position).read()))

    def multiply_groups(self, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> TracedTensor:
        tensors, _ = self.in_grad_mode(torch.ops.aten.matmul.default, (as_operand(a), as_operand(b), ends), {})
        return self.wrap(_core.grouped_matmul(*(view_of(x).read() for x in tensors)))

    def _write(self, view: View, value: Value) -> None:
        if torch.is_grad_enabled() or not self._sources or "float" not in view.dtype:
            return view.write(value, torch.is_grad_enabled())
        # Autograd does not see the write, so the new elements get the gradient that the old ones would have had.
        value = _core.expand(value.relabel(view.dtype), view.shape).detach()
        return view.write(_core.composite(value, [view.read()], _core.SURROGATE_RULE), False)

    def _lose_history(self, lost: Value) -> None:
        cause = "it writes in place through .data or detach() to a tensor in use"
        self.refuse_gradients(cause, WRITE_WITH_DETACH, lost)

    def _wrap_result(self, value: Value, args: Sequence[Any], like: Sequence[View]) -> TracedTensor:
        """Even from numbers alone, PyTorch makes a tensor with a dtype of its own."""
        if value.weak:
            value = value.relabel(dtype_in_function(real_dtype(args)) if value.dtype == "float64" else value.dtype)
        return self.wrap(View.laid_out_like(value, like))

    def _literal(self, tensor: torch.Tensor) -> Value:
        """A tensor that the function has just made from Python numbers."""
        dtype = dtype_in_function(tensor.dtype)
        with private.DisableTorchFunction():
            return self.embed(tensor) if tensor.dim() else Value(tensor.item()).to(dtype)

    def _cast(self, x: Value, dtype: str) -> Value:
        return x.to(dtype) if self.call in _CASTS else x.relabel(dtype)

    def _converted(self, x: Value, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Value:
        if device is not None and device.type != self._device.type:
            raise UnsupportedError(f"a compiled function cannot move a tensor from {self._device} to {device}")
        return x if dtype is None else self._cast(x, dtype_in_function(dtype))

    def _copied(self, destination: Value, source: Value, *_: Any) -> Value:
        return self._cast(source, destination.dtype)


def _tracer_for_rules() -> TorchTracer:
    """On the CPU, where autograd runs in the calling thread, which is the one that the trace belongs to."""

    def embed(_: Any) -> Value:
        raise captured_array()

    tracer = TorchTracer(torch.empty(0, device="cpu"), embed)
    tracer.call = "its formula"
    return tracer
