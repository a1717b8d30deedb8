"""NumPy's other spellings of a product, in terms of matmul."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from postlude._errors import ArgumentError, UnsupportedError

Labelled = tuple[Any, list[Hashable]]  # an array, with a label for each dimension


def _as_array(x: Any) -> Any:
    """These functions make an array of a list or a number, so that a number's dtype counts in full."""
    return x if hasattr(x, "traced") else np.asarray(x)


def _arranged(x: Labelled, *groups: Sequence[Hashable]) -> Any:
    """The first group's dimensions, and then one dimension for each other group."""
    array, labels = x
    extents = dict(zip(labels, array.shape, strict=True))
    shape = [*(extents[label] for label in groups[0]), *(math.prod(extents[x] for x in group) for group in groups[1:])]
    return array.transpose([labels.index(label) for group in groups for label in group]).reshape(shape)


def _summed(x: Labelled, unwanted: Callable[[Hashable], bool]) -> Labelled:
    array, labels = x
    axes = tuple(axis for axis, label in enumerate(labels) if unwanted(label))
    return array.sum(axes, dtype=array.dtype) if axes else array, [label for label in labels if not unwanted(label)]


def _contracted(x: Labelled, y: Labelled, kept: Sequence[Hashable]) -> Labelled:
    """Multiplies, and sums over the labels that the two share and that are not `kept`."""
    shared = [label for label in x[1] if label in y[1]]
    batch, summed = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (x, y))
    a, b = _arranged(x, batch, rows, summed), _arranged(y, batch, summed, columns)
    product = a @ b if summed else a * b
    extents = dict(zip(x[1] + y[1], x[0].shape + y[0].shape, strict=True))
    return product.reshape([*product.shape[:-2], *(extents[label] for label in rows + columns)]), batch + rows + columns


def _labels(term: str, rank: int) -> list[Hashable]:
    """The dimensions that an ellipsis stands for are numbered from the last."""
    before, ellipsis, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not ellipsis) or not all(map(str.isalpha, before + after)):
        raise ArgumentError(f"einsum's subscripts {term!r} do not fit an array of {rank} dimensions")
    if len(set(before + after)) < len(before + after):
        raise UnsupportedError(f"einsum's {term!r} takes a diagonal, which is no product; use a mask and a sum")
    return [*before, *range(-spare, 0), *after]


def _einsum(subscripts: Any, *arrays: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedError("einsum with lists of subscripts is not supported; give a string")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(given.split(",")) != len(arrays):
        raise ArgumentError(f"einsum's {subscripts!r} does not have a term for each of its {len(arrays)} arrays")
    arrays = tuple(map(_as_array, arrays))
    dtype = np.result_type(*arrays)
    terms = [
        (x.astype(dtype, copy=False), _labels(term, x.ndim)) for x, term in zip(arrays, given.split(","), strict=True)
    ]
    counts = collections.Counter(label for _, labels in terms for label in labels)
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    output = _labels(wanted, len(wanted.replace("...", "")) + sum(isinstance(label, int) for label in counts))
    if unknown := [label for label in output if label not in counts]:
        raise ArgumentError(f"einsum's {subscripts!r} has {unknown[0]} in its result alone")
    result, *others = (_summed(term, lambda label: counts[label] == 1 and label not in output) for term in terms)
    while others:
        result = _contracted(result, others.pop(0), [*output, *(label for _, labels in others for label in labels)])
    return _arranged(result, output)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _as_array(a), _as_array(b)
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, Integral) else axes
    of_a, of_b = ([int(axis) for axis in np.atleast_1d(side)] for side in pairs)
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ArgumentError(f"cannot sum axes {of_a} of {a.shape} against axes {of_b} of {b.shape}")
    labels: list[Hashable] = [a.ndim + axis for axis in range(b.ndim)]
    for own, other in zip(of_a, of_b, strict=True):
        labels[other] = own % a.ndim
    return _contracted((a, list(range(a.ndim))), (b, labels), ())[0]


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return _as_array(a) * _as_array(b)
    return a @ b if np.ndim(b) <= 2 else _tensordot(a, b, (-1, -2))


PRODUCTS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else _dot(a, b),
    "vdot": lambda a, b: np.reshape(a, -1) @ np.reshape(b, -1),
    "vecdot": lambda a, b: np.add.reduce(a * b, -1, dtype=np.result_type(a, b)),
    "matvec": lambda a, b: (a @ b[..., None])[..., 0],
    "vecmat": lambda a, b: (a[..., None, :] @ b)[..., 0, :],
}
