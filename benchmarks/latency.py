"""Times what happens on the host: first calls, the same from the disk cache, a warm call, and a new size."""

import argparse
import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import peers
import postlude
import timing
import workloads

WIDTH = 256


def first_calls(device: str) -> None:
    """Less the time that the kernels themselves run."""
    seconds = {}
    for workload in workloads.GPU if device == "cuda" else workloads.CPU:
        inputs = workload.inputs(device)
        peers.eager(workload)(*inputs)  # starts the framework and the driver
        fused = postlude.fuse(workload.epilogue)
        first, second = (host_seconds(fused, inputs, 1) for _ in range(2))
        seconds[workload.name] = first - second
    print(", ".join(f"{name} {value:.3f}" for name, value in seconds.items()))
    print(
        f"median {statistics.median(seconds.values()):.3f} s, most {max(seconds.values()):.3f} s, {postlude.stats()}\n"
    )


def host_seconds(function: Callable[..., Any], inputs: Any, calls: int) -> float:
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*inputs)
    return (time.perf_counter() - start) / calls


def warm_calls(device: str) -> None:
    """On a product so small that the device never keeps the host waiting."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((8, 8), (8, 8), (8,)))
    fused = postlude.fuse(lambda accum, bias: F.gelu(accum + bias))
    transposed = x, weight.T, bias
    config = types.SimpleNamespace(scale=2.0, shift=1.0, training=False)
    stateful = postlude.fuse(lambda accum, bias: F.gelu(accum * config.scale + config.shift * config.training + bias))
    timers = {
        "eager": lambda: host_seconds(lambda x, w, bias: F.gelu(F.linear(x, w, bias)), (x, weight, bias), 200),
        "postlude": lambda: host_seconds(fused, transposed, 200),
    }
    seconds, ratios = timing.race(timers, 51)
    print(f"A warm call takes {ratios['postlude']:.2f} times eager's {seconds * 1e6:.1f} us on the host.")
    timers = {"stateless": timers["postlude"], "stateful": lambda: host_seconds(stateful, transposed, 200)}
    seconds, ratios = timing.race(timers, 51)
    print(f"Reading three attributes adds {(ratios['stateful'] - 1) * seconds * 1e6:.1f} us to it.")


def new_sizes(device: str) -> None:
    """The first call at each size against the second, once the sizes on either side have had their kernels compiled."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((WIDTH, WIDTH), (WIDTH,)))
    functions = {
        "Bias and GELU": lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        "`x.sum() / len(x)`": lambda x, weight, bias: F.linear(x, weight, bias).sum() / len(x),
    }
    print("\n| A new size adds, us | Size | Inference | Forward | Backward |\n" + "|---" * 5 + "|")
    for (name, function), is_batch in itertools.product(functions.items(), (False, True)):
        fused, extra = postlude.jit(function), []
        for size in (*range(2, 200, 2), *range(3, 200, 2)):
            x = torch.randn((size, 2, WIDTH) if is_batch else (size, WIDTH), device=device, dtype=dtype)
            first, second = (passes(fused, (x, weight, bias)) for _ in range(2))
            extra += [list(map(operator.sub, first, second))] * (size % 2)
        cells = " | ".join(f"{statistics.median(column) * 1e6:.0f}" for column in zip(*extra, strict=True))
        print(f"| {name} | {'Batch' if is_batch else 'M'} | {cells} |")


def passes(function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[float]:
    """The host's seconds for a call without gradients, for one with them, and for that one's backward pass."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    results: list[torch.Tensor] = []
    return [
        host_seconds(function, inputs, 1),
        host_seconds(lambda *leaves: results.append(function(*leaves)), leaves, 1),
        host_seconds(lambda result: torch.autograd.grad(result, leaves, result), results, 1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--first-calls", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_calls:
        return first_calls(options.device)
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Seconds for a first call, with an empty cache:", "In a new process, from the disk cache:"):
            print(title, flush=True)
            command = [sys.executable, __file__, "--first-calls", "--device", options.device]
            subprocess.run(command, env={**os.environ, "POSTLUDE_CACHE_DIR": cache}, check=True)
    warm_calls(options.device)
    return new_sizes(options.device)


if __name__ == "__main__":
    main()
