"""CuPy arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy

from postlude._arrays.framework import ALIGNMENT_MASK
from postlude._arrays.numpy import NumPy
from postlude._tracing.numpy_array import numpy_dtype


class CuPy(NumPy):
    name = "CuPy"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        return (array.dtype, array.shape, array.strides, data.device_id, data.ptr & ALIGNMENT_MASK), data.ptr

    def gpu(self, array: Any) -> int | None:
        return int(array.device.id)

    def allocator(self, shape: Sequence[int], dtype: str, like: Any) -> Callable[[], Any]:
        gpu, extents, kind = like.device.id, tuple(shape), numpy_dtype(dtype)

        def allocate() -> Any:
            with cupy.cuda.Device(gpu):
                return cupy.empty(extents, kind)

        return allocate

    def moved(self, array: Any, gpu: int | None) -> Any:
        if gpu is None:
            return cupy.asnumpy(array)
        with cupy.cuda.Device(gpu):
            return cupy.array(array, order="C")

    def check(self, array: Any, name: str, written: bool) -> None:
        """Every CuPy array can be written."""

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def assign(self, destination: Any, source: Any, is_recorded: bool = True) -> None:
        destination[...] = self.moved(source, self.gpu(destination))


CUPY = CuPy()
