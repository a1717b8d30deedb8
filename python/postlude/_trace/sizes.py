"""An extent that varies between calls, as a traced function sees it.

It acts as the int that it is in the call being traced. Arithmetic gives another `Size`. A comparison leaves a guard,
and so does anything that needs the number itself, which ties the trace to that one size.
"""

import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from postlude import _core
from postlude._trace import leftovers
from postlude._trace.location import is_library_file

_LARGEST = 2**62  # past this, a formula's 64 bits could wrap where Python's integers do not
_HIGHEST_POWER = 4


class _AllSizes:
    def __repr__(self) -> str:
        return "ALL_SIZES"


ALL_SIZES = _AllSizes()  # among the slots that are constants, it stands for every extent and stride


class Size:
    __array_priority__ = 1000
    # Set by `number`, whose class holds what an operation with a float gives.
    as_real: Callable[[str, Any, Any], Any]

    def __init__(self, formula: _core.Formula) -> None:
        self._formula = formula
        leftovers.note(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(n, int)` takes the branch that it would for the number itself."""
        return int

    @property
    def example(self) -> int:
        return self._formula.example

    def __index__(self) -> int:
        return _core.size_value(self, _place(through_libraries=True))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(0, name):
            raise AttributeError(name)
        return getattr(self.__index__(), name)

    def __bool__(self) -> bool:
        return not _core.size_equals(self, 0, _place())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(self.__index__(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(type(x).__name__ == "TracedArray" for x in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*map(plain, inputs), **kwargs)

    def __reduce_ex__(self, _: Any) -> Any:
        return int, (self.__index__(),)

    def __neg__(self) -> Any:
        return self._alike(_core.size_product(self, -1))

    def __invert__(self) -> Any:
        return -self - 1

    def __abs__(self) -> Any:
        return -self if _core.size_is_less(self, 0, _place()) else self

    def __pos__(self) -> "Size":
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def _alike(self, result: Any) -> Any:
        return type(self)(result._formula) if is_size(result) else result


_core.set_size_class(Size)


def is_size(x: Any) -> bool:
    return issubclass(type(x), Size)


def plain(x: Any) -> Any:
    """The int that a `Size` is, or else `x` itself."""
    return x.__index__() if is_size(x) else x


def example_of(x: Any) -> Any:
    return x.example if is_size(x) else x


def _place(through_libraries: bool = False) -> str:
    """The line that is using a size, if that is the function's own, and otherwise nothing."""
    frame: Any = sys._getframe(2)
    while frame and is_library_file(frame.f_code.co_filename):
        if not through_libraries and frame.f_globals is not globals():
            return ""
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _floor_divide(x: Any, y: Any) -> Any:
    if _core.size_equals(y, 0, _place()):
        raise ZeroDivisionError("integer division or modulo by zero")
    return _core.size_quotient(x, y)


def _remainder(x: Any, y: Any) -> Any:
    return x - _floor_divide(x, y) * y


def _power(x: Any, y: Any) -> Any:
    if is_size(y) or not 0 <= y <= _HIGHEST_POWER:
        return Size.as_real("pow", x, y) if not is_size(y) and y < 0 else plain(x) ** plain(y)
    return 1 if y == 0 else x * _power(x, y - 1)


_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": _core.size_sum,
    "sub": lambda x, y: _core.size_sum(x, _core.size_product(y, -1)),
    "mul": _core.size_product,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "divmod": lambda x, y: (_floor_divide(x, y), _remainder(x, y)),
    "pow": _power,
    "eq": lambda x, y: _core.size_equals(x, y, _place()),
    "ne": lambda x, y: not _core.size_equals(x, y, _place()),
    "lt": lambda x, y: _core.size_is_less(x, y, _place()),
    "gt": lambda x, y: _core.size_is_less(y, x, _place()),
    "le": lambda x, y: not _core.size_is_less(y, x, _place()),
    "ge": lambda x, y: not _core.size_is_less(x, y, _place()),
}
_COMPARISONS = ("eq", "ne", "lt", "gt", "le", "ge")
_ON_REALS = ("add", "sub", "mul", "truediv", "pow")


def _define_binary(name: str, reflected: bool) -> None:
    in_python = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def operate(self: Size, other: Any) -> Any:
        is_integer = type(other) is int or is_size(other)
        if (
            not is_integer
            and self._formula.is_live
            and (type(other).__module__.startswith("postlude.") or hasattr(type(other), "__torch_dispatch__"))
        ):
            return NotImplemented  # a stand-in takes the operation
        left, right = (other, self) if reflected else (self, other)
        if is_integer and name in _ON_INTEGERS:
            x, y = abs(example_of(left)), abs(example_of(right))
            if (x * y if name == "mul" else x + y) < _LARGEST:
                return self._alike(_ON_INTEGERS[name](left, right))
            if name in _COMPARISONS and type(other) is int and abs(other) >= _LARGEST:
                return in_python(example_of(left), example_of(right))  # no extent is that large
        elif (is_integer or type(other) is float) and name in _ON_REALS and self._formula.is_live:
            return Size.as_real(name, left, right)
        elif name in ("eq", "ne") and (other is None or other is ... or type(other) in (str, tuple, list, slice)):
            return name == "ne"
        return in_python(plain(left), plain(right))

    setattr(Size, f"__r{name}__" if reflected else f"__{name}__", operate)


def _define_conversion(name: str, convert: Callable[..., Any]) -> None:
    setattr(Size, f"__{name}__", lambda self, *args: convert(self.__index__(), *args))


for _name in (*_ON_INTEGERS, "truediv", "and", "or", "xor", "lshift", "rshift"):
    _define_binary(_name, False)
    if _name not in _COMPARISONS:
        _define_binary(_name, True)
for _convert in (int, float, complex, hash, str, repr, format, round):
    _define_conversion(_convert.__name__, _convert)
