"""Tensors with a layout and no memory, so that a call can be traced and planned while torch.compile is tracing."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from postlude._arguments import substituted
from postlude._arrays import FRAMEWORK_BY_TYPE
from postlude._arrays.framework import Allocator
from postlude._arrays.torch import Torch
from postlude._call import arrays_in
from postlude._errors import UnsupportedError
from postlude._torch import private
from postlude._torch.observers import unobserved
from postlude._trace.views import contiguous_strides

_addresses = itertools.cycle(range(2**44, 2**62, 2**44))  # far enough apart that no two overlap


@dataclasses.dataclass(frozen=True)
class MetaTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    address: int = dataclasses.field(default_factory=_addresses.__next__, compare=False)
    contents: Any = dataclasses.field(default=None, compare=False)  # of a constant that a function made

    @property
    def ndim(self) -> int:
        return len(self.shape)


class _MetaTensors(Torch):
    def describe(self, array: MetaTensor) -> tuple[Hashable, int]:
        return array, array.address

    def split_layout(self, layout: MetaTensor) -> tuple[Hashable, Sequence[int], Sequence[int]]:
        return (
            (MetaTensor, layout.dtype, layout.ndim, layout.device, layout.requires_grad),
            layout.shape,
            layout.strides,
        )

    def address(self, array: MetaTensor) -> int:  # type: ignore[override]
        return array.address

    def strides(self, array: MetaTensor) -> Sequence[int]:
        return array.strides

    def gpu(self, array: MetaTensor) -> int | None:
        return array.device.index if array.device.type == "cuda" else None

    def allocator(self, dtype: str, like: MetaTensor) -> Allocator:
        return lambda size: MetaTensor(tuple(size), tuple(contiguous_strides(size)), getattr(torch, dtype), like.device)

    def moved(self, array: Any, gpu: int | None) -> Any:
        if isinstance(array, MetaTensor):
            return array.contents.cpu()
        dense = array.contiguous()
        return dataclasses.replace(as_meta(dense), contents=dense)

    def check(self, array: MetaTensor, name: str, written: bool) -> None:
        self.check_device(array, name)

    def layer(self, arrays: Sequence[MetaTensor]) -> None:
        return None

    def is_addressable(self, array: MetaTensor) -> bool:
        return True

    def with_operands(self, args: Sequence[Any]) -> Sequence[Any]:
        return args


FRAMEWORK_BY_TYPE[MetaTensor] = _MetaTensors()


def hint(number: int | torch.SymInt) -> int:
    """What a symbolic size is in the call being compiled. Asking does not tie the graph to it."""
    found = number if isinstance(number, int) else number.node.hint
    if found is None:
        raise UnsupportedError(f"the size {number} depends on data")
    return int(found)


def as_meta(value: Any, device: torch.device | None = None) -> Any:
    """Stands for a fake tensor or a symbolic size. Anything else stands for itself."""
    if isinstance(value, torch.Tensor):
        shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
        return MetaTensor(shape, strides, value.dtype, device or value.device, value.requires_grad)
    return hint(value) if isinstance(value, torch.SymInt) else value


def without_meta_device(arguments: Any, target: str) -> Any:
    """If some tensors are on PyTorch's meta device, stands for each tensor as if it were where `target` runs."""
    if not any(isinstance(x, torch.Tensor) and x.is_meta for x in arrays_in(arguments)):
        return arguments
    on_gpu = target == "auto" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return substituted(0, arguments, lambda _, x: as_meta(x, device=device))


@contextlib.contextmanager
def hidden_from_tracers() -> Iterator[None]:
    """Keeps the tracer's own operations from those who are tracing the model."""
    with unobserved(), private.DisableTorchFunctionSubclass():
        yield
