"""The epilogue language's functions, for PyTorch, NumPy and CuPy arrays, both real and inside `fuse`.

Beside those written out below, it has each reduction and each pointwise operation: `sum`, `exp`, `where` and so on.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from postlude import _core
from postlude._arrays.framework import dtype_name
from postlude._errors import ArgumentError
from postlude._ops import call

_Integers = int | Sequence[int]


def _integers(given: _Integers) -> tuple[int, ...]:
    return tuple(given) if isinstance(given, Sequence) else (given,)


def _dims(x: Any, dim: _Integers | None) -> tuple[int, ...]:
    if isinstance(dim, Sequence) and not dim:
        raise ArgumentError("dim is empty; leave it out to reduce over all")
    return tuple(range(x.ndim)) if dim is None else _integers(dim)


def identity(x: Any) -> Any:
    return x


def square(x: Any) -> Any:
    return x * x


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    return x * y + z


def gelu(x: Any, approximate: str = "none") -> Any:
    """The erf form, unless `approximate` is "tanh"."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return call("gelu" if approximate == "none" else "gelu_tanh", x)


def hardswish(x: Any) -> Any:
    return x * clamp(x + 3, 0, 6) / 6


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return call("where", x > 0, x, x * negative_slope)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else call("maximum", x, min)
    return raised if max is None else call("minimum", raised, max)


def bitwise_not(x: Any) -> Any:
    return call("bitwise_not", x)


def to(x: Any, dtype: Any) -> Any:
    """A cast. `dtype` is a name such as "float16", or any framework's dtype."""
    return call("to", x, dtype_name(dtype))


def var(x: Any, dim: _Integers | None = None, correction: float = 1, keepdim: bool = False) -> Any:
    return call("var", x, _dims(x, dim), correction, keepdim)


def softmax(x: Any, dim: int) -> Any:
    return call("softmax", x, dim)


def log_softmax(x: Any, dim: int) -> Any:
    return call("log_softmax", x, dim)


def reshape(x: Any, new_shape: _Integers) -> Any:
    return call("reshape", x, _integers(new_shape))


def expand(x: Any, new_shape: _Integers) -> Any:
    return call("expand", x, _integers(new_shape))


def permute(x: Any, indices: _Integers) -> Any:
    return call("permute", x, _integers(indices))


def transpose(x: Any, dim0: int, dim1: int) -> Any:
    return call("transpose", x, dim0, dim1)


def unsqueeze(x: Any, dim: int) -> Any:
    return call("unsqueeze", x, dim)


def split(x: Any, sizes: _Integers, dim: int = 0) -> Any:
    """`sizes` has each piece's size, or is one size for as many pieces as fit."""
    return call("split", x, sizes, dim)


def chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    return call("chunk", x, chunks, dim)


def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    return call("cat", tensors, dim)


def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return call("stack", tensors, dim)


def gather(x: Any, dim: int, index: Any) -> Any:
    return call("gather", x, dim, index)


def index_select(x: Any, dim: int, index: Any) -> Any:
    """Puts the whole shape of `index` in the place of `dim`."""
    return call("index_select", x, dim, index)


def _reduction(name: str, operation: str) -> Callable[..., Any]:
    def reduce(x: Any, dim: _Integers | None = None, keepdim: bool = False) -> Any:
        return call(operation, x, _dims(x, dim), keepdim)

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


def _pointwise(name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    signature = inspect.Signature([inspect.Parameter(p, inspect.Parameter.POSITIONAL_OR_KEYWORD) for p in parameters])

    def apply(*args: Any, **kwargs: Any) -> Any:
        return call(name, *signature.bind(*args, **kwargs).args)

    apply.__name__ = apply.__qualname__ = name
    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply


_LANGUAGE = _core.language_functions()
_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "logsumexp")

globals().update(
    {name: _pointwise(name, _LANGUAGE[name]) for name in _core.operation_names() if name not in globals()},
    **{name: _reduction(name, name) for name in _REDUCTIONS},
    max=_reduction("max", "amax"),
    min=_reduction("min", "amin"),
)
__all__ = [name for name in _LANGUAGE if name in globals()]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
