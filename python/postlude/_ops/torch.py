"""`postlude.ops` on PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import postlude._torch  # noqa: F401 (it refuses a PyTorch that is too old)
from postlude import _core

# These promote a Python number themselves, on either side.
_TAKE_NUMBERS = frozenset({"add", "sub", "mul", "div", "pow", "where"})


def _over_one_dim(reduce: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For reductions that PyTorch does along one dimension only: merges the dimensions first."""

    def reduced(x: torch.Tensor, dims: tuple[int, ...], keepdim: bool) -> torch.Tensor:
        if len(dims) <= 1:
            return reduce(x, dims[0] if dims else 0, keepdim)
        dims = tuple(sorted(dim % x.ndim for dim in dims))
        result = reduce(x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)), -1)
        return result.reshape([1 if dim in dims else x.shape[dim] for dim in range(x.ndim)]) if keepdim else result

    return reduced


# The rest have the same name and parameters in torch or in torch.nn.functional.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cbrt": lambda x: torch.copysign(x.abs() ** (1 / 3), x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "to": lambda x, dtype: x.to(getattr(torch, dtype)),
    "var": lambda x, dims, correction, keepdim: torch.var(x, dims, correction=correction, keepdim=keepdim),
    "expand": lambda x, shape: x.expand(shape),
    "index_select": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    **{name: _over_one_dim(getattr(torch, name)) for name in ("prod", "argmax", "argmin")},
}
_POINTWISE = frozenset(_core.operation_names())


def _as_tensor(x: Any, like: torch.Tensor) -> Any:
    """A number as a 0-d tensor that promotes as the number would, and that a trace holds unrounded where it can."""
    if type(x) not in (bool, int, float):
        return x
    dtype = torch.float64 if like.ndim and like.is_floating_point() else torch.result_type(like, x)
    return torch.full((), x, dtype=dtype, device=like.device)


def call(name: str, *arguments: Any) -> Any:
    takes_bound = name.startswith("clamp") and isinstance(arguments[0], torch.Tensor)
    if name in _POINTWISE and name not in _TAKE_NUMBERS and not takes_bound:
        like = next(x for x in arguments if isinstance(x, torch.Tensor))
        arguments = tuple(_as_tensor(x, like) for x in arguments)
    function = _FUNCTIONS.get(name) or getattr(torch, name, None) or getattr(F, name)
    return function(*arguments)
