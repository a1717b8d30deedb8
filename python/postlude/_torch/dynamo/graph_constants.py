"""A Dynamo graph holds no objects, so a call's functions and classes cross it as places in a list.

`isinstance` is given tuples here, as PyTorch 2.9's Dynamo cannot trace a union of types.
"""

import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from postlude._arguments import items_of
from postlude._constants import constant_key

_MARK, _RECORD, _SIZE = "postlude.constant", "postlude.record", "postlude.size"
_LITERALS = (
    *(torch.Tensor, bool, int, float, complex, str, bytes, slice, range, enum.Enum, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def can_encode(value: Any) -> bool:
    """Dynamo traces this. To it a module, a method, a partial, a set or a mutable object is no constant."""
    if _is_record(value):
        return can_encode(_fields(value))
    if isinstance(value, (dict, tuple, list)):
        return all(can_encode(item) for item in (value.values() if isinstance(value, dict) else value))
    if callable(value):
        return isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type))
    return isinstance(value, _LITERALS) or type(value).__module__ == "numpy"  # whose scalars Dynamo makes tensors


def encoded(value: Any, keep: Callable[[Any], int], is_constant: bool = False) -> Any:
    """Dynamo traces this. Only plain containers hold run-time numbers; any other number is fixed in the graph.

    `keep` gives an object its place.
    """
    if isinstance(value, dict):
        return {name: encoded(item, keep, is_constant) for name, item in value.items()}
    if isinstance(value, torch.Size):  # which FX would make a tuple
        return _SIZE, [guard_scalar(extent) for extent in value]
    if isinstance(value, (tuple, list)):
        items = [encoded(item, keep, is_constant) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_record(value):
        return _RECORD, keep(type(value)), encoded(_fields(value), keep, True)
    if is_constant and type(value) in (bool, int, float):
        return guard_scalar(value)
    return (_MARK, keep(value)) if callable(value) else value


def decoded(value: Any, object_at: Callable[[int], Any]) -> Any:
    if isinstance(value, dict):
        return {name: decoded(item, object_at) for name, item in value.items()}
    if isinstance(value, list):
        return [decoded(item, object_at) for item in value]
    if items_of(value) is None:
        return value
    mark = value[0] if value and isinstance(value[0], str) else None
    if mark == _MARK:
        return object_at(value[1])
    if mark == _RECORD:
        return _record(object_at(value[1]), decoded(value[2], object_at))
    if mark == _SIZE:
        return torch.Size(value[1])
    return getattr(type(value), "_make", tuple)([decoded(item, object_at) for item in value])


def _is_record(value: Any) -> bool:
    """A frozen dataclass, such as a missing tensor."""
    if isinstance(value, (tuple, list, dict)) or callable(value):
        return False
    return _is_frozen(type(value))  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_frozen(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    """Dynamo shows no attribute but the fields. `__post_init__` makes the others again, unless it changes a field."""
    record = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(record, name, item)
    again = dataclasses.replace(record) if hasattr(kind, "__post_init__") else record
    return again if constant_key(_fields(again)) == constant_key(fields) else record
