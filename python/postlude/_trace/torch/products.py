"""ATen's matrix products as graph values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.torch.scales import Scales, scales_by_recipe, scales_by_shape
from postlude._trace.tracer import dtype_in_function


def _transposed(x: Value) -> Value:
    rank = len(x.shape)
    return x if rank < 2 else _core.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _as_result(sums: Value, operands: str, out_dtype: torch.dtype | None = None) -> Value:
    """Eight bits always round. A wider result keeps its sums unrounded until it is stored."""
    dtype = operands if out_dtype is None else dtype_in_function(out_dtype)
    return sums.to(dtype) if dtype.startswith("float8") else sums.with_out_dtype(dtype)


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


def _scaled_product(
    a: Value, b: Value, scales: tuple[Scales, Scales], bias: Value | None, out_dtype: torch.dtype | None
) -> Value:
    multiply, dtype = _of_ranks("_scaled_mm", 2, 2), a.dtype

    def sums_of(a: Value, b: Value) -> Value:
        # A cast, unlike `out_dtype`, leaves the compiler free to use the fp8 tensor cores, as PyTorch's kernel does.
        return multiply(a, b).to("float32") if a.dtype == "bfloat16" else multiply(a, b, torch.float32)

    if any(each.has_blocks for each in scales):
        # This is how a user spells it plainly, so the compiler has only one form to recognise.
        a, b = ((x.to("float32") * each.spread(x)).to("bfloat16") for x, each in zip((a, b), scales, strict=True))
        sums = sums_of(a, b)
    else:
        if a.dtype != b.dtype:  # bfloat16 holds both 8-bit formats exactly
            a, b = a.to("bfloat16"), b.to("bfloat16")
        sums = sums_of(a, b) * scales[0].values * scales[1].values
    return _as_result(_plus(sums, bias), dtype, out_dtype)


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
    if scale_result is not None:
        raise UnsupportedError("scale_result is not supported; scale the result yourself")
    return _scaled_product(a, b, (scales_by_shape("a", a, scale_a), scales_by_shape("b", b, scale_b)), bias, out_dtype)


def _scaled_mm_v2(
    a: Value,
    b: Value,
    scale_a: Sequence[Value],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Value],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Value | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Value:
    """What `F.scaled_mm` calls."""
    if any(swizzle_a) or any(swizzle_b):
        raise UnsupportedError("swizzled scales are not supported; pass them in plain order")
    if contraction_dim and tuple(contraction_dim) not in ((1, 0), (-1, 0), (1, -2), (-1, -2)):
        raise UnsupportedError(f"contraction_dim={tuple(contraction_dim)} is not supported; transpose the operands")
    scales = scales_by_recipe("a", a, scale_a, recipe_a), scales_by_recipe("b", b, scale_b, recipe_b)
    return _scaled_product(a, b, scales, bias, out_dtype)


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
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
}
