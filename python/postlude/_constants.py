"""Keys for the values that a trace takes as they are."""

import functools
import sys
import types
from typing import Any

_PLAIN = frozenset({bool, int, str, type, types.NoneType, types.FunctionType, types.BuiltinFunctionType})
_VALUES = frozenset({bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, types.CodeType})
_VALUE_CLASSES = {
    "torch": ("dtype", "device", "layout", "memory_format", "Size"),
    "numpy": ("dtype", "number", "bool_", "character"),
    "ml_dtypes": ("bfloat16", "float8_e4m3fn", "float8_e5m2"),
    "datetime": ("date", "time", "timedelta"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "re": ("Pattern",),
}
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


def is_value(value: Any) -> bool:
    """Whether it can never change, and holds nothing that can. Its `constant_key` then says all there is to it."""
    kind: type = type(value)
    if kind is tuple:
        return all(map(is_value, value))
    if kind is slice:
        return is_value((value.start, value.stop, value.step))
    return kind in _VALUES or _is_value_class(kind)


@functools.lru_cache(maxsize=256)
def _is_value_class(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return any(issubclass(kind, getattr(sys.modules[package], name)) for name in _VALUE_CLASSES.get(package, ()))


def constant_key(value: Any, depth: int = 0) -> object:
    """Equal only for values that trace alike: 1, 1.0 and True all differ, as do the two zeros."""
    kind: type = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if kind is complex:
        return kind, repr(value)
    if _is_value_class(kind):
        return kind, value.tobytes() if hasattr(kind, "tobytes") else value  # NumPy's scalars have two zeros too
    if isinstance(value, slice):
        return kind, constant_key((value.start, value.stop, value.step))
    if isinstance(value, tuple | list | dict):
        if depth == _DEEPEST:
            return _ByIdentity(value)
        return kind, *[constant_key(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
    if hasattr(kind, "__dlpack__"):  # an array, whose == compares elements
        return _ByIdentity(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return kind, value
