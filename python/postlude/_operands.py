"""The forms of `b` beyond one plain matrix, and the arguments that go with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from postlude._errors import ArgumentError
from postlude._imported import is_instance


class Grouped(NamedTuple):
    b: Any
    ends: Any

    def __rmatmul__(self, a: Any) -> Any:
        matrices, ends = parts_of(self)
        # A tracer would otherwise take a single matrix to mean groups along K, as `torch._grouped_mm` does.
        if misfits := [tuple(b.shape) for b in matrices if b.ndim != 3 or b.shape[0] == 0]:
            raise ArgumentError(f"grouped takes b as (G, K, N), with at least one group, not {misfits[0]}")
        if is_instance(a, "torch", "Tensor"):
            from postlude._torch.products import product

            return product(a, matrices, ends)
        import numpy as np

        return np.concatenate([grouped_matmul(a, b, ends) for b in matrices], -1)


# This makes NumPy leave `a @ grouped(...)` to `__rmatmul__`.
Grouped.__array_ufunc__ = None  # type: ignore[attr-defined]


class PerGroup(NamedTuple):
    values: Any


def grouped(b: Any, ends: Any) -> Grouped:
    """A `b` for a mixture of experts: rows `ends[g - 1]:ends[g]` of `a` meet `b[g]`.

    `b` is (G, K, N), or a tuple of such. `ends` is int32 and stays on the device. It is clamped to rise and to stay
    within M, and rows past the last end see a zero product. Pass it to `fuse`'s function as `b`, or write
    `a @ grouped(b, ends)`.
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


def grouped_matmul(a: Any, b: Any, ends: Any) -> Any:
    """For NumPy's and CuPy's arrays, and for their stand-ins, whose tracer knows this function by its name."""
    import numpy as np

    if hasattr(a, "traced"):
        return a.__array_function__(grouped_matmul, (), (a, b, ends), {})
    pieces, start = [], 0
    for matrix, end in zip(b, ends.tolist(), strict=True):
        pieces.append(a[start : max(end, start)] @ matrix)
        start = max(end, start)
    return np.concatenate([*pieces, np.zeros_like(pieces[0], shape=(len(a[start:]), b.shape[-1]))])
