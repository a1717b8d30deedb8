"""PyTorch tensors."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from postlude._arguments import substituted
from postlude._arrays.framework import ALIGNMENT_MASK, SEEDS, Allocator, Framework, overrides
from postlude._errors import ArgumentError, ObservedError
from postlude._layers import Layer
from postlude._torch import private
from postlude._torch.autocast import as_operand, autocast_dtype
from postlude._torch.observers import is_observed
from postlude._torch.private import FakeTensor, FunctionalTensor
from postlude._trace.torch.dispatch import TorchTracer, TracedTensor
from postlude._trace.tracer import Tracer, escaped_stand_in

# A subclass may define these, as parameters that carry a loader or a shard do. They compute nothing.
_HOUSEKEEPING = frozenset({"cpu", "cuda", "detach", "to"})
_IN_GRAPHS: dict[int, torch.Tensor] = {}  # kept for good, as nothing says when a CUDA graph is last replayed


class Torch(Framework):
    name = "PyTorch"
    keeps_scalar_dtypes = False
    shows_captures = True

    def describe(self, array: Any) -> tuple[Hashable, int]:
        try:
            address = array.data_ptr()
            alignment = address & ALIGNMENT_MASK
            layout = (
                array.dtype,
                array.shape,
                array.stride(),
                array.device,
                array.requires_grad,
                array.is_neg(),
                alignment,
            )
        except RuntimeError as error:
            if private.is_legacy_batched(array):  # as in autograd.grad(is_grads_batched=True)
                raise ObservedError("a batched tensor has no plain strides and data") from error
            raise ArgumentError(
                "a sparse, nested or torch.func tensor has no plain strides and data; pass a dense one"
            ) from error
        if not address and array.numel():
            raise ArgumentError(f"a tensor of shape {tuple(array.shape)} on {array.device} has no memory behind it")
        return layout, address

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def split_layout(self, layout: Any) -> tuple[Hashable, Sequence[int], Sequence[int]]:
        return (layout[0], len(layout[1]), layout[3:]), layout[1], layout[2]

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(array.stride())

    def gpu(self, array: Any) -> int | None:
        return int(array.device.index) if array.is_cuda else None

    def allocator(self, dtype: str, like: Any) -> Allocator:
        return functools.partial(torch.empty, dtype=getattr(torch, dtype), device=like.device)

    def tracer(self) -> type[Tracer]:
        return TorchTracer

    def moved(self, array: Any, gpu: int | None) -> Any:
        return array.detach().resolve_neg().to("cpu" if gpu is None else f"cuda:{gpu}", copy=True).contiguous()

    def check_type(self, kind: type) -> None:
        if kind is TracedTensor:
            raise escaped_stand_in()
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
            error = ObservedError if issubclass(kind, FakeTensor | FunctionalTensor) or is_observed() else ArgumentError
            raise error(f"a {kind.__name__} does not hold its own elements; pass a plain tensor")
        if overridden := sorted(overrides(kind, torch.Tensor, torch.nn.Parameter) - _HOUSEKEEPING):
            error = ObservedError if is_observed() else ArgumentError
            raise error(
                f"a {kind.__name__} has its own {overridden[0]}, which no kernel would call; "
                "pass x.as_subclass(torch.Tensor) if that is what you want"
            )

    def check(self, array: Any, name: str, written: bool) -> None:
        self.check_device(array, name)
        if forward_ad.unpack_dual(array).tangent is not None:
            raise ObservedError(f"{name} has a tangent, which no kernel would carry")

    def check_device(self, array: Any, name: str) -> None:
        if array.device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{name} is on {array.device}, and Postlude runs on cpu and cuda")

    def draw_seed(self, like: Any) -> Any:
        return torch.randint(SEEDS, (), device=like.device)

    def needs_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad) and torch.is_grad_enabled()

    def layer(self, arrays: Sequence[Any]) -> Layer | None:
        if not any(map(self.needs_gradient, arrays)):
            return None
        from postlude._torch.autograd.function import Differentiable

        return Differentiable

    def is_addressable(self, array: Any) -> bool:
        return not array.is_neg() and array.data_ptr() % array.element_size() == 0

    def stream(self, gpu: int) -> int:
        return private.raw_stream(gpu)  # type: ignore[no-any-return]

    is_observed = staticmethod(is_observed)

    def context(self) -> Hashable:
        if self.is_observed():
            raise ObservedError("a tracer, transform or mode of PyTorch's is active, and would miss a fused kernel")
        autocast = private.is_autocasting() and tuple(autocast_dtype(device) for device in ("cpu", "cuda"))
        # No description shows a tangent, so while there may be any, each call is checked afresh.
        tangents = private.has_tangents() and object()
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast, tangents

    def with_operands(self, args: Sequence[Any]) -> Sequence[Any]:
        return (
            (*substituted(0, tuple(args[:2]), lambda _, x: as_operand(x)), *args[2:])
            if private.is_autocasting()
            else args
        )

    def assign(self, destination: Any, source: Any, is_recorded: bool = True) -> None:
        with torch.set_grad_enabled(is_recorded and torch.is_grad_enabled()):
            destination.copy_(source)

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def mark_read(self, array: Any) -> None:
        with torch.cuda.device(array.device):
            if torch.cuda.is_current_stream_capturing():
                _IN_GRAPHS[id(array)] = array
            else:
                array.record_stream(torch.cuda.current_stream())


TORCH = Torch()
