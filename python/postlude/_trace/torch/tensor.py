"""The stand-in for a PyTorch tensor, and ways to find those among a call's arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from postlude._errors import UnsupportedError
from postlude._torch import private
from postlude._trace.torch.sizes import as_constants, for_torch
from postlude._trace.tracer import captured_array
from postlude._trace.views import View


class TracedTensor(torch.Tensor):
    traced: View

    __torch_function__ = private.disabled_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, view: View, device: torch.device, dtype: torch.dtype, has_symbols: bool) -> "TracedTensor":
        shape, strides = (for_torch if has_symbols else as_constants)((view.shape, view.strides))
        tensor: TracedTensor = private.make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
        tensor.traced = view
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<traced {self.traced.dtype} tensor of shape {self.traced.shape}>"

    def __getattr__(self, name: str) -> Any:
        if "own_attribute" in vars(self):
            return self.own_attribute(name)
        raise AttributeError(name)

    def __deepcopy__(self, _: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnsupportedError("a traced tensor can be used only while its function is being traced")


def mapped(x: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    if isinstance(x, tuple | list) and not isinstance(x, torch.Size):
        return (list if isinstance(x, list) else tuple)(mapped(item, kind, change) for item in x)
    if isinstance(x, dict):
        return {name: mapped(item, kind, change) for name, item in x.items()}
    return change(x) if isinstance(x, kind) else x


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]


def view_of(tensor: torch.Tensor) -> View:
    if not isinstance(tensor, TracedTensor):
        raise captured_array()
    return tensor.traced


def real_dtype(operands: Sequence[Any]) -> torch.dtype:
    """What a float becomes among these."""
    floating = [x.dtype for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return functools.reduce(torch.promote_types, floating) if floating else torch.get_default_dtype()
