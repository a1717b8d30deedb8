"""The epilogue language's functions, for PyTorch, NumPy and CuPy arrays, both real and inside `fuse`.

Beside those written out below, it has each reduction and each pointwise operation: `sum`, `exp`, `where` and so on.
"""

# Imports are private, so that the module offers only the language's names.
import inspect as _inspect
import typing as _typing
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from postlude import _core, _dtypes, _errors, _operands, _ops

_Integers = int | _Sequence[int]


def _integers(given: _Integers) -> tuple[int, ...]:
    return tuple(given) if isinstance(given, _Sequence) else (given,)


def _dims(x: _Any, dim: _Integers | None) -> tuple[int, ...]:
    if isinstance(dim, _Sequence) and not dim:
        raise _errors.ArgumentError("dim is empty; leave it out to reduce over all")
    return tuple(range(x.ndim)) if dim is None else _integers(dim)


def identity(x: _Any) -> _Any:
    return x


def square(x: _Any) -> _Any:
    return x * x


def multiply_add(x: _Any, y: _Any, z: _Any) -> _Any:
    return x * y + z


def gelu(x: _Any, approximate: str = "none") -> _Any:
    """The erf form, unless `approximate` is "tanh"."""
    if approximate not in ("none", "tanh"):
        raise _errors.ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return _ops.call("gelu" if approximate == "none" else "gelu_tanh", x)


def hardswish(x: _Any) -> _Any:
    # Clamping would give the curve's slope at -3 and 3, where PyTorch gives the straight parts'.
    return x * _ops.call("where", x <= -3, 0, _ops.call("where", x >= 3, 6, x + 3)) / 6


def leaky_relu(x: _Any, negative_slope: _Any = 0.01) -> _Any:
    return _ops.call("where", x > 0, x, x * negative_slope)


def clamp(x: _Any, min: _Any = None, max: _Any = None) -> _Any:
    raised = x if min is None else _ops.call("clamp_min", x, min)
    return raised if max is None else _ops.call("clamp_max", raised, max)


def bitwise_not(x: _Any) -> _Any:
    return _ops.call("bitwise_not", x)


def to(x: _Any, dtype: _Any) -> _Any:
    """A cast. `dtype` is a name such as "float16", or any framework's dtype."""
    return _ops.call("to", x, _dtypes.dtype_name(dtype))


def matmul(a: _Any, b: _Any) -> _Any:
    return a @ b


def linear(x: _Any, weight: _Any, bias: _Any = None) -> _Any:
    product = x @ (transpose(weight, -1, -2) if weight.ndim > 1 else weight)
    return product if bias is None else product + bias


def grouped_matmul(a: _Any, b: _Any, ends: _Any) -> _Any:
    return a @ _operands.grouped(b, ends)


def repeat_interleave(x: _Any, repeats: int, dim: int) -> _Any:
    return _ops.call("repeat_interleave", x, repeats, dim)


def pad(x: _Any, pad: _Sequence[int], mode: str = "constant", value: _Any = 0) -> _Any:
    """As in PyTorch, `pad` has a pair for each dimension from the last: before, then after. A negative one crops."""
    if mode != "constant":
        raise _errors.ArgumentError(f"pad's only mode is 'constant', not {mode!r}")
    return _ops.call("pad", x, tuple(pad), mode, value)


def var(x: _Any, dim: _Integers | None = None, correction: float = 1, keepdim: bool = False) -> _Any:
    return _ops.call("var", x, _dims(x, dim), correction, keepdim)


def softmax(x: _Any, dim: int) -> _Any:
    return _ops.call("softmax", x, dim)


def log_softmax(x: _Any, dim: int) -> _Any:
    return _ops.call("log_softmax", x, dim)


def topk(x: _Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _Any:
    """The values and their indices."""
    return _ops.call("topk", x, k, dim, largest, sorted)


def reshape(x: _Any, new_shape: _Integers) -> _Any:
    return _ops.call("reshape", x, _integers(new_shape))


def expand(x: _Any, new_shape: _Integers) -> _Any:
    return _ops.call("expand", x, _integers(new_shape))


def permute(x: _Any, indices: _Integers) -> _Any:
    return _ops.call("permute", x, _integers(indices))


def transpose(x: _Any, dim0: int, dim1: int) -> _Any:
    return _ops.call("transpose", x, dim0, dim1)


def unsqueeze(x: _Any, dim: int) -> _Any:
    return _ops.call("unsqueeze", x, dim)


def split(x: _Any, sizes: _Integers, dim: int = 0) -> _Any:
    """`sizes` has each piece's size, or is one size for as many pieces as fit."""
    return _ops.call("split", x, sizes, dim)


def chunk(x: _Any, chunks: int, dim: int = 0) -> _Any:
    return _ops.call("chunk", x, chunks, dim)


def cat(tensors: _Sequence[_Any], dim: int = 0) -> _Any:
    return _ops.call("cat", tensors, dim)


def stack(tensors: _Sequence[_Any], dim: int = 0) -> _Any:
    return _ops.call("stack", tensors, dim)


def gather(x: _Any, dim: int, index: _Any) -> _Any:
    return _ops.call("gather", x, dim, index)


def index_select(x: _Any, dim: int, index: _Any) -> _Any:
    """Puts the whole shape of `index` in the place of `dim`."""
    return _ops.call("index_select", x, dim, index)


def index_add(x: _Any, dim: int, index: _Any, source: _Any) -> _Any:
    """`x`, plus each slice of `source` along `dim` at its place in `index`."""
    return _ops.call("index_add", x, dim, index, source)


def index_copy(x: _Any, dim: int, index: _Any, source: _Any) -> _Any:
    """`x`, with each slice of `source` along `dim` put at its place in `index`."""
    return _ops.call("index_copy", x, dim, index, source)


def _reduction(name: str, operation: str) -> _Callable[..., _Any]:
    def reduce(x: _Any, dim: _Integers | None = None, keepdim: bool = False) -> _Any:
        return _ops.call(operation, x, _dims(x, dim), keepdim)

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


def _pointwise(name: str, parameters: _Sequence[str]) -> _Callable[..., _Any]:
    signature = _inspect.Signature(
        [_inspect.Parameter(p, _inspect.Parameter.POSITIONAL_OR_KEYWORD) for p in parameters]
    )

    def apply(*args: _Any, **kwargs: _Any) -> _Any:
        return _ops.call(name, *signature.bind(*args, **kwargs).args)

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

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _Callable[..., _Any]: ...
