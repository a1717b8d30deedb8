"""Races whole layers under `postlude.jit` against their bare products, eager PyTorch, torch.compile and its kernels.

Every figure is a time divided by the bare, dense products' in the same round, so lower is better. Results are checked
first. A case or contestant that fails prints its error, and the race goes on. On the CPU, `nearest` also races faiss's
exact search, after `pip install faiss-cpu`.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import checkpoints
import layer_peers
import layers
import postlude
import timing
from layer_peers import Inputs, Repacked
from layers import Layer, Make

PEERS = ("eager", "compile", "pytorch", "faiss")
FORMAT_GOALS = {4: 0.5, 8: 0.6}  # by the bits of a weight

Shape = tuple[int, int, int]


def parse_shape(text: str) -> Shape:
    m, n, k = map(int, text.split("x"))
    return m, n, k


def parse_options(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="bfloat16 on a GPU, else float32")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME[:MxNxK]", help="layers or formats; quantised ones take another shape"
    )
    parser.add_argument("--formats", action="store_true", help="race a linear layer over each checkpoint format")
    parser.add_argument(
        "--shape", nargs="+", type=parse_shape, default=[(1, 28672, 4096)], metavar="MxNxK", help="for --formats"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="with no names, none")
    parser.add_argument("--rounds", type=int, help="5 on a GPU and 25 on a CPU, by default")
    parser.add_argument("--window", type=float, default=0.1, help="seconds to warm up, and to time, in a GPU round")
    parser.add_argument("--schedules", type=int, default=0, metavar="N", help="also race the N likeliest schedules")
    parser.add_argument("--digits", type=int, default=2, help="after the point")
    return parser.parse_args(words)


def resized(layer: Layer, m: int, n: int, k: int) -> Layer:
    groups = k // 128
    inputs: dict[Any, Callable[[Make], tuple[Any, ...]]] = {
        layers.int4_swiglu: layers.int4_layer("", m, n, k, 0).inputs,
        layers.int8_swiglu: layers.int8_layer("", m, n, k, 0).inputs,
        layers.awq_residual: lambda r: (
            (r.x(m, k), r.bits(k, n // 8), r.bits(groups, n // 8), r.scales(groups, n), r.x(m, n))
        ),
        layers.block_fp8: lambda r: (
            (r.fp8(m, k), r.scales(m, groups).float(), r.fp8(n, k), r.scales(n // 128, groups).float())
        ),
        layers.dynamic_fp8: lambda r: (r.x(m, k), r.fp8(n, k), r.scales(1, n).float()),
    }
    if layer.function not in inputs:
        raise SystemExit(f"{layer.name} runs only at its own shape")
    return dataclasses.replace(
        layer, name=f"{layer.name}:{m}x{n}x{k}", inputs=inputs[layer.function], bare=((m, n, k),)
    )


def format_layer(name: str, m: int, n: int, k: int) -> Layer:
    layout, seeds = checkpoints.FORMATS[name], itertools.count()

    def inputs(r: Make) -> tuple[Any, ...]:
        return r.x(m, k), *layout.tensors(n, k, r.device, r.dtype, next(seeds))

    return Layer(f"{name}:{m}x{n}x{k}", layout.linear, inputs, ((m, n, k),), FORMAT_GOALS[layout.bits])


@dataclasses.dataclass
class Case:
    layer: Layer
    pytorch: Repacked | None
    inputs: Inputs = ()
    variants: dict[str, postlude.Fused] = dataclasses.field(default_factory=dict)


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    own, other = (layers.GPU, layers.CPU) if options.device == "cuda" else (layers.CPU, layers.GPU)
    suite = {layer.name: layer for layer in other + own}
    known = checkpoints.FORMATS if options.formats else suite
    cases = []
    for choice in options.only or (known if options.formats else [layer.name for layer in own]):
        name, _, shape = choice.partition(":")
        if name not in known:
            raise SystemExit(f"there is no {name}; there are {', '.join(known)}")
        if options.formats:
            shapes = [parse_shape(shape)] if shape else options.shape
            cases += [Case(format_layer(name, *each), layer_peers.FOR_FORMATS.get(name)) for each in shapes]
        else:
            layer = resized(suite[name], *parse_shape(shape)) if shape else suite[name]
            cases.append(Case(layer, layer_peers.for_layer(layer, options.device)))
    return cases


class Race:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.on_gpu = options.device == "cuda"
        self.make = Make(options.device, getattr(torch, options.dtype or ("bfloat16" if self.on_gpu else "float32")))
        self.failures: list[str] = []

    @contextlib.contextmanager
    def surviving(self, *names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(", ".join(names))
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {str(error)[:1500]}"
            print(f"{self.failures[-1]} failed: {message}", file=sys.stderr, flush=True)

    def compile(self, cases: Sequence[Case]) -> None:
        """Traces the cases in turn, and compiles all of their kernels in parallel."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for case in cases:
                with self.surviving(case.layer.name):
                    case.inputs = case.layer.inputs(self.make)
                    fused = postlude.jit(case.layer.function, target=self.options.target)
                    launches = fused._request(*case.inputs).launches()
                    schedules = max((launch.schedules for launch in launches), key=len)[: self.options.schedules]
                    case.variants = {"postlude": fused} | {x: fused._with_switches(schedule=x) for x in schedules}
                for name, variant in list(case.variants.items()):
                    # A compiler's error is not read here, as the first call raises it again.
                    with self.surviving(case.layer.name, name):
                        pool.submit(variant._request(*case.inputs).compile)

    def timers(self, case: Case) -> tuple[dict[str, timing.Timer], set[str]]:
        """The bare products' comes first. Also names those whose results are wrong, which are timed all the same."""
        layer, count = case.layer, 4 if self.on_gpu else 2
        timer = functools.partial(timing.gpu_timer, window=self.options.window) if self.on_gpu else timing.cpu_timer
        input_sets = [case.inputs, *(layer.inputs(self.make) for _ in range(count - 1))]
        truth = layer_peers.Truth(layer, case.inputs)
        timers = {"bare": timer(layer_peers.bare, [layer_peers.bare_inputs(self.make, layer.bare) for _ in input_sets])}
        wrong = set(case.variants)
        for name, variant in case.variants.items():
            with self.surviving(layer.name, name):
                timers[name] = timer(variant, input_sets)
                truth.check(variant, case.inputs)
                wrong.remove(name)
        if {"compile", "pytorch"} & set(self.options.peers):
            torch.compiler.reset()
        for name in self.options.peers:
            with self.surviving(layer.name, name):
                if name == "eager":
                    timers[name] = timer(layer.function, input_sets)
                elif name == "compile" and layer_peers.can_compile(layer, self.make.dtype):
                    timers[name] = timer(torch.compile(layer.function, dynamic=False), input_sets)
                elif name == "pytorch" and case.pytorch:
                    function, repack = case.pytorch
                    repacked = [repack(*inputs) for inputs in input_sets]
                    truth.check_peer(function, repacked[0])
                    timers[name] = timer(function, repacked)
                elif name == "faiss" and (search := layer_peers.faiss_search(layer, case.inputs)):
                    function, repack = search
                    repacked = [repack(*inputs) for inputs in input_sets]
                    truth.check_peer(function, repacked[0])
                    timers[name] = timer(function, repacked)
        return timers, wrong

    def row(self, case: Case) -> str:
        options, fused = self.options, case.variants["postlude"]
        timers, wrong = self.timers(case)
        seconds, ratios = timing.race(timers, options.rounds or (5 if self.on_gpu else 25))

        def figure(name: str, digits: int) -> str:
            return f"{ratios[name]:.{digits}f}{' WRONG' * (name in wrong)}" if name in ratios else ""

        report = fused.explain(*case.inputs)
        cells = [
            case.layer.name,
            f"{seconds * 1e6:.0f}",
            *(figure(name, options.digits) for name in (*options.peers, "postlude")),
            f"{case.layer.goal:.2f}",
            str(report.kernels),
            f"{report.workspace_bytes / 2**20:.1f}",
            "; ".join(launch.description for launch in fused._request(*case.inputs).launches()),
        ]
        if options.schedules:
            cells.append(", ".join(f"{name} {figure(name, 3)}" for name in case.variants if name != "postlude"))
        return "| " + " | ".join(cells) + " |"

    def run(self, cases: list[Case]) -> None:
        self.compile(cases)
        columns = [
            "Layer",
            "Bare, us",
            *self.options.peers,
            "Postlude",
            "Goal",
            "Kernels",
            "Workspace, MiB",
            "Schedule",
        ]
        columns += ["Other schedules"] * bool(self.options.schedules)
        print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
        while cases:
            case = cases.pop(0)  # so that its inputs are freed
            with self.surviving(case.layer.name):
                if self.on_gpu:
                    torch.cuda.empty_cache()  # a capture cannot reclaim the memory of the last case's graphs
                if case.variants:
                    print(self.row(case), flush=True)


def main(words: Sequence[str] | None = None) -> int:
    options = parse_options(words)
    torch.manual_seed(0)
    print(timing.machine(options.device == "cuda"), end="\n\n")
    race = Race(options)
    race.run(chosen_cases(options))
    if race.failures:
        print(f"\nFailed: {'; '.join(race.failures)}")
    return 1 if race.failures else 0


if __name__ == "__main__":
    timing.keep_freed_memory_mapped()
    sys.exit(main())
