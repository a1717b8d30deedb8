"""A Python number that stays a run-time value for as long as the function lets it."""

import contextvars
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from postlude import _core
from postlude._core import Value
from postlude._imported import is_instance
from postlude._trace import arithmetic, leftovers
from postlude._trace.refusals import note
from postlude._trace.sizes import Size, is_size, plain

_HIGHEST_POWER = 8
# How the trace that is under way makes a 0-d array from a value.
AS_ARRAY: contextvars.ContextVar[Callable[[Value], Any]] = contextvars.ContextVar("as_array")


class NeedsConstants(BaseException):
    """The function needs these arguments' own numbers. Not an Exception, so that little else handles it."""

    def __init__(self, slots: Iterable[Hashable]) -> None:
        self.slots = frozenset(slots)
        note(self)


class Number:
    """`example` is its value in the call being traced. `as_array` makes a 0-d array of the framework from a value."""

    __array_priority__ = 1000

    def __init__(
        self,
        value: Value,
        example: Any,
        slots: frozenset[Hashable],
        as_array: Callable[[Value], Any],
        term: Any = None,
        sizes: tuple[Size, ...] = (),
    ) -> None:
        """It is made from the arguments in `slots`, and from `sizes`. Without a `term`, it is its one argument."""
        self.term = arithmetic.Argument(*slots) if term is None else term
        self.value = value
        self.example = example
        self.slots = slots
        self.as_array = as_array
        self.sizes = sizes
        leftovers.note(self)

    @staticmethod
    def of_size(size: Size) -> "Number":
        return Number(Value(size), size.example, frozenset(), AS_ARRAY.get(), size.example, (size,))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(alpha, float)` takes the branch that it would for the number itself."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(name)
        return getattr(known(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only so that PyTorch accepts a number as an argument: the tracer's mode takes the call first."""
        return NotImplemented

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(known(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """An array among the inputs takes the call; with numbers alone, NumPy needs their values."""
        if not any(hasattr(type(x), "__array_function__") for x in inputs):
            return getattr(ufunc, method)(*map(known, inputs), **kwargs)
        return self.as_array(self.value).__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.example), (known(self),)

    def __pos__(self) -> "Number":
        return self

    def __neg__(self) -> Any:
        return operator.mul(self, -1) if isinstance(self.example, float) else operator.sub(0, self)

    def __abs__(self) -> Any:
        return _computed("abs", abs, [self]) if self.value.weak and is_live(self) else abs(known(self))


def known(x: Any) -> Any:
    """The plain number. One that is made of sizes alone fixes those, and any other needs another trace."""
    if not is_number(x):
        return plain(x)
    if x.slots:
        raise NeedsConstants(x.slots)
    for size in x.sizes:
        plain(size)
    return x.example


def within(x: Any, least: int, most: int) -> Any:
    """An integer as it is, for all the calls at which it is in this range, or else the plain number."""
    if is_size(x):
        return x if least <= x <= most else plain(x)
    if not is_number(x) or type(x.example) is not int:
        return x
    if x.sizes or not least <= x.example <= most:
        return known(x)
    arithmetic.require(x.term, f"{least} <= {{result}} <= {most}")
    return x


def is_live(number: Number) -> bool:
    """False for one that was made of sizes, and that the function has kept from an earlier trace."""
    return all(size._formula.is_live for size in number.sizes)


def is_number(x: Any) -> bool:
    return type(x) is Number


def numbers_in(x: Any) -> list[Number]:
    if type(x) in (tuple, list):
        return [number for item in x for number in numbers_in(item)]
    return [x] if is_number(x) else []


def _computed(operation: str, in_python: Callable[..., Any], operands: list[Any]) -> Any:
    """An operation joins the graph only if the kernel's 64 bits give what Python does."""
    numbers = [Number.of_size(x) if is_size(x) else x for x in operands]
    values, terms, examples = zip(
        *((x.value, x.term, x.example) if is_number(x) else (x, x, x) for x in numbers), strict=True
    )
    made_from = numbers_in(numbers)
    slots = frozenset().union(*(x.slots for x in made_from))
    sizes = tuple(size for x in made_from for size in x.sizes)
    if (computed := arithmetic.compute(in_python, terms, examples)) is None:
        return in_python(*map(known, operands))
    term, example = computed
    # Each call checks an operation with its own arguments, but with the sizes that it was traced at.
    if sizes and ((slots and term.condition) or not _suits_any_size(operation, operands)):
        for size in sizes:
            plain(size)
    return Number(
        _core.apply(operation, values), example, slots, made_from[0].as_array, term if slots else example, sizes
    )


def _suits_any_size(operation: str, operands: list[Any]) -> bool:
    """Whether Python would raise no error, and give a float, at any sizes for which this leaves guards."""
    x, y = operands[0], operands[-1]
    if operation == "div":
        return bool(y != 0) if is_size(y) else not (is_number(y) and y.sizes)
    return operation != "pow" or (is_size(x) and type(y) in (int, float) and abs(y) <= _HIGHEST_POWER and x > 0)


def _define(name: str, operation: str | None, reflected: bool) -> None:
    """Plain arithmetic joins the graph. Anything else that only Python can do exactly asks for the numbers."""
    method = f"__r{name}__" if reflected else f"__{name}__"
    in_python = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def operate(self: Number, other: Any) -> Any:
        if is_instance(other, "postlude._trace.numpy.array", "TracedArray"):
            return NotImplemented  # it takes the operation, and promotes a number as NumPy does
        if hasattr(type(other), "shape") and not isinstance(other, float) and is_live(self):
            return getattr(self.as_array(self.value), method)(other)
        operands = [other, self] if reflected else [self, other]
        kinds = {type(x.example if is_number(x) or is_size(x) else x) for x in operands}
        # Products and powers of integers soon outgrow 64 bits.
        is_inexact = operation in ("mul", "pow") and float not in kinds
        if operation is None or not kinds <= {int, float} or is_inexact or not all(map(is_live, numbers_in(operands))):
            if slots := [slot for number in numbers_in(operands) for slot in number.slots]:
                raise NeedsConstants(slots)
            return in_python(*map(known, operands))
        return _computed(operation, in_python, operands)

    setattr(Number, method, operate)


def _define_conversion(name: str, convert: Callable[..., Any]) -> None:
    setattr(Number, f"__{name}__", lambda self, *args: convert(known(self), *args))


_OPERATIONS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
for _name in (*_OPERATIONS, "floordiv", "mod", "divmod", "and", "or", "xor", "lshift", "rshift"):
    _define(_name, _OPERATIONS.get(_name), False)
    _define(_name, _OPERATIONS.get(_name), True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, None, False)
_CONVERSIONS: list[Callable[..., Any]] = [bool, int, float, complex, round, hash, str, repr, format]
_CONVERSIONS += [operator.index, operator.invert, math.trunc, math.floor, math.ceil]
for _convert in _CONVERSIONS:
    _define_conversion(_convert.__name__, _convert)

Size.as_real = staticmethod(lambda name, x, y: _computed(_OPERATIONS[name], getattr(operator, name), [x, y]))
