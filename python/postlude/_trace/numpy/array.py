"""A stand-in for a NumPy or CuPy array, which takes calls through `__array_ufunc__` and `__array_function__`."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites, scatters
from postlude._trace.numpy.table import REDUCTIONS, UFUNC_REDUCTIONS
from postlude._trace.tracer import dtype_in_function, mixed_frameworks, needs_data
from postlude._trace.views import View, as_size, contiguous_strides

_CUPY_NAMES = {"true_divide": "divide", "bitwise_not": "invert", "mod": "remainder"}
_METHODS = (*REDUCTIONS, "clip", "round", "squeeze", "swapaxes", "ravel", "take", "repeat", "dot")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    return np.dtype(name)


class Recorder(Protocol):
    """What a stand-in needs of the NumPy tracer."""

    like: Any
    has_scalars: bool
    wraps_indices: bool

    def wrap(self, value: Value | View) -> "TracedArray": ...

    def computed(self, value: Value) -> "TracedArray": ...

    def value_of(self, x: Any) -> Value: ...

    def call(self, name: str, *args: Any, **options: Any) -> Any: ...

    def ufunc(self, name: str, inputs: Sequence[Any], ufunc: np.ufunc | None, **options: Any) -> Any: ...


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 2000  # above CuPy's own

    _tracer: Recorder
    traced: View
    is_scalar: bool
    dtype: np.dtype[Any]

    def __init__(self, tracer: Recorder, view: View, is_scalar: bool = False) -> None:
        """A scalar, such as `np.float32`, cannot be changed in place."""
        vars(self).update(_tracer=tracer, traced=view, is_scalar=is_scalar, dtype=numpy_dtype(view.dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "shape":
            raise UnsupportedError(f"assigning to an array's {name} is not supported")
        view = self.reshape(value).traced
        if not view.shares_storage(self.traced):
            raise ArgumentError(f"this array cannot take the shape {view.shape} without a copy; use reshape")
        vars(self).update(traced=view)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.traced.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(accum, np.ndarray)` takes the branch that it would for the array itself."""
        return np.ndarray if isinstance(self._tracer.like, np.ndarray) else TracedArray

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[i] for i in range(len(self)))

    def _read_data(self, *_: Any, **__: Any) -> Any:
        raise needs_data("a branch or a conversion to a number")

    __bool__ = __float__ = __int__ = __index__ = item = tolist = _read_data

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(
            "a traced array has no values to make a plain array from, as np.asarray, np.float32, indexing a plain "
            "array and scipy.special.softmax all try to; use astype or np.take, or write the formula out"
        )

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(self._tracer.call, name, self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedError(f"{name} is not supported")
        if "own_attribute" in vars(self):
            return self.own_attribute(name)
        raise AttributeError(name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in UFUNC_REDUCTIONS:
            return self._tracer.call(UFUNC_REDUCTIONS[ufunc.__name__], *inputs, **{"axis": 0, **options})
        if method == "at" and ufunc.__name__.removeprefix("cupy_") == "add" and isinstance(inputs[0], TracedArray):
            return inputs[0]._put(inputs[1], inputs[2], adds=True)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._tracer.ufunc(name, inputs, ufunc if isinstance(ufunc, np.ufunc) else None, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._tracer.call(function.__name__, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise mixed_frameworks("PyTorch", "NumPy or CuPy")

    def apply(self, operation: str, operands: Sequence[Any]) -> Any:
        """One of the table's operations on floats, for which NumPy has no function."""
        return self._tracer.ufunc(operation, operands, None)

    def top_k(self, k: int, dim: int, largest: bool) -> tuple["TracedArray", "TracedArray"]:
        values, indices = _core.topk(self.traced.read(), k, dim, largest)
        return self._tracer.computed(values), self._tracer.computed(indices)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **options: Any) -> Any:
        name = kernel.name.removeprefix("cupy_").removeprefix("cupyx_scipy_").removeprefix("special_")
        if name == "where":
            return self._tracer.call(name, *inputs)
        return self._tracer.ufunc(
            _CUPY_NAMES.get(name, name), inputs[: kernel.nin], None, **{"out": inputs[kernel.nin :], **options}
        )

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> "TracedArray":
        return self

    def conj(self) -> "TracedArray":
        return self

    def transpose(self, *axes: Any) -> Any:
        return self._tracer.call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return self._tracer.call("reshape", self, shape[0] if len(shape) == 1 else shape, order=order)

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order).copy()

    def copy(self, order: str = "C") -> "TracedArray":
        return self._copy_of(self.traced.read(), order)

    def __copy__(self, *_: Any) -> "TracedArray":
        return self.copy("K")

    __deepcopy__ = __copy__

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> "TracedArray":
        if not np.can_cast(self.dtype, dtype, casting):
            raise ArgumentError(f"{self.dtype} cannot be cast to {np.dtype(dtype)} under the rule {casting!r}")
        name = dtype_in_function(np.dtype(dtype))
        return self if not copy and name == self.traced.dtype else self._copy_of(self.traced.read().to(name), order)

    def view(self, dtype: Any = None) -> "TracedArray":
        return self._tracer.wrap(
            self.traced.bitcast(dtype_in_function(self.dtype if dtype is None else np.dtype(dtype)))
        )

    def _copy_of(self, value: Value, order: str) -> "TracedArray":
        strides = contiguous_strides(self.shape[::-1])[::-1] if order == "F" else None
        view = View(value, strides) if order in ("C", "F") else View.laid_out_like(value, [self.traced])
        return TracedArray(self._tracer, view, self.is_scalar)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, key: Any) -> "TracedArray":
        view, indices = self._indexed(key)
        if indices is not None:
            gathered = composites.index(view.read(), indices, _are_apart(key), self._tracer.wraps_indices)
            return self._tracer.computed(gathered)
        is_element = not view.shape and not any(item is ... for item in (key if isinstance(key, tuple) else [key]))
        return (
            self._tracer.computed(view.read()) if is_element and self._tracer.has_scalars else self._tracer.wrap(view)
        )

    def __setitem__(self, key: Any, new: Any) -> None:
        self._put(key, new, adds=False)

    def _put(self, key: Any, new: Any, adds: bool) -> None:
        view, indices = self._indexed(key)
        value = self._tracer.value_of(new).to(view.dtype)
        if indices is not None:
            value = scatters.index_put(view.read(), indices, value, adds, _are_apart(key), self._tracer.wraps_indices)
        elif adds:
            value = view.read() + value
        while len(value.shape) > len(view.shape) and value.shape[0] == 1:
            value = _core.reshape(value, value.shape[1:])
        view.write(value)

    def _indexed(self, key: Any) -> tuple[View, list[Value | None] | None]:
        """The view that the slices, integers and new axes give, and then any arrays that index that view."""
        items = list(key) if isinstance(key, tuple) else [key]
        advanced = [
            isinstance(item, list | tuple | range) or bool(getattr(item, "ndim", 0)) or _is_traced_array(item)
            for item in items
        ]
        is_mask = [getattr(item, "dtype", None) == np.bool_ for item in items]
        spare = self.ndim - sum(
            item.ndim if mask else item is not None and item is not ...
            for item, mask in zip(items, is_mask, strict=True)
        )
        if spare < 0 or sum(item is ... for item in items) > 1:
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
                indices.append(
                    self._tracer.value_of(item if is_array or isinstance(item, TracedArray) else as_size(item))
                )
            elif isinstance(item, bool | np.bool_):
                raise UnsupportedError("indexing by a bool is not supported")
            elif isinstance(item, TracedArray):
                view = scatters.select_at(view, len(indices), item.traced.read(), self._tracer.wraps_indices)
            else:
                view = view.select(len(indices), as_size(item))
        return view, indices if any(advanced) else None


def _is_traced_array(item: Any) -> bool:
    """An integer scalar, such as the result of `argmax`, indexes as a Python integer does."""
    return isinstance(item, TracedArray) and not (item.is_scalar and item.dtype.kind in "iu")


def _are_apart(key: Any) -> bool:
    """An ellipsis parts the indices on either side of it even if it stands for no dimension."""
    items = key if isinstance(key, tuple) else [key]
    given = [at for at, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    return any(item is ... for item in items[given[0] : given[-1]])


def _rebinding_scalars(in_place: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python answers NotImplemented with the plain operator."""
    return lambda x, y: NotImplemented if x.is_scalar else in_place(x, y)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "xor", "or"):
    setattr(TracedArray, f"__i{_name}__", _rebinding_scalars(getattr(TracedArray, f"__i{_name}__")))
