"""Keys for the values that a trace takes as they are."""

import types
from typing import Any

from postlude._arrays import find_framework

_PLAIN = frozenset({bool, int, str, type, types.NoneType, types.FunctionType, types.BuiltinFunctionType})
_DEEPEST = 8  # a container may hold itself


class _ByIdentity:
    """Holds its object, so that the id is not used again while the key lives."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def constant_key(value: Any, depth: int = 0) -> object:
    """Equal only for values that trace alike: 1, 1.0 and True all differ, as do the two zeros."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, slice):
        return kind, constant_key((value.start, value.stop, value.step))
    if isinstance(value, tuple | list | dict):
        if depth == _DEEPEST:
            return _ByIdentity(value)
        return kind, *[constant_key(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
    if find_framework(value) is not None:
        return _ByIdentity(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return kind, value
