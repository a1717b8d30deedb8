"""ATen's matrix products as graph values."""

from collections.abc import Callable
from typing import Any

import torch

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.tracer import dtype_in_function


def _transposed(x: Value) -> Value:
    rank = len(x.shape)
    return x if rank < 2 else _core.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _as_result(sums: Value, operands: str, out_dtype: torch.dtype | None = None) -> Value:
    """Eight bits always round. A wider result keeps its sums unrounded until it is stored."""
    dtype = operands if out_dtype is None else dtype_in_function(out_dtype)
    return sums.to(dtype) if dtype.startswith("float8") else sums.relabel(dtype)


def _matmul(a: Value, b: Value, out_dtype: torch.dtype | None = None) -> Value:
    return _as_result(_core.matmul(a, b), a.dtype, out_dtype)


def _of_ranks(name: str, *ranks: int) -> Callable[..., Value]:
    def multiply(a: Value, b: Value, out_dtype: torch.dtype | None = None) -> Value:
        if (len(a.shape), len(b.shape)) != ranks or a.shape[:-2] != b.shape[:-2]:
            raise ArgumentError(f"{name} cannot multiply {tuple(a.shape)} by {tuple(b.shape)}; matmul broadcasts")
        return _matmul(a, b, out_dtype)

    return multiply


def _plus(sums: Value, bias: Value | None) -> Value:
    return sums if bias is None else sums + _core.expand(bias, sums.shape).relabel(sums.dtype)


def _adding(multiply: Callable[..., Value]) -> Callable[..., Value]:
    def add(bias: Value, a: Value, b: Value, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Value:
        sums = multiply(a, b, out_dtype)
        if bias.dtype not in (a.dtype, sums.dtype):
            raise ArgumentError(f"the bias is {bias.dtype} and the product is {sums.dtype}; cast one of them")
        scaled = sums if alpha == 1 else (sums * alpha).relabel(sums.dtype)
        return _plus(scaled, None if beta == 0 else bias if beta == 1 else bias * beta)

    return add


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return _matmul(x, _transposed(weight)) if bias is None else _adding(_matmul)(bias, x, _transposed(weight))


def _int_mm(a: Value, b: Value) -> Value:
    if a.dtype != "int8":
        raise ArgumentError(f"_int_mm takes int8, not {a.dtype}")
    return _of_ranks("_int_mm", 2, 2)(a, b, torch.int32)


def _scaled_mm(
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Value:
    dtype = a.dtype
    if scale_result is not None:
        raise UnsupportedError("scale_result is not supported; scale the result yourself")
    if a.dtype != b.dtype:  # bfloat16 holds both 8-bit formats exactly
        a, b = a.to("bfloat16"), b.to("bfloat16")
    sums = _of_ranks("_scaled_mm", 2, 2)(a, b, torch.float32)
    for scale, line in ((scale_a, [a.shape[0], 1]), (scale_b, [1, b.shape[1]])):
        if scale.dtype != "float32" or scale.shape not in (line, [], [1], [1, 1]):
            raise UnsupportedError(
                f"a scale is float32, for the whole operand or of shape {tuple(line)}, and not {scale.dtype} "
                f"{tuple(scale.shape)}; multiply an operand by its blocks' scales first"
            )
        sums = sums * scale
    return _as_result(_plus(sums, bias), dtype, out_dtype)


def _grouped_mm(
    a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: torch.dtype | None = None
) -> Value:
    if bias is not None:
        raise UnsupportedError("a bias is not supported; add it to the result")
    if offs is None:
        return _of_ranks("_grouped_mm without offs", 3, 3)(a, b, out_dtype)
    return _as_result(_core.grouped_matmul(a, b, offs), a.dtype, out_dtype)


PRODUCTS: dict[str, Callable[..., Value]] = {
    "matmul": _matmul,
    "linear": _linear,
    "dot": _of_ranks("dot", 1, 1),
    "vdot": _of_ranks("vdot", 1, 1),
    "mv": _of_ranks("mv", 2, 1),
    "mm": _of_ranks("mm", 2, 2),
    "bmm": _of_ranks("bmm", 3, 3),
    "addmv": _adding(_of_ranks("addmv", 2, 1)),
    "addmm": _adding(_of_ranks("addmm", 2, 2)),
    "baddbmm": _adding(_of_ranks("baddbmm", 3, 3)),
    "_int_mm": _int_mm,
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
}
