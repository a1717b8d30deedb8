"""Interleaved timing in the steady state. See docs/performance.md for why each step is there."""

import ctypes
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Timer = Callable[[], float]  # seconds for one call


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


def gpu_timer(function: Callable[..., Any], input_sets: Sequence[Any], window: float) -> Timer:
    """Replays a CUDA graph for `window` seconds, so that the clock settles, and times as long again."""
    for inputs in input_sets:
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also empty the allocator's cache, which takes longer than timing a short kernel does.
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        graph.capture_begin()
        try:
            for inputs in input_sets:
                function(*inputs)
        finally:  # a capture that is left open would fail every later one
            graph.capture_end()

    def replay(untimed: int, timed: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for index in range(untimed + timed):
            if index == untimed:
                start.record()
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / timed

    replays = math.ceil(window / replay(1, 2))
    return lambda: replay(replays, replays) / len(input_sets)


def cpu_timer(function: Callable[..., Any], input_sets: Sequence[Any]) -> Timer:
    def measure() -> float:
        start = time.perf_counter()
        for inputs in input_sets:
            function(*inputs)
        return (time.perf_counter() - start) / len(input_sets)

    measure()
    return measure


def step_timer(function: Callable[[], Any], on_gpu: bool) -> Timer:
    """For a step of many milliseconds. On a GPU, two untimed steps settle the clock and fill the queue."""
    if not on_gpu:
        return cpu_timer(function, [()])

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for index in range(5):
            if index == 2:
                start.record()
            function()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / 3

    return measure


def machine(on_gpu: bool) -> str:
    cpu = f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads"
    return f"{torch.cuda.get_device_name() if on_gpu else cpu}, PyTorch {torch.__version__}"


def keep_freed_memory_mapped() -> None:
    """Page faults on fresh outputs would otherwise swamp the differences."""
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    for parameter, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 32 << 20), (mmap_max, 0)):
        ctypes.CDLL(None).mallopt(parameter, value)


def race(timers: Mapping[str, Timer], rounds: int) -> tuple[float, dict[str, float]]:
    """The first contestant's median time, and each one's median ratio to it, round by round."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    baseline = next(iter(times.values()))
    ratios = {name: statistics.median(x / y for x, y in zip(own, baseline, strict=True)) for name, own in times.items()}
    return statistics.median(baseline), ratios
