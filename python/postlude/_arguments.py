"""A call's arguments: which are arrays, which are run-time numbers, and which are constants of the trace."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError
from postlude._operands import Grouped

# Where an argument stands in a call: its position or keyword, then its place within any tuples, lists or dicts.
Slot = Hashable


@dataclasses.dataclass(frozen=True)
class Missing:
    dtype: str
    default: float


def missing(dtype: Any, default: float = 0) -> Missing:
    """Stands for a null tensor argument, and reads as `default`."""
    if not hasattr(default, "__float__"):
        raise ArgumentError(f"the default of a missing tensor must be a number, not {type(default).__name__}")
    return Missing(dtype_name(dtype), float(default))


@dataclasses.dataclass
class Leaf:
    """An array or a run-time number. `dtype` is a number's own, if it is not weakly typed."""

    slot: Slot
    value: Any
    is_array: bool
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Attribute:
    """An attribute of the array in `slot`. Among a function's constant slots, it makes its value part of each key."""

    ABSENT: ClassVar[object] = object()
    IS_PARAMETER: ClassVar[str] = "_is_param"  # what `isinstance(x, nn.Parameter)` asks of a tensor subclass

    slot: Slot
    name: str

    def read(self, array: Any) -> Any:
        if self.name == self.IS_PARAMETER:
            return isinstance(array, sys.modules["torch"].nn.Parameter)
        return getattr(array, self.name, self.ABSENT)


@dataclasses.dataclass(frozen=True)
class SameArray:
    """Among a function's constant slots, it makes part of each key whether two arguments are one object."""

    first: Slot
    second: Slot

    def holds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return argument_at(self.first, args, kwargs) is argument_at(self.second, args, kwargs)


def argument_at(slot: Slot, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if the call has no such argument."""
    if isinstance(slot, tuple):
        return dict(items_of(argument_at(slot[0], args, kwargs)) or ()).get(slot[1])
    return kwargs.get(slot) if isinstance(slot, str) else dict(items_of(tuple(args)) or ()).get(slot)


def items_of(value: Any) -> Iterable[tuple[Hashable, Any]] | None:
    """The places and items of a container that may hold arrays and numbers. None for anything else."""
    kind = type(value)
    if kind is dict:
        return value.items()  # type: ignore[no-any-return]
    if kind is Grouped:
        return zip(value._fields, value, strict=True)
    is_named_tuple = isinstance(value, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))
    return enumerate(value) if kind is tuple or kind is list or is_named_tuple else None


def substituted(slot: Slot, value: Any, replace: Callable[[Slot, Any], Any], whole: type | None = None) -> Any:
    """Replaces what containers hold. One of the type `whole` is not opened."""
    if type(value) is whole or (items := items_of(value)) is None:
        return replace(slot, value)
    replaced = {place: substituted((slot, place), item, replace, whole) for place, item in items}
    kind = type(value)
    return replaced if kind is dict else getattr(kind, "_make", kind)(list(replaced.values()))
