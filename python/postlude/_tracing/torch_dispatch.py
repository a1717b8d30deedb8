"""Traces PyTorch: a wrapper tensor, one mode that sees the user's calls, and one that sees the ATen operations."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from postlude._arrays.framework import dtype_name
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._tracing.number import NeedsConstants, is_number, numbers_in
from postlude._tracing.torch_table import OPERATIONS, VIEWS
from postlude._tracing.tracer import Tracer, captured_array, needs_data
from postlude._tracing.views import View

# The calls whose casts are the user's own, and so round. Any other call's are PyTorch's, and only relabel.
_CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "copy_", "__setitem__", "as_tensor"}
)
_DATA_READS = frozenset({"tolist", "numpy", "__array__", "data_ptr", "__dlpack__", "untyped_storage"})
_IN_PLACE_SHIFTS = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
_WHOLE = frozenset({"_fused_rms_norm", "isfinite"})  # composite, but better as the table has them
_SCANS = frozenset({"cumsum", "cumprod"})  # their decompositions take quadratic time
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class TracedTensor(torch.Tensor):
    traced: View

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, view: View, device: torch.device) -> "TracedTensor":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, strides=view.strides, dtype=getattr(torch, view.dtype), device=device
        )
        tensor.traced = view
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<traced {self.traced.dtype} tensor of shape {self.traced.shape}>"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnsupportedError("a traced tensor can be used only while its epilogue is being traced")


def _mapped(x: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    if isinstance(x, tuple | list) and not isinstance(x, torch.Size):
        return (list if isinstance(x, list) else tuple)(_mapped(item, kind, change) for item in x)
    if isinstance(x, dict):
        return {name: _mapped(item, kind, change) for name, item in x.items()}
    return change(x) if isinstance(x, kind) else x


def _view_of(tensor: torch.Tensor) -> View:
    if not isinstance(tensor, TracedTensor):
        raise captured_array()
    return tensor.traced


class _Calls(TorchFunctionMode):
    """Sees each call that the user makes, and not those that it makes in turn."""

    def __init__(self, tracer: "TorchTracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self._tracer.call = getattr(function, "__name__", str(function))
        if name in _DATA_READS:
            raise needs_data(name)
        kwargs = kwargs or {}
        numbers = numbers_in([*args, *kwargs.values()])
        if not numbers:
            return function(*args, **kwargs)
        needed = NeedsConstants(slot for number in numbers for slot in number.slots)
        if name.endswith("item__") or not any(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values())):
            raise needed
        args, kwargs = _mapped(
            (args, kwargs), (int, float), lambda x: self._tracer.wrap(x.value) if is_number(x) else x
        )
        try:
            return function(*args, **kwargs)
        except Exception:
            raise needed from None


class _Operations(TorchDispatchMode):
    def __init__(self, tracer: "TorchTracer") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Shielding the mode from Dynamo would import it, which takes over a second."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        # In a decomposition, composite operations arrive whole.
        if operation.overloadpacket.__name__ not in _WHOLE and operation.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)
        result = self._tracer.record(operation.overloadpacket.__name__, args, kwargs)
        return self._decompose(operation, args, kwargs) if result is NotImplemented else result

    def _decompose(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from torch._decomp import decomposition_table

        call = self._tracer.call
        unsupported = f"{call} is not supported" + ("" if call in str(operation) else f" (it needs {operation})")
        name = operation.overloadpacket.__name__
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise needs_data("a branch or a conversion to a number" if call.startswith("__") else call)
        if (
            torch.Tag.nondeterministic_seeded in operation.tags
            or name in _SCANS
            or operation not in decomposition_table
        ):
            raise UnsupportedError(unsupported)
        with self:
            result = decomposition_table[operation](*args, **kwargs)
        if result is NotImplemented:
            raise UnsupportedError(unsupported)
        return result


class TorchTracer(Tracer):
    call = ""  # the user's call in progress

    @property
    def default_float(self) -> str:  # type: ignore[override]
        return dtype_name(torch.get_default_dtype())

    def wrap(self, value: Value | View) -> TracedTensor:
        with torch.inference_mode(False):
            return TracedTensor(value if isinstance(value, View) else View(value), self.like.device)

    def unwrap(self, result: Any) -> Value | None:
        return _view_of(result).read() if isinstance(result, torch.Tensor) else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), _Operations(self), _Calls(self):
            yield

    def record(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """NotImplemented if the tables have no such operation."""
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self.wrap(self._literal(args[0]))
        if name in VIEWS:
            return _mapped(VIEWS[name](*_mapped(args, torch.Tensor, _view_of), **kwargs), View, self.wrap)
        destination = kwargs.pop("out", None)
        if name in _IN_PLACE_SHIFTS or (name.endswith("_") and not name.endswith("__")):
            name, destination = _IN_PLACE_SHIFTS.get(name, name[:-1]), args[0]
        casts: dict[str, Callable[..., Value]] = {"_to_copy": self._converted, "copy": self._copied}
        handler = casts.get(name) or OPERATIONS.get(name)
        values, options = _mapped((args, kwargs), torch.Tensor, lambda tensor: _view_of(tensor).read())
        if handler is None:
            if destination is not None and destination is not args[0]:
                kwargs["out"] = destination
            return NotImplemented
        _mapped((args, kwargs), complex, lambda _: dtype_name("complex"))
        result = handler(*values, **options)
        if destination is None:
            return _mapped(result, Value, self.wrap)
        view = _view_of(destination)
        if not torch.can_cast(getattr(torch, result.dtype), destination.dtype) and result.dtype != "bool":
            raise ArgumentError(f"{name} gives {result.dtype}, which cannot be written in place to {view.dtype}")
        view.write(result)
        return destination

    def _literal(self, tensor: torch.Tensor) -> Value:
        """A tensor that the function has just made from Python numbers."""
        return self.embed(tensor) if tensor.dim() else Value(tensor.item()).to(dtype_name(tensor.dtype))

    def _cast(self, x: Value, dtype: str) -> Value:
        return x.to(dtype) if self.call in _CASTS else x.relabel(dtype)

    def _converted(self, x: Value, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Value:
        if device is not None and device.type != self.like.device.type:
            raise UnsupportedError(f"an epilogue cannot move a tensor from {self.like.device} to {device}")
        return x if dtype is None else self._cast(x, dtype_name(dtype))

    def _copied(self, destination: Value, source: Value, *_: Any) -> Value:
        return self._cast(source, destination.dtype)
