"""The forms of `b` beyond one plain matrix, and the arguments that go with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from postlude._errors import ArgumentError


class Grouped(NamedTuple):
    b: Any
    ends: Any


class PerGroup(NamedTuple):
    values: Any


def grouped(b: Any, ends: Any) -> Grouped:
    """A `b` for a mixture of experts: rows `ends[g - 1]:ends[g]` of `a` meet `b[g]`.

    `b` is (G, K, N), or a tuple of such. `ends` is int32 and stays on the device. It is clamped to rise and to stay
    within M, and rows past the last end see a zero product.
    """
    if ends is None:
        raise ArgumentError("ends is None; it needs an int32 array with an element for each group")
    return Grouped(b, ends)


def per_group(x: Any) -> PerGroup:
    """An argument of a grouped product that reaches the epilogue as `x[g]` for each row."""
    return PerGroup(x)


def parts_of(b: Any) -> tuple[Sequence[Any], Any]:
    """The matrices that lie side by side, and the groups' ends or None."""
    b, ends = b if type(b) is Grouped else (b, None)
    if type(b) is not tuple:
        return (b,), ends
    if not b:
        raise ArgumentError("b is an empty tuple; it needs at least one matrix")
    return b, ends


def from_parts(matrices: Sequence[Any], ends: Any) -> Any:
    b = matrices[0] if len(matrices) == 1 else tuple(matrices)
    return b if ends is None else Grouped(b, ends)
