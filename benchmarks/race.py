"""Races Postlude against the bare GEMM, eager PyTorch, torch.compile and the vendor's fused call.

Every figure is a time divided by the bare GEMM's in the same round, so lower is better. Results are checked first.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import exported_peers
import peers
import postlude
import timing
import workloads
from workloads import Workload

PEERS = ("eager", "compile", "vendor")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--only", nargs="+", metavar="NAME[:MxNxK]", help="workloads, each at its own shape or another")
    parser.add_argument("--peers", nargs="*", choices=(*PEERS, "tuned", *exported_peers.FORMATS), default=PEERS)
    parser.add_argument("--rounds", type=int, help="5 on a GPU and 25 on a CPU, by default")
    parser.add_argument("--window", type=float, default=0.1, help="seconds to warm up, and to time, in a GPU round")
    parser.add_argument("--schedules", type=int, default=0, metavar="N", help="also race the N likeliest schedules")
    parser.add_argument("--digits", type=int, default=2, help="after the point")
    options = parser.parse_args()
    if options.device != "cuda" and set(options.peers) & set(exported_peers.FORMATS):
        parser.error("the exports are peers only on a Hopper GPU")
    return options


def chosen_workloads(options: argparse.Namespace) -> list[Workload]:
    listed = workloads.GPU + workloads.GPU_CORNERS if options.device == "cuda" else workloads.CPU
    suite = {workload.name: workload for workload in listed}
    chosen = []
    for name, _, shape in (choice.partition(":") for choice in options.only or suite):
        if name not in suite:
            raise SystemExit(f"there is no workload {name}; there are {', '.join(suite)}")
        workload = suite[name]
        if shape:
            m, n, k = map(int, shape.split("x"))
            workload = dataclasses.replace(workload, name=f"{name}:{shape}", m=m, n=n, k=k)
        chosen.append(workload)
    return chosen


def own_contestants(workload: Workload, inputs: Any, options: argparse.Namespace) -> dict[str, Callable[..., Any]]:
    fused = postlude.fuse(workload.epilogue, target=options.target)
    schedules = max((launch.schedules for launch in fused._request(*inputs).launches()), key=len)
    variants = {
        "postlude": fused,
        **{name: fused._with_switches(schedule=name) for name in schedules[: options.schedules]},
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda request: request.compile(), [variant._request(*inputs) for variant in variants.values()]))
    plain, exact = peers.eager(workload)(*inputs), peers.in_float64(workload.epilogue, *inputs)
    for variant in variants.values():
        peers.check_accuracy(variant(*inputs), plain, exact)
    return dict(variants)


def run(workload: Workload, options: argparse.Namespace) -> str:
    on_gpu = options.device == "cuda"
    input_sets = [workload.inputs(options.device) for _ in range(4 if on_gpu else 2)]
    makers = {
        "eager": peers.eager,
        "compile": peers.compiled,
        "tuned": lambda workload: postlude.fuse(workload.epilogue, target=options.target, tune=True),
        "vendor": functools.partial(peers.vendor, device=options.device),
        **{name: functools.partial(exported_peers.contestant, format=name) for name in exported_peers.FORMATS},
    }
    contestants: dict[str, Any] = {"bare": peers.bare, **own_contestants(workload, input_sets[0], options)}
    contestants.update({name: makers[name](workload) for name in options.peers})  # type: ignore[operator]
    timer = functools.partial(timing.gpu_timer, window=options.window) if on_gpu else timing.cpu_timer
    timers = {name: timer(function, input_sets) for name, function in contestants.items() if function is not None}
    seconds, ratios = timing.race(timers, options.rounds or (5 if on_gpu else 25))
    cells = [f"{ratios[name]:.{options.digits}f}" if name in ratios else "" for name in (*options.peers, "postlude")]
    schedules = [f"{name} {ratio:.3f}" for name, ratio in ratios.items() if name[0].isdigit()]
    return " | ".join(
        ["", workload.name, f"{seconds * 1e6:.0f}", *cells, f"{workload.goal:.2f}", ", ".join(schedules)]
    ).strip()


def main() -> None:
    options = parse_options()
    timing.keep_freed_memory_mapped()
    torch.manual_seed(0)
    print(timing.machine(options.device == "cuda"), end="\n\n")
    columns = ["Workload", "Bare, us", *options.peers, "Postlude", "Goal"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for workload in chosen_workloads(options):
        print(run(workload, options), flush=True)


if __name__ == "__main__":
    main()
