"""How the CPU target's time and memory grow with the rows, and how its time falls with the threads."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import peers
import postlude
import timing
import workloads
from workloads import Workload

SUITE = {workload.name: workload for workload in workloads.CPU}


def checked(workload: Workload, inputs: Any) -> postlude.Fused:
    fused = postlude.fuse(workload.epilogue)
    peers.check_accuracy(fused(*inputs), peers.eager(workload)(*inputs), peers.in_float64(workload.epilogue, *inputs))
    return fused


def by_rows(workload: Workload, rounds: int) -> str:
    """The shorter product runs on ten sets of inputs in turn, so that the two find the caches equally cold."""
    short = [workload.inputs("cpu") for _ in range(10)]
    tall = dataclasses.replace(workload, m=10 * workload.m).inputs("cpu")
    fused = checked(workload, short[0])
    _, ratios = timing.race({"short": timing.cpu_timer(fused, short), "tall": timing.cpu_timer(fused, [tall])}, rounds)
    workspace = (fused.explain(*inputs).workspace_bytes for inputs in (short[0], tall))
    return f"| {workload.name} | {ratios['tall']:.1f} | {' | '.join(map(str, workspace))} |"


def by_threads(workload: Workload, counts: list[int], rounds: int) -> str:
    inputs = workload.inputs("cpu")

    def on(threads: int, function: Callable[..., Any]) -> float:
        torch.set_num_threads(threads)
        return timing.cpu_timer(function, [inputs])()

    timers: dict[str, timing.Timer] = {}
    for threads in counts:
        torch.set_num_threads(threads)  # a plan is made for the count at its first call
        timers[f"postlude {threads}"] = functools.partial(on, threads, checked(workload, inputs))
        timers[f"bare {threads}"] = functools.partial(on, threads, peers.bare)
    _, ratios = timing.race(timers, rounds)
    cells = [f"{1 / ratios[f'postlude {n}']:.1f} ({ratios['bare 1'] / ratios[f'bare {n}']:.1f})" for n in counts[1:]]
    return f"| {workload.name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITE, default=["gpt2_gelu", "gelu_backward", "minilm_layer_norm"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    timing.keep_freed_memory_mapped()
    torch.manual_seed(0)
    print("| Workload | Time at ten times the rows | Workspace, bytes | At ten times the rows |\n" + "|---" * 4 + "|")
    for name in options.only:
        print(by_rows(SUITE[name], options.rounds), flush=True)
    most = torch.get_num_threads()
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    print("\nSpeed over one thread's, with the bare GEMM's in brackets:\n")
    print(f"| Threads | {' | '.join(map(str, counts[1:]))} |\n" + "|---" * len(counts) + "|")
    for name in options.only:
        print(by_threads(SUITE[name], counts, options.rounds), flush=True)


if __name__ == "__main__":
    main()
