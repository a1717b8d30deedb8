"""Traces NumPy and CuPy: records the calls that reach a stand-in array, with NumPy's own promotion."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites
from postlude._trace.number import NeedsConstants, is_live, is_number, known, numbers_in, within
from postlude._trace.numpy.array import TracedArray, numpy_dtype
from postlude._trace.numpy.rewrites import REWRITES
from postlude._trace.numpy.table import COMBINERS, FUNCTIONS, NEVER_SCALAR, REARRANGING, REDUCTIONS, UFUNCS, VIEWS
from postlude._trace.sizes import is_size
from postlude._trace.tracer import Tracer, captured_array, dtype_in_function, what_to_write
from postlude._trace.views import View

_ARRAY_PARAMETERS = ("a", "x", "m", "ary", "array", "arrays", "tup", "prototype")


def _example(x: Any) -> Any:
    """Something small that promotes as `x` does, so that NumPy itself can say what a result's dtype is."""
    if is_number(x) or is_size(x):
        return type(x.example)(1)
    if isinstance(x, TracedArray) and x.traced.read().weak:
        return 1.0 if x.dtype.kind == "f" else 1
    if isinstance(x, tuple | list):
        return np.ones(1, np.asarray(x).dtype)
    return np.ones(1, x.dtype) if hasattr(x, "dtype") else x


def _result_dtype(function: Callable[..., Any], *operands: Any, **options: Any) -> str:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dtype_in_function(function(*map(_example, operands), **options).dtype)


def _ufunc_dtype(ufunc: Callable[..., Any], operands: Sequence[Any], dtype: Any) -> str:
    """Asking NumPy takes as long as all the rest of tracing an operation, so the usual answers are remembered."""
    typed = [x.dtype for x in operands if type(x) is TracedArray and not x.traced.read().weak]
    if dtype is None and len(typed) == len(operands):
        return _ufunc_dtype_for(ufunc, *typed)
    return _result_dtype(ufunc, *operands, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _ufunc_dtype_for(ufunc: Callable[..., Any], *dtypes: np.dtype[Any]) -> str:
    return _result_dtype(ufunc, *(np.ones(1, dtype) for dtype in dtypes))


def _given(option: Any) -> Any:
    return None if option is np._NoValue else option  # type: ignore[attr-defined]


def _refuse_options(name: str, options: dict[str, Any]) -> None:
    if given := [key for key, value in options.items() if _given(value) is not None]:
        raise UnsupportedError(f"{name} with {given[0]}= is not supported")


class NumPyTracer(Tracer):
    def __init__(self, like: Any, embed: Callable[[Any], Value]) -> None:
        super().__init__(like, embed)
        self.has_scalars = isinstance(like, np.ndarray)  # where NumPy gives a scalar, CuPy gives a 0-d array
        self.wraps_indices = not self.has_scalars  # CuPy takes an index that is out of bounds modulo the extent
        self._temporaries: list[weakref.ref[Any]] = []

    def wrap(self, value: Value | View) -> TracedArray:
        return TracedArray(self, value if isinstance(value, View) else View(value))

    def computed(self, value: Value, operands: Sequence[Any] = ()) -> TracedArray:
        """The result of an operation, which is laid out as its elementwise `operands` are if they agree."""
        views = [x.traced for x in operands if isinstance(x, TracedArray) and x.shape == tuple(value.shape)]
        like = [] if any(view.is_contiguous for view in views) else views
        return TracedArray(self, View.laid_out_like(value, like), self.has_scalars and not value.shape)

    def unwrap(self, result: Any) -> Value | None:
        return self.value_of(result) if hasattr(type(result), "__array_function__") else None

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_temporaries(self) -> None:
        """NumPy does not show where an array came from. One that the function made is gone by now."""
        if any(temporary() is not None for temporary in self._temporaries):
            raise captured_array()

    def value_of(self, x: Any) -> Value:
        if isinstance(x, TracedArray):
            return x.traced.read()
        if is_number(x):
            return cast(Value, x.value) if is_live(x) else Value(x.example)
        if isinstance(x, np.generic):
            return Value(x.item()).to(dtype_in_function(x.dtype))
        if isinstance(x, bool | int | float):
            return Value(x)
        array = x if hasattr(x, "dtype") else np.asarray(x)
        dtype_in_function(array.dtype)
        self._temporaries.append(weakref.ref(array.base if hasattr(array.base, "dtype") else array))
        return self.embed(array)

    def ufunc(
        self,
        name: str,
        inputs: Sequence[Any],
        ufunc: np.ufunc | None,
        out: Any = None,
        dtype: Any = None,
        where: Any = True,
        **options: Any,
    ) -> Any:
        """`ufunc` is the one called, unless that is CuPy's."""
        if name in REWRITES and not out and dtype is None and where is True and not options:
            return REWRITES[name](*inputs)
        if name not in UFUNCS:
            raise UnsupportedError(f"{name} is not supported")
        _refuse_options(
            name, {key: value for key, value in options.items() if key not in ("casting", "order", "subok")}
        )
        function = ufunc or getattr(np, name, np.hypot if len(inputs) == 2 else np.exp)
        result = _ufunc_dtype(function, inputs, dtype)
        if "int" in result and result != "int64":  # NumPy refuses a Python integer that the dtype cannot hold
            limits = np.iinfo(result)
            inputs = [within(x, int(limits.min), int(limits.max)) for x in inputs]
            _ufunc_dtype(function, inputs, dtype)
        value = self._tested(name, inputs) if result == "bool" else self._applied(name, inputs, result).relabel(result)
        destination = (out or (None,))[0] if isinstance(out, tuple) else out
        if where is not True:
            if destination is None:
                raise UnsupportedError(f"{name} with where= needs out=, or some of its result would be undefined")
            value = _core.where(self.value_of(where), value, self.value_of(destination))
        if destination is None:
            return self.computed(value, () if name in REARRANGING else inputs)
        return self._write(name, value, destination, options.get("casting", "same_kind"))

    def call(self, name: str, *args: Any, **options: Any) -> Any:
        if not args and options:  # the array came by keyword
            args = (options.pop(next((key for key in _ARRAY_PARAMETERS if key in options), next(iter(options)))),)
        if name in REWRITES:
            return self._checked(name, REWRITES[name], *args, **options)
        if name == "result_type":
            return np.result_type(*(x.dtype if isinstance(x, TracedArray) else x for x in args))
        if name in ("astype", "copy"):
            copied = getattr(args[0], name)(*args[1:], **(options if args[1:] else {"order": "K", **options}))
            return self.wrap(copied.traced) if name == "copy" else copied  # an array, even from a scalar
        if name in VIEWS or name in REDUCTIONS:
            if slots := [slot for number in numbers_in([*args, *options.values()]) for slot in number.slots]:
                raise NeedsConstants(slots)
            options = {key: known(value) if is_number(value) else value for key, value in options.items()}
            return self._view(name, *args, **options) if name in VIEWS else self._reduce(name, *args, **options)
        if name not in FUNCTIONS:
            raise UnsupportedError(f"{name} is not supported{what_to_write(name)}")
        out = options.pop("out", None)
        value = self._checked(name, FUNCTIONS[name], self, *args, **options)
        if out is not None:
            return self._write(name, value, out)
        result = self.computed(value, () if name in REARRANGING else args)
        return self.wrap(result.traced) if name in NEVER_SCALAR else result

    def common(self, *operands: Any, like: Callable[..., Any] | None = None) -> list[Value]:
        """The operands in their common dtype, or in the one that the function `like` would give."""
        dtype = _result_dtype(like, *operands) if like else dtype_in_function(np.result_type(*map(_example, operands)))
        return [self.value_of(x).relabel(dtype) for x in operands]

    def _applied(self, name: str, inputs: Sequence[Any], dtype: str) -> Value:
        return UFUNCS[name](*(self.value_of(x).relabel(dtype) for x in inputs))

    def _tested(self, name: str, inputs: Sequence[Any]) -> Value:
        """A ufunc that gives bools. NumPy compares with a Python integer exactly."""
        common = _result_dtype(np.multiply, *(1 if type(x) is int else x for x in (inputs[0], inputs[-1])))
        value = self._applied(name, inputs, "int64" if "int" in common and common != "uint64" else common)
        if common == "uint64":
            for number in (self.value_of(x) for x in inputs if isinstance(x, int)):
                value = _core.where(number < 0, self._applied(name, inputs, "float64"), value)
        return value.relabel("bool")

    @staticmethod
    def _checked(name: str, handler: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return handler(*args, **options)
        except TypeError as error:
            raise UnsupportedError(f"{name} with these arguments is not supported: {error}") from None

    def _view(self, name: str, x: TracedArray, *args: Any, **options: Any) -> Any:
        result = self._checked(name, VIEWS[name], x.traced, *args, **options)
        return [self.wrap(view) for view in result] if isinstance(result, list) else self.wrap(result)

    def _reduce(self, name: str, x: Any, *args: Any, **options: Any) -> Any:
        order, reduce = REDUCTIONS[name]
        options.update(zip(order, args, strict=False))
        axis, dtype, out = (options.pop(key, None) for key in ("axis", "dtype", "out"))
        keepdims, initial = (_given(options.pop(key, None)) for key in ("keepdims", "initial"))
        own = {key: options.pop(key) for key in ("ddof", "correction", "ord") if key in options}
        _refuse_options(name, options)
        result = _result_dtype(
            getattr(np.linalg if "norm" in name else np, name, np.mean),
            x,
            **({} if dtype is None else {"dtype": dtype}),
        )
        value = self.value_of(x)
        value = value if name in ("argmax", "argmin") else value.relabel(result)
        value = reduce(value, axis, bool(keepdims), **own).relabel(result)
        if initial is not None:
            if name not in COMBINERS:
                raise UnsupportedError(f"{name} with initial= is not supported")
            value = composites.op(COMBINERS[name], value, self.value_of(initial).relabel(result))
        return self.computed(value) if out is None else self._write(name, value, out)

    def _write(self, name: str, value: Value, out: Any, casting: Any = "same_kind") -> Any:
        if not isinstance(out, TracedArray):
            raise UnsupportedError(f"{name} cannot write into a plain array; start from np.empty_like(accum)")
        both_float = "float" in value.dtype and "float" in out.traced.dtype
        if not both_float and not np.can_cast(numpy_dtype(value.dtype), out.dtype, casting):
            raise ArgumentError(f"{name} gives {value.dtype}, which cannot be written in place to {out.dtype}")
        out.traced.write(value)
        return out
