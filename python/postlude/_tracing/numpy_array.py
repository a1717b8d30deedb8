"""Traces NumPy and CuPy: a stand-in array that takes their calls through `__array_ufunc__` and `__array_function__`."""

import contextlib
import functools
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from postlude import _core
from postlude._arrays.framework import dtype_name
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._tracing import composites
from postlude._tracing.number import NeedsConstants, is_number, numbers_in
from postlude._tracing.numpy_table import FUNCTIONS, REDUCTIONS, UFUNC_REDUCTIONS, UFUNCS, VIEWS
from postlude._tracing.tracer import Tracer, captured_array, needs_data
from postlude._tracing.views import View

_CUPY_NAMES = {"true_divide": "divide", "bitwise_not": "invert", "mod": "remainder"}
_METHODS = (*REDUCTIONS, "clip", "round", "squeeze", "swapaxes", "ravel", "take", "repeat")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    return np.dtype(name)


def _example(x: Any) -> Any:
    """Something small that promotes as `x` does, so that NumPy itself can say what a result's dtype is."""
    if is_number(x):
        return type(x.example)(1)
    if isinstance(x, TracedArray) and x.traced.read().weak:
        return 1.0 if x.dtype.kind == "f" else 1
    if isinstance(x, tuple | list):
        return np.ones(1, np.result_type(*map(_example, x)))
    return np.ones(1, x.dtype) if hasattr(x, "dtype") else x


def _result_dtype(function: Callable[..., Any], *operands: Any, **options: Any) -> str:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dtype_name(function(*map(_example, operands), **options).dtype)


def _refuse_options(name: str, options: dict[str, Any]) -> None:
    if given := [key for key, value in options.items() if value is not None and value is not np._NoValue]:  # type: ignore[attr-defined]
        raise UnsupportedError(f"{name} with {given[0]}= is not supported")


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 2000  # above CuPy's own

    def __init__(self, tracer: "NumPyTracer", view: View) -> None:
        self._tracer = tracer
        self.traced = view
        self.shape = view.shape
        self.dtype = numpy_dtype(view.dtype)
        self.ndim = len(view.shape)
        self.size = math.prod(view.shape)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[i] for i in range(len(self)))

    def _read_data(self, *_: Any, **__: Any) -> Any:
        raise needs_data("a branch, or a conversion to a number or a plain array,")

    __bool__ = __float__ = __int__ = __index__ = __array__ = item = tolist = _read_data

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(self._tracer.call, name, self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedError(f"{name} is not supported")
        raise AttributeError(name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in UFUNC_REDUCTIONS:
            return self._tracer.call(UFUNC_REDUCTIONS[ufunc.__name__], *inputs, **{"axis": 0, **options})
        return self._tracer.ufunc(
            ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", inputs, **options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._tracer.call(function.__name__, *args, **kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **options: Any) -> Any:
        name = kernel.name.removeprefix("cupy_").removeprefix("cupyx_scipy_").removeprefix("special_")
        if name == "where":
            return self._tracer.call(name, *inputs)
        return self._tracer.ufunc(
            _CUPY_NAMES.get(name, name), inputs[: kernel.nin], **{"out": inputs[kernel.nin :], **options}
        )

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Any:
        return self._tracer.call("transpose", self, (axes[0] if len(axes) == 1 and self.ndim != 1 else axes) or None)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return self._tracer.call("reshape", self, shape[0] if len(shape) == 1 else shape, order=order)

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order).copy()

    def copy(self, order: str = "C") -> "TracedArray":
        return self._tracer.wrap(self.traced.read())

    def astype(self, dtype: Any, copy: bool = True) -> "TracedArray":
        name = dtype_name(np.dtype(dtype))
        return self if not copy and name == self.traced.dtype else self._tracer.wrap(self.traced.read().to(name))

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, key: Any) -> "TracedArray":
        view, indices = self._indexed(key)
        return self._tracer.wrap(view if indices is None else composites.index(view.read(), indices))

    def __setitem__(self, key: Any, new: Any) -> None:
        view, indices = self._indexed(key)
        value = self._tracer.value_of(new).to(view.dtype)
        if indices is not None:
            mask = indices[0] if indices[0] is not None and not any(x is not None for x in indices[1:]) else Value(0)
            value = composites.masked_assignment(view.read(), mask, value)
        view.write(value)

    def _indexed(self, key: Any) -> tuple[View, list[Value | None] | None]:
        """The view that the slices, integers and new axes give, and then any arrays that index that view."""
        items = list(key) if isinstance(key, tuple) else [key]
        advanced = [
            isinstance(item, list) or bool(getattr(item, "ndim", 0)) or isinstance(item, TracedArray) for item in items
        ]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise ArgumentError(f"too many indices for an array of shape {self.shape}")
        view = self.traced
        indices: list[Value | None] = []
        for item, is_array in zip(items, advanced, strict=True):
            if item is ...:
                indices += [None] * spare
            elif item is None or isinstance(item, slice):
                view = view.unsqueeze(len(indices)) if item is None else view.slice(len(indices), item)
                indices.append(None)
            elif any(advanced):  # beside an array, an integer is one too
                indices.append(self._tracer.value_of(item if is_array else operator.index(item)))
            elif isinstance(item, bool | np.bool_):
                raise UnsupportedError("indexing by a bool is not supported")
            else:
                view = view.select(len(indices), operator.index(item))
        return view, indices if any(advanced) else None


class NumPyTracer(Tracer):
    def __init__(self, like: Any, embed: Callable[[Any], Value]) -> None:
        super().__init__(like, embed)
        self._temporaries: list[weakref.ref[Any]] = []

    def wrap(self, value: Value | View) -> TracedArray:
        return TracedArray(self, value if isinstance(value, View) else View(value))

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
            return cast(Value, x.value)
        if isinstance(x, np.generic):
            return Value(x.item()).to(dtype_name(x.dtype))
        if isinstance(x, bool | int | float):
            return Value(x)
        array = x if hasattr(x, "dtype") else np.asarray(x)
        self._temporaries.append(weakref.ref(array.base if hasattr(array.base, "dtype") else array))
        return self.embed(array)

    def ufunc(
        self, name: str, inputs: Sequence[Any], out: Any = None, dtype: Any = None, where: Any = True, **options: Any
    ) -> Any:
        if name not in UFUNCS:
            raise UnsupportedError(f"{name} is not supported")
        _refuse_options(
            name, {key: value for key, value in options.items() if key not in ("casting", "order", "subok")}
        )
        # SciPy's special functions promote as any real function does.
        result = _result_dtype(getattr(np, name, np.exp), *inputs, dtype=dtype)
        common = _result_dtype(np.add, inputs[0], inputs[-1]) if result == "bool" else result
        if result == "bool" and "int" in common and common != "uint64":
            common = "int64"  # NumPy compares with a Python integer exactly
        value = UFUNCS[name](*(self.value_of(x).relabel(common) for x in inputs)).relabel(result)
        destination = (out or (None,))[0] if isinstance(out, tuple) else out
        if where is not True:
            if destination is None:
                raise UnsupportedError(f"{name} with where= needs out=, or some of its result would be undefined")
            value = _core.where(self.value_of(where), value, self.value_of(destination))
        return self._deliver(name, value, destination, options.get("casting", "same_kind"))

    def call(self, name: str, *args: Any, **options: Any) -> Any:
        if name in ("shape", "ndim", "size") and len(args) == 1:
            return getattr(args[0], name)
        if name == "result_type":
            return np.result_type(*(x.dtype if isinstance(x, TracedArray) else x for x in args))
        if name in ("astype", "copy"):
            return getattr(args[0], name)(*args[1:], **options)
        if name in VIEWS or name in REDUCTIONS:
            if numbers := numbers_in([*args, *options.values()]):
                raise NeedsConstants(slot for number in numbers for slot in number.slots)
            return self._view(name, *args, **options) if name in VIEWS else self._reduce(name, *args, **options)
        if name not in FUNCTIONS:
            raise UnsupportedError(f"{name} is not supported")
        out = options.pop("out", None)
        return self._deliver(name, self._checked(name, FUNCTIONS[name], self, *args, **options), out)

    def common(self, *operands: Any) -> list[Value]:
        """The operands in their common dtype."""
        dtype = dtype_name(np.result_type(*map(_example, operands)))
        return [self.value_of(x).relabel(dtype) for x in operands]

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
        keepdims = options.pop("keepdims", False) is True
        own = {key: options.pop(key) for key in ("ddof", "correction", "ord") if key in options}
        _refuse_options(name, options)
        result = _result_dtype(getattr(np, name, np.mean), x, **({} if dtype is None else {"dtype": dtype}))
        value = self.value_of(x)
        value = value if name in ("argmax", "argmin") else value.relabel(result)
        return self._deliver(name, reduce(value, axis, keepdims, **own).relabel(result), out)

    def _deliver(self, name: str, value: Value, out: Any, casting: Any = "same_kind") -> Any:
        if out is None:
            return self.wrap(value)
        if not isinstance(out, TracedArray):
            raise UnsupportedError(f"{name} cannot write into a plain array; start from np.empty_like(accum)")
        both_float = "float" in value.dtype and "float" in out.traced.dtype
        if not both_float and not np.can_cast(numpy_dtype(value.dtype), out.dtype, casting):
            raise ArgumentError(f"{name} gives {value.dtype}, which cannot be written in place to {out.dtype}")
        out.traced.write(value)
        return out
