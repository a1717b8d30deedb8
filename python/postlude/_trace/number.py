"""A Python number that stays a run-time value for as long as the function lets it."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

from postlude import _core
from postlude._core import Value
from postlude._imported import is_instance
from postlude._trace import arithmetic
from postlude._trace.refusals import note
from postlude._trace.sizes import plain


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
        term: arithmetic.Term | None = None,
    ) -> None:
        """Without a `term`, it is the argument in its one slot."""
        self.term = term or arithmetic.Argument(*slots)
        self.value = value
        self.example = example
        self.slots = slots
        self.as_array = as_array

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(alpha, float)` takes the branch that it would for the number itself."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(name)
        self._demand()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only so that PyTorch accepts a number as an argument: the tracer's mode takes the call first."""
        return NotImplemented

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """An array among the inputs takes the call; with numbers alone, NumPy needs their values."""
        if not any(hasattr(type(x), "__array_function__") for x in inputs):
            self._demand()
        return self.as_array(self.value).__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def _demand(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsConstants(self.slots)

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __round__ = __trunc__ = __floor__ = __ceil__ = _demand
    __hash__ = __str__ = __repr__ = __format__ = __array__ = __divmod__ = __rdivmod__ = __invert__ = _demand

    def __pos__(self) -> "Number":
        return self

    def __neg__(self) -> Any:
        return operator.mul(self, -1) if isinstance(self.example, float) else operator.sub(0, self)

    def __abs__(self) -> "Number":
        if not self.value.weak:
            self._demand()
        return _computed("abs", abs, [self], self.slots, self.as_array)


def is_number(x: Any) -> bool:
    return type(x) is Number


def numbers_in(x: Any) -> list[Number]:
    if type(x) in (tuple, list):
        return [number for item in x for number in numbers_in(item)]
    return [x] if is_number(x) else []


def _computed(
    operation: str,
    in_python: Callable[..., Any],
    operands: list[Any],
    slots: frozenset[Hashable],
    as_array: Callable[[Value], Any],
) -> Number:
    """An operation joins the graph only if the kernel's 64 bits give what Python does."""
    values, terms, examples = zip(
        *((x.value, x.term, x.example) if is_number(x) else (x, x, x) for x in operands), strict=True
    )
    if (computed := arithmetic.compute(in_python, terms, examples)) is None:
        raise NeedsConstants(slots)
    term, example = computed
    return Number(_core.apply(operation, values), example, slots, as_array, term)


def _define(name: str, operation: str | None, reflected: bool) -> None:
    """Plain arithmetic joins the graph. Anything else that only Python can do exactly asks for the numbers."""
    method = f"__r{name}__" if reflected else f"__{name}__"

    def operate(self: Number, other: Any) -> Any:
        other = plain(other)
        if is_instance(other, "postlude._trace.numpy.array", "TracedArray"):
            return NotImplemented  # it takes the operation, and promotes a number as NumPy does
        if not is_number(other) and hasattr(type(other), "shape") and not isinstance(other, float):
            return getattr(self.as_array(self.value), method)(other)
        slots = self.slots | other.slots if is_number(other) else self.slots
        kinds = {type(self.example), type(other.example if is_number(other) else other)}
        # Products and powers of integers soon outgrow 64 bits.
        if operation is None or not kinds <= {int, float} or (operation in ("mul", "pow") and float not in kinds):
            raise NeedsConstants(slots)
        operands = [other, self] if reflected else [self, other]
        return _computed(operation, getattr(operator, name), operands, slots, self.as_array)

    setattr(Number, method, operate)


for _name, _operation in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "pow": "pow",
    **dict.fromkeys(("floordiv", "mod", "and", "or", "xor", "lshift", "rshift")),
}.items():
    _define(_name, _operation, False)
    _define(_name, _operation, True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, None, False)
