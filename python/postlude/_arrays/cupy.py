"""CuPy arrays."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from postlude._arrays.framework import ALIGNMENT_MASK, Allocator, overrides
from postlude._arrays.numpy import NumPy
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.numpy.array import numpy_dtype

_IN_GRAPHS: dict[int, Any] = {}  # constants, kept for good, as CuPy does not say when a graph is last replayed


class CuPy(NumPy):
    name = "CuPy"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        return (array.dtype, array.shape, array.strides, data.device_id, data.ptr & ALIGNMENT_MASK), data.ptr

    def gpu(self, array: Any) -> int | None:
        return int(array.device.id)

    def allocator(self, dtype: str, like: Any) -> Allocator:
        gpu, kind = like.device.id, numpy_dtype(dtype)

        def allocate(size: Sequence[int]) -> Any:
            with _on(gpu):
                return cupy.empty(size, kind)

        return allocate

    def workspace_allocator(self, like: Any) -> Allocator:
        # CuPy's pool knows nothing of graphs, and would lend a captured call's workspace to others between replays.
        # The library's own allocation is captured with the kernels, so the graph owns it.
        gpu, allocate = like.device.id, super().workspace_allocator(like)
        return lambda size: None if _is_capturing(gpu) else allocate(size=size)

    def moved(self, array: Any, gpu: int | None) -> Any:
        if gpu is None:
            return cupy.asnumpy(array)
        with _on(gpu):
            return cupy.array(array, order="C")

    def check_type(self, kind: type) -> None:
        if overrides(kind, cupy.ndarray):
            raise ArgumentError(f"a {kind.__name__} has rules of its own; pass a plain array")

    def check(self, array: Any, name: str, written: bool) -> None:
        """Every CuPy array can be written."""

    def draw_seed(self, like: Any) -> Any:
        raise UnsupportedError("a graph's replay would not advance CuPy's generator; give each draw seed=")

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def assign(self, destination: Any, source: Any, is_recorded: bool = True) -> None:
        destination[...] = self.moved(source, self.gpu(destination))

    def mark_read(self, array: Any) -> None:
        if _is_capturing(array.device.id):
            _IN_GRAPHS[id(array)] = array


def _on(gpu: int) -> Any:
    """Switches device only if it must, because a switch puts the primary context in the place of a green one."""
    return contextlib.nullcontext() if cupy.cuda.runtime.getDevice() == gpu else cupy.cuda.Device(gpu)


def _is_capturing(gpu: int) -> bool:
    stream = cupy.cuda.get_current_stream(gpu)
    return bool(stream.ptr and stream.is_capturing())  # the null stream cannot be captured


CUPY = CuPy()
