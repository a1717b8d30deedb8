"""Each framework's arrays, behind one interface. A framework is imported only once one of its arrays turns up."""

from typing import Any

from postlude._arrays.framework import Framework
from postlude._errors import ArgumentError, ObservedError
from postlude._imported import is_instance

__all__ = ["FRAMEWORK_BY_TYPE", "Framework", "find_framework", "framework_of"]

FRAMEWORK_BY_TYPE: dict[type, Framework] = {}


def find_framework(array: Any) -> Framework | None:
    if (known := FRAMEWORK_BY_TYPE.get(type(array))) is not None:
        return known
    found: Framework
    if is_instance(array, "torch", "Tensor"):
        if is_instance(array, "torch.distributed.tensor", "DTensor"):
            from postlude._arrays.dtensor import DTENSORS

            found = DTENSORS
        else:
            from postlude._arrays.torch import TORCH

            found = TORCH
    elif is_instance(array, "torch.fx", "Proxy"):
        raise ObservedError("a torch.fx proxy has no shape or dtype")
    elif is_instance(array, "numpy", "ndarray"):
        from postlude._arrays.numpy import NUMPY

        found = NUMPY
    elif is_instance(array, "cupy", "ndarray"):
        from postlude._arrays.cupy import CUPY

        found = CUPY
    else:
        return None
    found.check_type(type(array))
    FRAMEWORK_BY_TYPE[type(array)] = found
    return found


def framework_of(array: Any) -> Framework:
    if (found := find_framework(array)) is None:
        raise ArgumentError(f"expected a PyTorch, NumPy or CuPy array, not {type(array).__name__}")
    return found
