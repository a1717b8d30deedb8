"""Follows M through a Python function, to tell whether an export of it holds at any M.

Traces at a few values of M cannot show a branch on it, or a remainder of it. So the function runs once more, with each
size that depends on M as a `Size`. One may be added, multiplied and handed to an operation on arrays, all of which the
graph shows. Any other use is noted.
"""

import builtins
import contextlib
import contextvars
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_len = len
_current: contextvars.ContextVar["SizeTracker | None"] = contextvars.ContextVar("current", default=None)
_active: list["SizeTracker"] = []  # in all threads


class SizeTracker:
    def __init__(self, m: int, at_other_m: Sequence[int] | None = None) -> None:
        """`at_other_m` is the `sizes` of a run at another M. Without it, no size is followed. `m` should be a prime."""
        self.m = m
        self.sizes: list[int] = []  # each that the function has been given, in order
        self.hidden_use = ""
        self.size_class = Size
        self._at_other_m = at_other_m

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        # The builtin `len` turns any result into a plain int, so for this one run it is replaced.
        token = _current.set(self)
        _active.append(self)
        builtins.len = _tracked_len
        try:
            yield
        finally:
            _current.reset(token)
            _active.remove(self)
            if not _active:
                builtins.len = _len

    def track(self, result: Any) -> Any:
        """What the function gets for a result that may be a size or a shape."""
        if isinstance(result, tuple) and all(type(size) is int for size in result):
            sizes = Shape(map(self.track, result))
            return sizes if any(isinstance(size, Size) for size in sizes) else result
        if type(result) is not int:
            return result
        self.sizes.append(result)
        others, place = self._at_other_m, _len(self.sizes) - 1
        return result if others is None or others[place] == result else self.size_class(result, self)


class Size:
    def __init__(self, value: Any, tracker: SizeTracker) -> None:
        self.value = value
        self.tracker = tracker

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        self.note(name)
        return found

    def note(self, use: str) -> None:
        self.tracker.hidden_use = self.tracker.hidden_use or f"it branches on M, or derives a number from M by {use}"


class Shape(tuple[Any, ...]):
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Shape(found) if type(key) is slice else found

    def numel(self) -> Any:
        return math.prod(self)


def tracked(result: Any) -> Any:
    """For a stand-in's method to return. Postlude's own calls of that method get plain numbers."""
    tracker = _current.get()
    if tracker is None:
        return result
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return result if caller != __name__ and caller.startswith(("postlude.", "numpy.")) else tracker.track(result)


def plain(x: Any) -> Any:
    """With a number in the place of each `Size`."""
    kind = type(x)
    if kind in (tuple, list, Shape):
        return (list if kind is list else tuple)(map(plain, x))
    if kind is dict:
        return {name: plain(item) for name, item in x.items()}
    if kind is slice:
        return slice(*plain((x.start, x.stop, x.step)))
    return x.value if issubclass(kind, Size) else x


def _is_stand_in(x: Any) -> bool:
    return type(x).__module__.startswith("postlude._trace.") and not isinstance(x, Size | Shape)


def _tracked_len(x: Any, /) -> Any:
    is_tracked = _current.get() is not None and type(x).__name__ in ("TracedTensor", "TracedArray") and x.ndim
    return x.shape[0] if is_tracked and not sys._getframe(1).f_globals["__name__"].startswith("postlude.") else _len(x)


def _holds_at_any_m(name: str, left: Any, right: Any, m: int) -> bool:
    """Whether a result is a polynomial in M. Two polynomials that agree at a large prime are taken to be the same."""
    if name in ("eq", "ne", "le", "ge"):
        return isinstance(left, Size) and isinstance(right, Size) and left.value == right.value
    if name in ("floordiv", "mod", "truediv"):  # as in `x.numel() // x.shape[-1]`
        return bool(plain(left) % m == 0 and plain(left) % plain(right) == 0)
    return name in ("add", "sub", "mul")


def _define_binary(name: str, reflected: bool) -> None:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def operate(self: Size, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        result = function(plain(left), plain(right))
        if _is_stand_in(other) or other is None:
            return result
        if type(plain(other)) not in (int, float) or not _holds_at_any_m(name, left, right, self.tracker.m):
            self.note(f"`{name}`")
            return result
        is_constant = name not in ("add", "sub", "mul") and (result == 0 or result % self.tracker.m != 0)
        return result if is_constant else type(self)(result, self.tracker)

    setattr(Size, f"__r{name}__" if reflected else f"__{name}__", operate)


def _define_conversion(name: str, convert: Callable[..., Any]) -> None:
    def converted(self: Size, *args: Any) -> Any:
        self.note(f"`{name}`")
        return convert(self.value, *args)

    setattr(Size, f"__{name}__", converted)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _define_binary(_name, False)
    _define_binary(_name, True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define_binary(_name, False)
for _convert in (bool, int, float, operator.index, hash, str, format, abs, round):
    _define_conversion(_convert.__name__, _convert)
