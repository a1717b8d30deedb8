"""The README's example: a gated MLP and its residual, whose three products take two kernels."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import postlude

WIDTH, HIDDEN = 768, 2048
CHECKED_ROWS = 128  # the reference target is an interpreter


def mlp(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def milliseconds(call: Callable[[], object], on_gpu: bool) -> float:
    """A GPU's calls are queued many at a time, so that the host's share is hidden."""
    count = 200 if on_gpu else 2
    start = time.perf_counter()
    for _ in range(count):
        call()
    if on_gpu:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype, tokens = ("cuda", torch.bfloat16, 8192) if on_gpu else ("cpu", torch.float32, 1024)
    torch.manual_seed(0)
    x = torch.randn(tokens, WIDTH, device=device, dtype=dtype)
    gate, up = torch.randn(2, HIDDEN, WIDTH, device=device, dtype=dtype) / WIDTH**0.5
    down = torch.randn(WIDTH, HIDDEN, device=device, dtype=dtype) / HIDDEN**0.5

    fused = postlude.jit(mlp)
    print(f"A gated MLP for {tokens} tokens on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}\n")
    print(fused.explain(x, gate, up, down), end="\n\n")

    calls: dict[str, Callable[[], torch.Tensor]] = {
        "fused": lambda: fused(x, gate, up, down),
        "unfused": lambda: mlp(x, gate, up, down),
    }
    exact = torch.empty(CHECKED_ROWS, WIDTH, device=device, dtype=torch.float64)
    fused.with_options(target="reference")(x[:CHECKED_ROWS], gate, up, down, out=exact)
    errors = {name: relative_error(call()[:CHECKED_ROWS], exact) for name, call in calls.items()}

    # Taking turns spreads a change of clock speed over both.
    rounds = [{name: milliseconds(call, on_gpu) for name, call in calls.items()} for _ in range(9)]
    for name in calls:
        median = statistics.median(times[name] for times in rounds)
        print(f"{name:8}{median:9.3f} ms   relative error against the reference {errors[name]:.1e}")
    if not errors["fused"] <= 1.1 * errors["unfused"] + 1e-6:
        sys.exit("the fused result is less accurate than PyTorch's")


if __name__ == "__main__":
    main()
