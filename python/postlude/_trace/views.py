"""Views and in-place updates, over a graph whose values never change.

A view is a path of layout steps from some storage. Reading follows the path; writing retraces it backwards and leaves
the storage with a new value, which every other view of it then sees.
"""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.sizes import is_size


def resolve_dim(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise ArgumentError(f"dimension {dim} is out of range for rank {rank}")
    return dim % max(rank, 1)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return strides


@dataclasses.dataclass(frozen=True)
class Span:
    """Positions along a dimension. A `range` cannot hold sizes that vary."""

    start: int
    count: int
    step: int = 1

    @staticmethod
    def between(start: int, stop: int) -> "Span":
        return Span(start, max(stop - start, 0))

    @staticmethod
    def of_slice(key: slice, extent: int) -> "Span":
        step = 1 if key.step is None else operator.index(key.step)
        if step == 0:
            raise ValueError("slice step cannot be zero")
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def resolved(bound: Any, default: int) -> int:
            if bound is None:
                return default
            bound = as_size(bound)
            return min(max(bound + extent if bound < 0 else bound, low), high)  # type: ignore[no-any-return]

        start = resolved(key.start, low if step > 0 else high)
        distance = (resolved(key.stop, high if step > 0 else low) - start) * (1 if step > 0 else -1)
        return Span(start, (distance - 1) // abs(step) + 1 if distance > 0 else 0, step)

    @property
    def last(self) -> int:
        return self.start + (self.count - 1) * self.step

    def reversed(self) -> "Span":
        return Span(self.last, self.count, -self.step)


def as_size(x: Any) -> int:
    return x if is_size(x) else operator.index(x)  # type: ignore[no-any-return]


def take(x: Value, dim: int, positions: Span) -> Value:
    if not positions.count:
        return _core.slice(x, dim, 0, 0, 1)
    stop = positions.last + (1 if positions.step > 0 else -1)
    return _core.slice(x, dim, positions.start, stop if stop >= 0 else -x.shape[dim] - 1, positions.step)


def flip(x: Value, dim: int) -> Value:
    return take(x, dim, Span(0, x.shape[resolve_dim(dim, len(x.shape))]).reversed())


def _put(whole: Value, dim: int, positions: Span, part: Value) -> Value:
    """`whole` with `part` at `positions`, written as concatenations so that it stays free of indexing."""
    if positions.step < 0:
        return _put(whole, dim, positions.reversed(), flip(part, dim))
    if not positions.count:
        return whole
    shape, count = whole.shape, positions.count
    step = positions.step if count > 1 else 1
    offset = positions.start % step
    start = positions.start - offset
    stop = start + step * count

    def shaped(*middle: int) -> list[int]:
        return [*shape[:dim], *middle, *shape[dim + 1 :]]

    if step > 1:
        overhang = _core.full(shaped(max(stop - shape[dim], 0)), 0, whole.dtype)
        rows = _core.reshape(
            take(_core.cat([whole, overhang], dim), dim, Span(start, step * count)), shaped(count, step)
        )
        rows = _put(rows, dim + 1, Span(offset, 1), _core.reshape(part, shaped(count, 1)))
        part = take(_core.reshape(rows, shaped(step * count)), dim, Span(0, min(stop, shape[dim]) - start))
    return _core.cat([take(whole, dim, Span(0, start)), part, take(whole, dim, Span.between(stop, shape[dim]))], dim)


def _reshaped_strides(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> list[int] | None:
    """None if the reshape has to copy."""
    if 0 in shape:
        return contiguous_strides(target)
    runs: list[list[int]] = []  # [extent, stride] of dimensions that are walked as one, innermost first
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= extent
        elif extent > 1:
            runs.append([extent, stride])
    result: list[int] = []
    left, stride = 1, 1
    for extent in reversed(target):
        if left == 1 and extent > 1:
            left, stride = runs.pop(0)
        if left % extent:
            return None
        result.insert(0, stride)
        left, stride = left // extent, stride * extent
    return result


@dataclasses.dataclass(frozen=True)
class _Step:
    forward: Callable[[Value], Value]
    backward: Callable[[Value, Value], Value]  # the parent, with the new child in place


@dataclasses.dataclass
class _Storage:
    """Detached views share values but not gradients, so each has a history of its own. A value carries only one."""

    value: Value
    history: object  # the value's
    earlier: dict[object, Value] = dataclasses.field(default_factory=dict)  # the last value of each other history
    recorded: set[object] = dataclasses.field(default_factory=set)  # the histories that a write has added to
    on_lost_history: Callable[[Value], None] = lambda _: None

    def seen_from(self, history: object) -> Value:
        if history is self.history:
            return self.value
        if history in self.earlier:
            self.on_lost_history(self.earlier[history])
        return self.value.detach()

    def replace(self, value: Value, history: object) -> None:
        self.earlier[self.history] = self.value
        self.value, self.history = value, history


class View:
    def __init__(self, value: Value, strides: Sequence[int] | None = None) -> None:
        """A view of all of some fresh storage."""
        self.shape: tuple[int, ...] = tuple(value.shape)
        self.dtype: str = value.dtype
        self.strides = tuple(contiguous_strides(self.shape) if strides is None else strides)
        self._history = object()
        self._storage = _Storage(value, self._history)
        self._path: tuple[_Step, ...] = ()
        self._seen = value, value  # the storage as last read, and what this view made of it

    @staticmethod
    def laid_out_like(value: Value, operands: Iterable["View"]) -> "View":
        """Fresh storage, ordered as the first operand of its shape is. That decides whether a reshape copies."""
        shape = tuple(value.shape)
        # Ranks come first, since comparing the extents of unlike shapes could leave a guard that nothing needs.
        like = next(
            (x.strides for x in operands if len(x.shape) == len(shape) and x.shape == shape and all(x.strides)), None
        )
        if like is None:
            return View(value)
        order = sorted(range(len(shape)), key=lambda dim: -abs(like[dim]))
        dense = contiguous_strides([shape[dim] for dim in order])
        return View(value, [dense[order.index(dim)] for dim in range(len(shape))])

    @property
    def is_contiguous(self) -> bool:
        dense = tuple(contiguous_strides(self.shape))
        return self.strides == dense or all(
            n == 1 or x == y for n, x, y in zip(self.shape, self.strides, dense, strict=True)
        )

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes any write from now on."""
        storage = self._storage
        saved = dataclasses.replace(storage, earlier=dict(storage.earlier), recorded=set(storage.recorded))
        return lambda: vars(storage).update(vars(saved))

    def shares_storage(self, other: "View") -> bool:
        return self._storage is other._storage

    def read(self) -> Value:
        if self._seen[0] is not self._storage.value:
            self._seen = self._storage.value, self._along_path()[-1]
        return self._seen[1]

    @property
    def is_written(self) -> bool:
        """Through any view of the same storage."""
        return bool(self._storage.earlier)

    @property
    def has_new_history(self) -> bool:
        """Whether autograd would have recorded one of the writes, for this view."""
        return self._history in self._storage.recorded

    def contents(self) -> Value:
        """What all of the storage now holds, whichever view wrote it."""
        return self._storage.value

    def write(self, value: Value, is_recorded: bool = True) -> None:
        """`value` is broadcast, and takes this view's dtype without being rounded."""
        if is_recorded:
            self._storage.recorded.add(self._history)
        value = _core.expand(value.relabel(self.dtype), self.shape)
        for step, parent in reversed(list(zip(self._path, self._along_path(), strict=False))):
            value = step.backward(parent, value)
        self._storage.replace(value, self._history)

    def reshape(self, shape: Sequence[int]) -> "View":
        """A copy, if no strides can give the new shape."""
        value = _core.reshape(self.read(), shape)
        strides = _reshaped_strides(self.shape, self.strides, value.shape)
        if strides is None:
            return View(value)
        step = _Step(lambda x: _core.reshape(x, shape), lambda parent, new: _core.reshape(new, parent.shape))
        return self._then(step, strides, value)

    def bitcast(self, dtype: str) -> "View":
        value = self.read().view(dtype)
        strides = list(self.strides)
        if self.shape[-1:] != tuple(value.shape[-1:]):
            if strides[-1] != 1 and self.shape[-1] > 1:
                raise ArgumentError(f"to view {self.dtype} as {dtype}, the last dimension must be contiguous")
            strides = [stride * value.shape[-1] // self.shape[-1] for stride in strides[:-1]] + [1]
        return self._then(_Step(lambda x: x.view(dtype), lambda parent, new: new.view(parent.dtype)), strides, value)

    def detach(self, on_lost_history: Callable[[Value], None] | None = None) -> "View":
        """When one view is read after a write through the other, the callback gets the value whose gradient is lost."""
        view = copy.copy(self)
        view._history, view._seen = object(), (self._storage.value, self.read().detach())
        self._storage.on_lost_history = on_lost_history or self._storage.on_lost_history
        return view

    def permute(self, dims: Sequence[int]) -> "View":
        value = _core.permute(self.read(), dims)
        order = [dim % len(dims) for dim in dims]
        inverse = sorted(range(len(order)), key=order.__getitem__)
        step = _Step(lambda x: _core.permute(x, order), lambda _, new: _core.permute(new, inverse))
        return self._then(step, [self.strides[dim] for dim in order], value)

    def transpose(self, first: int, second: int) -> "View":
        rank = len(self.shape)
        first, second = resolve_dim(first, rank), resolve_dim(second, rank)
        return self.permute([{first: second, second: first}.get(dim, dim) for dim in range(rank)])

    def slice(self, dim: int, key: slice) -> "View":
        dim = resolve_dim(dim, len(self.shape))
        positions = Span.of_slice(key, self.shape[dim])
        step = _Step(lambda x: take(x, dim, positions), lambda parent, new: _put(parent, dim, positions, new))
        strides = [stride * (positions.step if d == dim else 1) for d, stride in enumerate(self.strides)]
        return self._then(step, strides, step.forward(self.read()))

    def select(self, dim: int, index: int) -> "View":
        extent = self.shape[resolve_dim(dim, len(self.shape))]
        if not -extent <= index < extent:
            raise ArgumentError(f"index {index} is out of range for an extent of {extent}")
        position = index + extent if index < 0 else index
        return self.slice(dim, slice(position, position + 1)).squeeze([dim])

    def without_dim(self, dim: int, read: Callable[[Value], Value], put: Callable[[Value, Value], Value]) -> "View":
        """As `select`, where the caller says how to `read` the slice from the whole and `put` a new one back."""
        return self._then(_Step(read, put), self.strides[:dim] + self.strides[dim + 1 :], read(self.read()))

    def split(self, dim: int, extents: Sequence[int]) -> list["View"]:
        if sum(extents) != self.shape[resolve_dim(dim, len(self.shape))] or min(extents, default=0) < 0:
            raise ArgumentError(f"cannot split dimension {dim} of {self.shape} into {tuple(extents)}")
        return [self.slice(dim, slice(sum(extents[:i]), sum(extents[: i + 1]))) for i in range(len(extents))]

    def squeeze(self, dims: Sequence[int] | None = None) -> "View":
        chosen = range(len(self.shape)) if dims is None else [resolve_dim(dim, len(self.shape)) for dim in dims]
        return self.reshape([extent for dim, extent in enumerate(self.shape) if extent != 1 or dim not in chosen])

    def unsqueeze(self, dim: int) -> "View":
        dim = resolve_dim(dim, len(self.shape) + 1)
        return self.reshape([*self.shape[:dim], 1, *self.shape[dim:]])

    def expand(self, shape: Sequence[int]) -> "View":
        value = _core.expand(self.read(), shape)

        def backward(parent: Value, new: Value) -> Value:
            if math.prod(parent.shape) != math.prod(new.shape):
                raise UnsupportedError("an expanded view cannot be written in place, as its elements share memory")
            return _core.reshape(new, parent.shape)

        added = len(shape) - len(self.shape)
        kept = zip(self.shape, value.shape[added:], self.strides, strict=True)
        strides = [0] * added + [stride if was == now else 0 for was, now, stride in kept]
        return self._then(_Step(lambda x: _core.expand(x, shape), backward), strides, value)

    def _along_path(self) -> list[Value]:
        values = [self._storage.seen_from(self._history)]
        for step in self._path:
            values.append(step.forward(values[-1]))
        return values

    def _then(self, step: _Step, strides: Sequence[int], value: Value) -> "View":
        view = View(value, strides)
        view._storage, view._history, view._path = self._storage, self._history, (*self._path, step)
        view._seen = self._storage.value, value
        return view
