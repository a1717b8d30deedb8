"""The error classes, which the C++ library raises too."""

from postlude._core import ArgumentError, Error, TargetError, UnsupportedError

__all__ = ["ArgumentError", "Error", "ObservedError", "OperandError", "TargetError", "UnsupportedError"]

Error.__doc__ = "The base of every error that a caller can cause."
UnsupportedError.__doc__ = "The function does something that Postlude cannot compile."
ArgumentError.__doc__ = "A call's arguments are wrong."
TargetError.__doc__ = "A compiler, driver or device is missing or has failed."
for _error in (Error, UnsupportedError, ArgumentError, TargetError):
    _error.__module__ = "postlude"


class ObservedError(UnsupportedError):
    """A tracer, transform or mode would miss a fused kernel. A call then runs the function's plain operations."""


class OperandError(ArgumentError, RuntimeError, ValueError):
    """An operation in the function refused its operands, as when their shapes do not fit.

    PyTorch and NumPy raise these built-in errors for the same faults, so a handler written for them still works.
    """
