"""Sizes that vary, as PyTorch takes them. Its own code sees a `SymInt`, and the function sees what acts as an int."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._trace.sizes import Size, is_size, plain


class _Node:
    """What a `SymInt`, a `SymFloat` or a `SymBool` holds. Only integers stay formulas: a comparison leaves its guard at
    once, and a float fixes the sizes that it is made from."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return not self.is_float() and not self.is_bool()

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_constant(self) -> bool:
        return not is_size(self.value) and not self.is_float()  # PyTorch has no way to read a constant float

    def is_symbolic(self) -> bool:
        return is_size(self.value)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def nested_int(self) -> None:
        return None

    def str(self) -> Any:
        return repr(self.value)

    _graph_repr = str

    def _plain(self, *_: Any) -> Any:
        return plain(self.value)

    int_ = bool_ = guard_int = guard_float = guard_bool = _plain
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = _plain

    def expect_size(self, *_: Any) -> bool:
        return bool(self.value >= 0)

    def _wrap(self, value: Any) -> "_Node":
        return _Node(value)

    wrap_int = wrap_float = wrap_bool = _wrap

    def is_contiguous(self, sizes: Sequence["_Node"], strides: Sequence["_Node"]) -> "_Node":
        return _Node(any(x.value == 0 for x in sizes) or _is_dense(sizes, strides, reversed(range(len(sizes)))))

    def is_channels_last_contiguous_2d(self, sizes: Sequence["_Node"], strides: Sequence["_Node"]) -> "_Node":
        return _Node(len(sizes) > 3 and _is_dense(sizes, strides, [1, *range(len(sizes) - 1, 1, -1), 0]))

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d

    def is_non_overlapping_and_dense(self, sizes: Sequence["_Node"], strides: Sequence["_Node"]) -> "_Node":
        return _Node(_is_dense(sizes, strides, sorted(range(len(sizes)), key=lambda dim: strides[dim].value)))


def _is_dense(sizes: Sequence[_Node], strides: Sequence[_Node], innermost_first: Any) -> bool:
    span = 1
    for dim in innermost_first:
        if sizes[dim].value != 1 and strides[dim].value != span:
            return False
        span *= sizes[dim].value
    return True


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*map(plain, values))


def _on_sizes(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: (function if isinstance(x, int) and isinstance(y, int) else _on_numbers(otherwise))(x, y)


def _define(name: str, function: Callable[..., Any]) -> None:
    setattr(_Node, name, lambda *nodes: _Node(function(*(node.value for node in nodes))))


for _name in ("add", "sub", "mul", "mod", "floordiv", "eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _on_sizes(getattr(operator, _name), getattr(operator, _name)))
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int_floordiv": operator.floordiv,
    "neg": operator.neg,
    "abs": abs,
    "clone": lambda x: x,
    "sym_min": _on_sizes(_core.size_min, min),
    "sym_max": _on_sizes(_core.size_max, max),
    "sym_not": operator.not_,
    "sym_ite": lambda condition, x, y: x if condition else y,
    **dict.fromkeys(("sym_and", "and_"), operator.and_),
    **dict.fromkeys(("sym_or", "or_"), operator.or_),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), _on_numbers(operator.truediv)),
    **dict.fromkeys(("pow", "float_pow", "pow_by_natural"), _on_numbers(operator.pow)),
    "sym_float": float,
    "floor": math.floor,
    "ceil": math.ceil,
}
for _name, _function in _FUNCTIONS.items():
    _define(_name, _function)


class _TorchSize(Size, torch.SymInt):  # type: ignore[misc]
    """PyTorch takes a `SymInt` wherever it takes an int, and leaves it unread until a mode has had the call."""

    @property
    def node(self) -> _Node:  # type: ignore[override]
        return _Node(Size(self._formula))

    def retire(self) -> None:
        """With no mode to take the call, PyTorch would read a placeholder for a `SymInt`."""
        vars(object)["__class__"].__set__(self, Size)


_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _converted(x: Any, change: Callable[[Any], Any]) -> Any:
    """Keeps each container that holds no size as the very object that it is."""
    kind = type(x)
    if kind in (tuple, list, torch.Size):
        items = [_converted(item, change) for item in x]
        return x if all(map(operator.is_, items, x)) else kind(items)
    if kind is dict:
        return {name: _converted(item, change) for name, item in x.items()}
    if kind is slice:
        return slice(*_converted((x.start, x.stop, x.step), change))
    if kind in _SYMBOLIC:
        return change(x.node.value) if type(x.node) is _Node else x
    return change(x) if is_size(x) else x


def for_torch(x: Any) -> Any:
    def as_symbol(size: Any) -> Any:
        return torch.SymInt(_Node(Size(size._formula))) if is_size(size) and size._formula.is_live else plain(size)

    return _converted(x, as_symbol)


def for_tracer(x: Any) -> Any:
    return _converted(x, lambda size: size)


def for_function(x: Any) -> Any:
    return _converted(x, lambda size: _TorchSize(size._formula) if is_size(size) else size)


def as_constants(x: Any) -> Any:
    return _converted(x, plain)
