"""Times the compiler on one function of many decoder layers. Each figure is for one layer, so it should be flat.

Times are the process's own processor time, which leaves out the host compiler's and what other processes take.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import postlude
from postlude import formats

HEAD_SIZE, CONTEXT, TOKENS, GROUP_SIZE = 64, 128, 8, 128


def linear(x: Tensor, weight: Any) -> Tensor:
    return F.linear(x, formats.int4(*weight) if isinstance(weight, tuple) else weight)


def heads_of(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (-1, HEAD_SIZE)).transpose(0, 1)


def decoder(x: Tensor, layers: Sequence[Any], positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    """A layer with no cache attends to the call's own tokens, as in training."""

    def rotate(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    for (first_gain, second_gain), (*projections, output, gate, up, down), cache in layers:
        normed = F.rms_norm(x, first_gain.shape, first_gain)
        query, key, value = (heads_of(linear(normed, weight)) for weight in projections)
        query, key = rotate(query), rotate(key)
        if cache:
            cache[0][:, positions], cache[1][:, positions] = key, value
            key, value = cache
        attended = (query @ key.mT * HEAD_SIZE**-0.5 + mask).softmax(-1) @ value
        x = x + linear(attended.transpose(0, 1).flatten(1), output)
        normed = F.rms_norm(x, second_gain.shape, second_gain)
        x = x + linear(F.silu(linear(normed, gate)) * linear(normed, up), down)
    return x


def decoder_inputs(depth: int, kind: str, width: int = 128, **place: Any) -> tuple[Any, ...]:
    """`kind` is "plain", "int4" or "training". `place` is a device and a dtype."""
    trains = kind == "training"

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, **place) * scale).requires_grad_(trains)

    def weight(n: int, k: int) -> Any:
        if kind != "int4":
            return normal(n, k, scale=0.5 * k**-0.5)
        packed = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, device=place.get("device"))
        return packed, normal(n, k // GROUP_SIZE, scale=0.1 * k**-0.5)

    def layer() -> tuple[Any, ...]:
        shapes = [(width, width)] * 4 + [(3 * width, width)] * 2 + [(width, 3 * width)]
        cache = () if trains else tuple(normal(width // HEAD_SIZE, CONTEXT, HEAD_SIZE) for _ in "kv")
        return (normal(width), normal(width)), tuple(weight(*shape) for shape in shapes), cache

    positions = torch.arange(TOKENS, device=place.get("device"))
    angles = torch.randn(TOKENS, HEAD_SIZE // 2, **place)
    mask = torch.full((TOKENS, TOKENS if trains else CONTEXT), -torch.inf, **place).triu(1)
    return normal(TOKENS, width), [layer() for _ in range(depth)], positions, angles.cos(), angles.sin(), mask


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def step(function: Callable[..., Tensor], inputs: Sequence[Any]) -> None:
    if (result := function(*inputs)).requires_grad:
        result.sum().backward()


def measure(depth: int, kind: str, target: str) -> str:
    """A GPU's kernels are only planned, at a large model's width, so that needs no GPU."""
    fused = postlude.jit(decoder, target=target)
    if target == "cpu":
        call = functools.partial(step, fused, decoder_inputs(depth, kind))
        before = sum(postlude.stats().values())
        first = seconds(call)
        warm = min(seconds(call) for _ in range(10))
        return f"{first / depth * 1e3:.0f} | {warm / depth * 1e6:.0f} | {sum(postlude.stats().values()) - before}"
    inputs = decoder_inputs(depth, kind, 4096, device="meta", dtype=torch.bfloat16)
    return f"{seconds(lambda: fused.explain(*inputs)) / depth * 1e3:.0f} | | "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    parser.add_argument(
        "--kinds", nargs="+", choices=["plain", "int4", "training"], default=["plain", "int4", "training"]
    )
    parser.add_argument("--targets", nargs="+", choices=["cpu", "sm80", "sm90"], default=["cpu", "sm90"])
    options = parser.parse_args()
    torch.set_num_threads(1)  # idle threads spin, which would count
    print("| Target | Layer | Layers | First call, ms | Warm call, us | New kernels |\n" + "|---" * 6 + "|")
    for target in options.targets:
        for kind in options.kinds:
            if kind == "training" and target != "cpu":  # a report has no backward pass
                continue
            measure(1, kind, target)  # PyTorch imports much on first use
            for depth in options.depths:
                print(f"| {target} | {kind} | {depth} | {measure(depth, kind, target)} |", flush=True)


if __name__ == "__main__":
    main()
