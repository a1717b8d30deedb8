"""A call's arguments: which are arrays, which are run-time numbers, and which are constants of the trace."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import Any

from postlude._arrays import Framework, find_framework, is_instance
from postlude._arrays.framework import dtype_name
from postlude._errors import ArgumentError

# Where an argument stands in a call: its position or keyword, then its place within any tuples or lists.
Slot = Hashable

_INT64 = range(-(2**63), 2**63)


@dataclasses.dataclass(frozen=True)
class Missing:
    dtype: str
    default: float


def missing(dtype: Any, default: float = 0) -> Missing:
    """Stands for a null tensor argument, and reads as `default`."""
    return Missing(dtype_name(dtype), float(default))


@dataclasses.dataclass
class Leaf:
    """An array or a run-time number. `dtype` is a number's own, if it is not weakly typed."""

    slot: Slot
    value: Any
    is_array: bool
    dtype: str | None = None


class Call:
    """Walks a call's arguments once, for the key that picks its kernels and the words that they are run with."""

    __slots__ = ("constant_slots", "framework", "key", "leaves", "like", "words")

    def __init__(self, framework: Framework, constant_slots: Set[Slot], like: Any, keeps_leaves: bool) -> None:
        self.framework = framework
        self.constant_slots = constant_slots
        self.like = like
        self.key: list[object] = []
        self.words: list[int | float] = []
        self.leaves: list[Leaf] | None = [] if keeps_leaves else None

    def add_array(self, slot: Slot, array: Any) -> None:
        if find_framework(array) is not self.framework:
            kind = f"{type(array).__module__}.{type(array).__name__}"
            raise ArgumentError(f"a is a {self.framework.name} array, so {slot} must be one too, and it is a {kind}")
        layout, address = self.framework.describe(array)
        self.key.append(layout)
        self.words.append(address)
        if self.leaves is not None:
            self.leaves.append(Leaf(slot, array, True))

    def add(self, slot: Slot, value: Any) -> None:
        kind = type(value)
        if kind is float or (kind is int and value in _INT64):
            self._add_number(slot, value, None)
        elif (framework := find_framework(value)) is not None:
            # A 0-d array on the host can join a call on a GPU, as it can an operation there.
            if not value.ndim and framework.gpu(value) is None and self.framework.gpu(self.like) is not None:
                framework.check(value, f"argument {slot}", False)
                self._add_number(slot, value, dtype_name(value.dtype))
            else:
                self.add_array(slot if framework is self.framework else f"argument {slot}", value)
        elif kind is tuple or kind is list:
            self.key.append((kind, len(value)))
            for index, item in enumerate(value):
                self.add((slot, index), item)
        elif is_instance(value, "numpy", "generic") and value.dtype.kind not in "bSU":
            self._add_number(slot, value, dtype_name(value.dtype) if self.framework.name != "PyTorch" else None)
        else:
            self.key.append(constant_key(value))

    def _add_number(self, slot: Slot, value: Any, dtype: str | None) -> None:
        number = value if type(value) in (int, float) else value.item()
        if slot in self.constant_slots:
            self.key.append((dtype, constant_key(number)))
            return
        self.key.append((dtype, type(number)))
        self.words.append(number)
        if self.leaves is not None:
            self.leaves.append(Leaf(slot, value, False, dtype))


class _ByIdentity:
    """Holds its object, so that the id is not used again while the key lives."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def constant_key(value: Any) -> object:
    """Equal only for values that trace alike: 1, 1.0 and True all differ, as do the two zeros."""
    if isinstance(value, float):
        return type(value), value.hex()
    if isinstance(value, tuple | list):
        return type(value), *map(constant_key, value)
    if isinstance(value, dict):
        return type(value), *map(constant_key, value.items())
    if type(value).__hash__ is None or find_framework(value) is not None:
        return _ByIdentity(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value


def slots_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Slot, Any]]:
    yield from enumerate(args)
    yield from kwargs.items()


def substituted(slot: Slot, value: Any, replace: Callable[[Slot, Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(substituted((slot, i), item, replace) for i, item in enumerate(value))
    return replace(slot, value)


class Parameters:
    """The function's parameter names, for reports and errors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except (TypeError, ValueError):
            self._signature = None
        parameters = self._signature.parameters.values() if self._signature else ()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.accumulator = self._positional[0] if self._positional else "accum"

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            if self._signature:
                self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"the epilogue's parameters are {self._signature}, the first being a @ b: {error}"
            ) from None

    def name(self, slot: Slot) -> str:
        if isinstance(slot, tuple):
            return f"{self.name(slot[0])}[{slot[1]}]"
        if isinstance(slot, int):
            return self._positional[slot + 1] if slot + 1 < len(self._positional) else f"argument {slot}"
        return str(slot)
