"""NumPy arrays, with ml_dtypes for bfloat16 and fp8."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from postlude._arrays.framework import ALIGNMENT_MASK, SEEDS, Allocator, Framework, overrides
from postlude._errors import ArgumentError
from postlude._trace.numpy.array import TracedArray, numpy_dtype
from postlude._trace.numpy.dispatch import NumPyTracer
from postlude._trace.tracer import Tracer, escaped_stand_in


class NumPy(Framework):
    name = "NumPy"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        address, read_only = array.__array_interface__["data"]
        return (array.dtype, array.shape, array.strides, read_only, address & ALIGNMENT_MASK), address

    def split_layout(self, layout: Any) -> tuple[Hashable, Sequence[int], Sequence[int]]:
        dtype, shape, strides = layout[:3]
        size = dtype.itemsize or 1
        return (dtype, len(shape), math.gcd(size, *strides), layout[3:]), shape, [stride // size for stride in strides]

    def strides(self, array: Any) -> Sequence[int]:
        return [stride // array.itemsize for stride in array.strides]

    def gpu(self, array: Any) -> int | None:
        return None

    def allocator(self, dtype: str, like: Any) -> Allocator:
        kind = numpy_dtype(dtype)
        return lambda size: np.empty(size, kind)

    def tracer(self) -> type[Tracer]:
        return NumPyTracer

    def moved(self, array: Any, gpu: int | None) -> Any:
        return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")

    def check_type(self, kind: type) -> None:
        if kind is TracedArray:
            raise escaped_stand_in()
        if overrides(kind, np.ndarray, np.memmap):
            raise ArgumentError(f"a {kind.__name__} has rules of its own; pass a plain array")

    def check(self, array: Any, name: str, written: bool) -> None:
        if written and not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only")

    def draw_seed(self, like: Any) -> Any:
        return np.random.randint(SEEDS, size=(), dtype=np.int64)

    def is_addressable(self, array: Any) -> bool:
        size = array.itemsize or 1
        return bool(array.dtype.isnative and all(x % size == 0 for x in (self.address(array), *array.strides)))


NUMPY = NumPy()
