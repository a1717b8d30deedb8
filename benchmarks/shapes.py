"""Races bare bfloat16 products against cuBLAS on a GPU, at shapes that a seed draws.

Each figure is Postlude's time divided by cuBLAS's in the same round. Results are checked first. --schedules also times
other schedules, and --times writes them down for calibrate.cpp. Report only on a seed that was not used for that.
"""

import argparse
import concurrent.futures
import dataclasses
import math
import pathlib
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import peers
import postlude
import timing

# Hidden, attention and MLP widths of public models, from MiniLM to Llama 3 8B.
WIDTHS = (
    *(384, 512, 576, 768, 896, 1024, 1152, 1280, 1536, 2048, 2304, 2560, 2880, 3072, 3584),
    *(4096, 4864, 5120, 5632, 6144, 6912, 8192, 8960, 9216, 11008, 13824, 14336),
)
MOST_TOKENS = 16384
LAYOUTS = ("forward", "input_gradient", "weight_gradient")
INPUT_SETS = 4
FINALISTS = 5  # the fastest schedules in a quick screening, which are then timed as the default is

Inputs = tuple[Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class Shape:
    layout: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.layout}:{self.m}x{self.n}x{self.k}"

    @staticmethod
    def parse(text: str) -> "Shape":
        layout, _, sizes = text.partition(":")
        if layout not in LAYOUTS:
            raise ValueError(layout)
        return Shape(layout, *map(int, sizes.split("x")))

    def inputs(self, make: Callable[..., Tensor] = torch.randn, device: str = "cuda") -> Inputs:
        """As a linear layer has them: x @ w.T, dy @ w, and dy.T @ x."""

        def matrix(rows: int, columns: int, transposed: bool) -> Tensor:
            stored = make((columns, rows) if transposed else (rows, columns), dtype=torch.bfloat16, device=device)
            return stored.T if transposed else stored

        return matrix(self.m, self.k, self.layout == LAYOUTS[2]), matrix(self.k, self.n, self.layout == LAYOUTS[0])


def draw(seed: int, count: int) -> list[Shape]:
    """The layouts take turns, and the logarithm of the number of tokens is uniform."""
    generator = random.Random(seed)
    shapes = []
    for index in range(count):
        tokens = round(MOST_TOKENS ** generator.random())
        first, second = generator.choices(WIDTHS, k=2)
        layout = LAYOUTS[index % len(LAYOUTS)]
        shapes.append(Shape(layout, *((first, second, tokens) if layout == LAYOUTS[2] else (tokens, first, second))))
    return shapes


def variants_of(shape: Shape, schedules: int) -> dict[str, Any]:
    """The default plan, which comes first, and the likeliest other schedules, each with its likeliest subtile."""
    fused = postlude.fuse("accum")
    names: dict[str, str] = {}
    for name in fused._request(*shape.inputs(torch.empty)).launches()[-1].schedules:
        names.setdefault(name.partition("/")[0], name)
    default, *others = names.values()
    return {default: fused, **{name: fused._with_switches(schedule=name) for name in others[:schedules]}}


def compile_all(variants: dict[Shape, dict[str, Any]]) -> None:
    """Calls each variant once, on all of the host's cores."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = []
        for shape, named in variants.items():
            a, b = shape.inputs(torch.empty)
            out = a.new_empty(shape.m, shape.n)
            jobs += [pool.submit(variant, a, b, out=out) for variant in named.values()]
        for job in jobs:
            job.result()


def replayed(function: Callable[..., Any], input_sets: Sequence[Inputs], out: Tensor, window: float) -> timing.Timer:
    """A short product is repeated within the graph, or the host's launches would be timed instead."""
    a, b = input_sets[0]
    least_seconds = max(2 * a.numel() * b.shape[1] / 1e15, 2 * (a.numel() + b.numel() + out.numel()) / 5e12)
    repeats = min(8, math.ceil(100e-6 / (len(input_sets) * least_seconds)))
    return timing.gpu_timer(lambda a, b: function(a, b, out=out), list(input_sets) * repeats, window)


def screen(variants: dict[str, Any], input_sets: Sequence[Inputs], out: Tensor) -> dict[str, float]:
    """Times many schedules briefly, one straight after another, so that the card stays at its power limit."""
    timers = {name: replayed(variant, input_sets, out, 1e-3) for name, variant in variants.items()}
    rounds = [{name: timers[name]() for name in random.sample(list(timers), len(timers))} for _ in range(3)]
    return {name: statistics.mean(times[name] for times in rounds[1:]) for name in timers}


def measure(shape: Shape, variants: dict[str, Any], options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The seconds that cuBLAS and each schedule take, in the "race" and in the "screening" before it."""
    input_sets = [shape.inputs() for _ in range(INPUT_SETS)]
    a, b = input_sets[0]
    plain, exact = a @ b, a.double() @ b.double()
    out = torch.empty_like(plain)

    screened = screen(variants, input_sets, out) if len(variants) > 1 else {}
    default = next(iter(variants))
    finalists = {name: variants[name] for name in (default, *sorted(screened, key=screened.__getitem__)[:FINALISTS])}
    for variant in finalists.values():
        peers.check_accuracy(variant(a, b, out=out.fill_(math.nan)), plain, exact)
    contestants = {"cuBLAS": torch.mm, **finalists}
    timers = {name: replayed(call, input_sets, out, options.window) for name, call in contestants.items()}
    seconds, ratios = timing.race(timers, options.rounds)
    return {"race": {name: seconds * ratio for name, ratio in ratios.items()}, "screening": screened}


def record(path: pathlib.Path, shape: Shape, times: dict[str, dict[str, float]]) -> None:
    card = torch.cuda.get_device_properties()
    gigabytes_a_second = 2 * card.memory_clock_rate * card.memory_bus_width // 8 // 10**6
    prefix = card.multi_processor_count, gigabytes_a_second, *dataclasses.astuple(shape)
    with path.open("a") as file:
        for method, named in times.items():
            for name, seconds in named.items():
                print(*prefix, method, name, f"{seconds:.4e}", file=file)


def summary(label: str, ratios: Sequence[float]) -> str:
    return (
        f"{label}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}, "
        f"{sum(ratio > 1.05 for ratio in ratios)} of {len(ratios)} over 1.05"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=96, help="how many shapes to draw")
    parser.add_argument("--only", nargs="+", type=Shape.parse, metavar="LAYOUT:MxNxK", help="these shapes instead")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=0.05, help="seconds to warm up, and to time, in a round")
    parser.add_argument("--schedules", type=int, default=0, metavar="N", help="also time the N next likeliest")
    parser.add_argument("--times", type=pathlib.Path, metavar="FILE", help="append every time that was measured")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.manual_seed(options.seed)
    shapes = options.only or draw(options.seed, options.count)
    variants = {shape: variants_of(shape, options.schedules) for shape in shapes}
    compile_all(variants)
    print(timing.machine(True), end="\n\n")
    print("| Shape | cuBLAS, us | Postlude | Schedule | Fastest | Schedule |\n" + "|---" * 6 + "|")
    ratios = {}
    for shape in variants:
        times = measure(shape, variants[shape], options)
        (_, vendor), *own = times["race"].items()
        ratios[shape] = own[0][1] / vendor
        cells = [f"{seconds / vendor:.2f} | {name}" for name, seconds in (own[0], min(own, key=lambda x: x[1]))]
        print(f"| {shape} | {vendor * 1e6:.1f} | {' | '.join(cells)} |", flush=True)
        if options.times:
            record(options.times, shape, times)
    print()
    for layout in LAYOUTS:
        if own_ratios := [ratio for shape, ratio in ratios.items() if shape.layout == layout]:
            print(summary(layout, own_ratios))
    print(summary("all", list(ratios.values())))


if __name__ == "__main__":
    main()
