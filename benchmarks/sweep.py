"""Sweeps M over the projections of three public models, with bias and GELU, on a GPU.

Each figure is Postlude's time divided by that of the faster of eager PyTorch and torch.compile.
"""

import argparse
import concurrent.futures
import json
import pathlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import peers
import postlude
import timing
import workloads

# (N, K)
PROJECTIONS = {
    "GPT-2": [(2304, 768), (3072, 768), (768, 3072)],
    "BERT-large": [(1024, 1024), (4096, 1024), (1024, 4096)],
    "Llama-3-8B": [(6144, 4096), (14336, 4096), (4096, 14336)],
}
ROWS = [1, 7, 33, 64, 129, 256, 511, 1024, 2049, 4096, 16384]


def eager(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(a, b.T, bias), approximate="tanh")


def measure(n: int, k: int, options: argparse.Namespace) -> dict[int, dict[str, float]]:
    fused = postlude.fuse(workloads.bias_gelu)
    compiled = torch.compile(eager, dynamic=True)
    sets = [workloads.Workload("", workloads.bias_gelu, max(ROWS), n, k, "r").inputs("cuda") for _ in range(4)]
    inputs = {m: [(a[:m].clone(), b, bias) for a, b, bias in sets] for m in ROWS}
    variants = {m: {"postlude": fused} for m in ROWS}
    for m in ROWS:
        schedules = fused._request(*inputs[m][0]).launches()[0].schedules[: options.schedules]
        variants[m].update({name: fused._with_switches(schedule=name) for name in schedules})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        requests = [variant._request(*inputs[m][0]) for m in ROWS for variant in variants[m].values()]
        list(pool.map(lambda request: request.compile(), requests))

    results = {}
    for m, input_sets in inputs.items():
        plain, exact = eager(*input_sets[0]), peers.in_float64(workloads.bias_gelu, *input_sets[0])
        for variant in variants[m].values():
            peers.check_accuracy(variant(*input_sets[0]), plain, exact)
        contestants: dict[str, Callable[..., Any]] = {"eager": eager, "compile": compiled, **variants[m]}
        timers = {name: timing.gpu_timer(call, input_sets, options.window) for name, call in contestants.items()}
        seconds, ratios = timing.race(timers, options.rounds)
        best = min(ratios["eager"], ratios["compile"])
        results[m] = {"seconds": seconds * best, **{name: ratios[name] / best for name in variants[m]}}
    return results


def plot(results: dict[str, dict[int, dict[str, float]]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="M", ylabel="time / the faster of eager and torch.compile")
    for index, (label, by_rows) in enumerate(results.items()):
        ratios = [by_rows[m]["postlude"] for m in ROWS]
        axes.plot(ROWS, ratios, "os^"[index % 3] + "-", color=f"C{index // 3}", markersize=4, linewidth=1, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_title(f"gelu(a @ b + bias) in bfloat16 on an {torch.cuda.get_device_name()}; lower is better")
    figure.legend(loc="outside right center", fontsize="small", title="N x K")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=0.02, help="seconds to warm up, and to time, in a round")
    parser.add_argument("--schedules", type=int, default=0, metavar="N", help="also race the N likeliest schedules")
    parser.add_argument("--plot", type=pathlib.Path, metavar="PNG", help="needs Matplotlib")
    parser.add_argument("--json", type=pathlib.Path, metavar="FILE")
    options = parser.parse_args()
    torch.manual_seed(0)
    print("| N x K | " + " | ".join(map(str, ROWS)) + " |\n" + "|---" * (len(ROWS) + 1) + "|")
    results = {}
    for model, projections in PROJECTIONS.items():
        for n, k in projections:
            label = f"{model} {n}x{k}"
            results[label] = measure(n, k, options)
            print(f"| {label} | " + " | ".join(f"{results[label][m]['postlude']:.2f}" for m in ROWS) + " |", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
