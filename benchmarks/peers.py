"""What Postlude races against, and the float64 truth that everyone is checked by."""

import math
import unittest.mock
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import workloads
from workloads import Workload


def product(a: Tensor, b: Tensor) -> Tensor:
    """The vendor's bare GEMM. An fp8 one is stored as bfloat16."""
    if a.dtype == torch.int8:
        return torch._int_mm(a, b)
    if a.dtype.itemsize == 1:
        one = _ONES.get(a.device)
        if one is None:
            one = _ONES[a.device] = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
    return a @ b


_ONES: dict[torch.device, Tensor] = {}


def bare(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return product(a, b)


def eager(workload: Workload) -> Callable[..., Any]:
    return lambda a, b, *arguments: workload.epilogue(product(a, b), *arguments)


def compiled(workload: Workload) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(eager(workload), dynamic=False)


def backend() -> str:
    """The name of our torch.compile back end. A checkout that is not installed has no entry point to find it by."""
    if "postlude" not in torch.compiler.list_backends():
        from postlude._torch.inductor import compile_model

        torch._dynamo.register_backend(compile_model, "postlude")
    return "postlude"


def vendor(workload: Workload, device: str) -> Callable[..., Any] | None:
    """cuBLASLt's or oneDNN's own fused call, where there is one."""
    epilogue = workload.epilogue
    if device == "cpu" and epilogue is workloads.bias_gelu:
        return lambda a, b, bias: torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "gelu", [], "tanh")
    if device == "cpu" and epilogue is workloads.bias_residual:
        return lambda a, b, bias, residual: torch.ops.mkldnn._linear_pointwise.binary(a, residual, b.T, bias, "add")
    if epilogue is workloads.bias_gelu:
        return lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
    if workload.dtype == torch.float8_e4m3fn:
        return lambda a, b, rows, columns, bias: torch._scaled_mm(a, b, rows, columns, bias, out_dtype=torch.bfloat16)
    return None


def in_float64(epilogue: Callable[..., Any], a: Tensor, b: Tensor, *arguments: Any) -> Any:
    widened = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    with unittest.mock.patch.object(Tensor, "float", Tensor.double):
        return epilogue(a.double() @ b.double(), *widened)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def relative_error(found: Tensor, exact: Tensor) -> float:
    """In the L2 norm, and infinite unless the two have their NaNs and infinities in the same places."""
    found, exact = found.double(), exact.double()
    special = ~exact.isfinite()
    if not torch.equal(found[special].nan_to_num(0.5), exact[special].nan_to_num(0.5)):
        return math.inf
    difference = float(torch.where(special, 0, found - exact).norm())
    return math.inf if math.isnan(difference) else difference / (float(torch.where(special, 0, exact).norm()) or 1)


def check_accuracy(found: Any, plain: Any, exact: Any) -> None:
    """Postlude's promise: at most 1.1 times eager PyTorch's error, plus 1e-6."""
    for index, (ours, theirs, truth) in enumerate(zip(*map(as_tuple, (found, plain, exact)), strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise AssertionError(f"result {index} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}")
        error, allowed = relative_error(ours, truth), 1.1 * relative_error(theirs, truth) + 1e-6
        if error > allowed or math.isinf(error):
            raise AssertionError(f"result {index} has a relative error of {error:.2e}, and {allowed:.2e} is allowed")
