"""The user's own PyTorch calls, where they must be seen before they become ATen operations."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites
from postlude._trace.number import NeedsConstants, Number, is_live, is_number, known, numbers_in
from postlude._trace.refusals import forgiven
from postlude._trace.sizes import is_size
from postlude._trace.torch.reductions import rms_norm
from postlude._trace.torch.sizes import as_constants, for_function, for_torch
from postlude._trace.torch.tensor import TracedTensor, mapped, real_dtype, tensors_in, view_of
from postlude._trace.tracer import mixed_frameworks, needs_data
from postlude._trace.views import View

WRITE_WITH_DETACH = "write the gradient that you want with detach, as in x + (x.round() - x).detach()"

_DATA_READS = frozenset({"tolist", "numpy", "data_ptr", "__dlpack__", "untyped_storage", "storage_offset"})
_IN_PLACE_VIEWS = frozenset({"detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"})
_HISTORY = frozenset({"grad_fn", "is_leaf"})  # a stand-in answers these rightly if it needs no gradient
_AUTOGRAD = frozenset(
    {"register_hook", "register_post_accumulate_grad_hook", "retain_grad", "retains_grad", "requires_grad_"}
    | {"requires_grad", "backward", "grad", "_base", "_version", "is_inference"}
    | _HISTORY
)
_CLAMPS = frozenset({"clamp", "clamp_", "clip", "clip_"})
_PRODUCTS = {"matmul": "matmul", "__matmul__": "matmul", "linear": "linear"}
_OVERLOADED = frozenset({"max", "min"})  # where a number is a dimension, and a tensor is an operand
# PyTorch 2.9 reads a 0-d tensor in the place of a list of integers, such as `dim`, as an empty list.
_DROPS_INTEGERS = torch.__version__.startswith("2.9.")


class Recorder(Protocol):
    """What this mode needs of the PyTorch tracer."""

    call: str
    has_symbols: bool
    members: list[tuple[Any, Any]]

    def stand_in_for(self, array: Any) -> Any: ...

    def member_for(self, array: Any) -> Any: ...

    def wrap(self, value: Value | View, dtype: torch.dtype | None = None) -> TracedTensor: ...

    def requires_grad(self, tensor: torch.Tensor) -> bool: ...

    def refuse_gradients(self, cause: str, advice: str = "", through: Value | None = None) -> None: ...

    def multiply(self, name: str, *tensors: torch.Tensor | None) -> Any: ...

    def select_at(self, tensor: torch.Tensor, dim: int, position: torch.Tensor) -> TracedTensor: ...

    def multiply_groups(self, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> TracedTensor: ...


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name.rstrip("_"), None) if not name.startswith("_") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name.startswith("__") or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _is_plain_product(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) >= 2
        and isinstance(args[0], torch.Tensor)
        and isinstance(args[1], torch.Tensor)
        and kwargs.keys() <= {"bias"}
    )


def _is_position(key: Any) -> bool:
    return isinstance(key, TracedTensor) and not key.dim() and key.dtype in (torch.int32, torch.int64)


def _dims_indexed(item: Any) -> int:
    """How many of a tensor's dimensions one item of a subscript stands for. An ellipsis is left to the caller."""
    if item is None or item is ... or isinstance(item, bool):
        return 0
    depth = 0
    while isinstance(item, list | tuple) and item:
        item, depth = item[0], depth + 1
    is_mask = isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith(("bool", "uint8"))
    return depth + getattr(item, "ndim", 0) if is_mask else 1


def _at_positions(tracer: Recorder, tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """The view that a subscript's 0-d tensors select, and the subscript's rest. PyTorch would read their values."""
    items = key if isinstance(key, tuple) else (key,)
    if not any(map(_is_position, items)):
        return tensor, key
    counts = [_dims_indexed(item) for item in items]
    if (spare := tensor.dim() - sum(counts)) < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    for at in reversed(range(len(items))):  # from the last, so that the earlier dimensions keep their numbers
        if _is_position(items[at]):
            skipped = spare if any(item is ... for item in items[:at]) else 0
            tensor = tracer.select_at(tensor, sum(counts[:at]) + skipped, items[at])
    return tensor, tuple(item for item in items if not _is_position(item))


def _autograd_feature(name: str, function: Any) -> str | None:
    """A stand-in is in no autograd graph, so these would do nothing, or answer for a tensor that needs no gradient."""
    name = getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name
    return name if name in _AUTOGRAD else None


def _one_hot(tracer: Recorder, tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch checks the labels only of a tensor that is not being traced."""
    if num_classes == -1:
        raise needs_data("one_hot with no num_classes")
    labels = view_of(tensor).read()
    if labels.dtype != "int64":
        raise ArgumentError(f"one_hot takes int64 labels, not {labels.dtype}")
    checked = tracer.wrap(composites.checked_index(labels, num_classes))
    return (checked[..., None] == torch.arange(num_classes, device=tensor.device)).long()


def _rms_norm(
    tracer: Recorder,
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    """PyTorch's own code reads every size as a plain number, so it is left only mixed dtypes and bad arguments."""
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else ()
    fits = shape and input.is_floating_point() and input.shape[-len(shape) :] == shape
    has_gain = weight is None or (weight.dtype, weight.shape) == (input.dtype, shape)
    if not fits or not has_gain or torch.is_autocast_enabled(input.device.type):
        return torch.rms_norm(input, normalized_shape, weight, eps)
    x, gain = view_of(input).read(), None if weight is None else view_of(weight).read()
    return tracer.wrap(rms_norm(x, x.shape[-len(shape) :], gain, eps)[0])


def _as_number(x: Any) -> Any:
    """An operand that is a size is passed at run time, as an argument that is a number is."""
    number = Number.of_size(x) if is_size(x) else x
    return number.example if is_number(number) and not is_live(number) else number


def _has_sizes(x: Any) -> bool:
    if isinstance(x, tuple | list | dict):
        return any(map(_has_sizes, x.values() if isinstance(x, dict) else x))
    return is_size(x) or (is_number(x) and bool(x.sizes))


class Calls(TorchFunctionMode):
    """Sees each call that the user makes, and not those that it makes in turn."""

    def __init__(self, tracer: Recorder) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self._tracer.call = getattr(function, "__name__", str(function))
        try:
            if not self._tracer.members:
                return self._call_with_sizes(name, function, args, kwargs or {})
            arguments = mapped((args, kwargs or {}), torch.Tensor, self._tracer.stand_in_for)
            # `self.count += 1` assigns the result to the module, which must keep its own tensor.
            return self._tracer.member_for(self._call_with_sizes(name, function, *arguments))
        except UnsupportedError as error:
            if name not in str(error) and not name.startswith("__"):
                error.args = (f"{name}: {error}",)
            raise

    def _call_with_sizes(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Some of PyTorch's operations take no symbols. Such a call is undone, and made again with constant sizes."""
        tensors: list[TracedTensor] = []
        mapped((args, kwargs), TracedTensor, tensors.append)
        if not _has_sizes([args, kwargs, [(x.traced.shape, x.traced.strides) for x in tensors]]):
            return for_function(self._call(name, function, args, kwargs))
        undo = [x.traced.checkpoint() for x in tensors]
        undo.append(functools.partial(_core.set_draw_count, _core.draw_count()))
        with contextlib.suppress(Exception), forgiven():
            if name.endswith("item__") or not _is_pointwise(name):
                return for_function(self._call(name, function, *for_torch((args, kwargs))))
            numbers = [_as_number(x) for x in args], {key: _as_number(x) for key, x in kwargs.items()}
            return for_function(self._call(name, function, *for_torch(numbers)))
        for restore in undo:
            restore()
        return self._call_with_constants(name, function, args, kwargs)

    def _call_with_constants(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        originals: dict[int, TracedTensor] = {}

        def with_constants(x: Any) -> Any:
            if not isinstance(x, TracedTensor):
                return known(x) if is_number(x) and not x.slots else x
            twin = self._tracer.wrap(x.traced, x.dtype)
            originals[id(twin)] = x
            return twin

        self._tracer.has_symbols = False
        try:
            twins = mapped(as_constants((args, kwargs)), (TracedTensor, int, float), with_constants)
            result = self._call(name, function, *twins)
        finally:
            self._tracer.has_symbols = True
        return originals.get(id(result), result)

    def _call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "__array__":
            raise mixed_frameworks("NumPy", "PyTorch")
        if name in _DATA_READS or (name == "tensor_split" and len(tensors_in(args, kwargs)) > 1):
            raise needs_data(name)
        if name == "__get__" and function.__self__ is torch.Tensor.requires_grad:
            return self._tracer.requires_grad(args[0])
        used = _autograd_feature(name, function)
        if used is not None and (used not in _HISTORY or self._tracer.requires_grad(args[0])):
            raise UnsupportedError(
                f"{used} is not supported in a compiled function; use it on the call's inputs or results"
            )
        if name in _PRODUCTS and _is_plain_product(args, kwargs):
            return self._tracer.multiply(_PRODUCTS[name], *args, *kwargs.values())
        if name == "grouped_matmul":
            return self._tracer.multiply_groups(*args)
        if name == "one_hot":
            return _one_hot(self._tracer, *args, **kwargs)
        if numbers := numbers_in([*args, *kwargs.values()]):
            try:
                return self._call_with_numbers(name, function, args, kwargs)
            except Exception:
                if slots := [slot for number in numbers for slot in number.slots]:
                    raise NeedsConstants(slots) from None
                raise
        if name == "rms_norm":
            return _rms_norm(self._tracer, *args, **kwargs)
        if name in _IN_PLACE_VIEWS:
            view = getattr(args[0], name[:-1])(*args[1:], **kwargs)
            args[0].data, args[0].traced = view, view.traced
            return args[0]
        if name == "__set__" and function.__self__ is torch.Tensor.data:
            self._tracer.refuse_gradients("it assigns to .data", WRITE_WITH_DETACH, view_of(args[0]).read())
            args[0].traced = view_of(args[1].detach())
        if name in ("__getitem__", "__setitem__"):
            args = *_at_positions(self._tracer, args[0], args[1]), *args[2:]
        return function(*args, **kwargs)

    def _call_with_numbers(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Passes run-time numbers as 0-d tensors, which fails where PyTorch takes only true numbers."""
        tensors = tensors_in(args, kwargs)
        if name.endswith("item__") or name in _OVERLOADED or not tensors:
            raise needs_data(name)
        has_integer = any(isinstance(x, int) for x in numbers_in([*args, *kwargs.values()]))
        if _DROPS_INTEGERS and has_integer and not _is_pointwise(name):
            raise needs_data(name)
        real = real_dtype(tensors)

        def as_tensor(x: Any) -> Any:
            if not is_number(x) and name not in _CLAMPS:  # whose bounds are both numbers or both tensors
                return x
            return self._tracer.wrap(x.value if is_number(x) else Value(x), real if isinstance(x, float) else None)

        args, kwargs = mapped((args, kwargs), (int, float), as_tensor)
        if name.rstrip("_") in ("add", "sub") and len(args) == 2 and isinstance(kwargs.get("alpha"), TracedTensor):
            if (common := torch.result_type(*args)) == torch.bool:
                raise needs_data(name)
            args = args[0], args[1].to(torch.promote_types(args[1].dtype, common)) * kwargs.pop("alpha")
        return function(*args, **kwargs)
