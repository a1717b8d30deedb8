"""Races the forward and backward passes of a mixture of experts against their six bare products, and torch.compile.

A time is divided by the bare products' in the same round, so lower is better. Gradients are checked first.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import layer_peers
import layers
import peers
import postlude
import timing


def experts_by_index_add(
    x: Tensor, order: Tensor, inverse: Tensor, ends: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """The other usual spelling of `layers.experts`."""
    tokens = order // weights.shape[1]
    hidden = layers.swiglu(torch._grouped_mm(x[tokens], gate_up.mT, offs=ends))
    y = torch._grouped_mm(hidden, down.mT, offs=ends)
    return torch.zeros_like(x).index_add(0, tokens, y * weights.flatten()[order, None])


SPELLINGS = {"gather": layers.experts, "index_add": experts_by_index_add}


def step(function: Callable[..., Tensor], seed: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, [x for x in leaves if x.requires_grad], seed)


def bare_step(operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    gradients: list[Tensor] = []
    for x, weight in zip(operands[::2], operands[1::2], strict=True):
        y = x @ weight.mT
        gradients += y @ weight, y.mT @ x
    return tuple(gradients)


def peak_bytes(function: Callable[[], Any]) -> int:
    """Beyond the inputs, and with the gradients."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SPELLINGS, default=list(SPELLINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--window", type=float, default=0.1, help="seconds to warm up, and to time, in a round")
    options = parser.parse_args()
    torch.manual_seed(0)
    layer = next(layer for layer in layers.GPU if layer.name == "experts_prefill")
    make = layers.Make("cuda", torch.bfloat16)
    inputs = layer.inputs(make)
    inputs = torch.randn_like(inputs[0]), *inputs
    bare = timing.gpu_timer(bare_step, [(layer_peers.bare_inputs(make, layer.bare),)], options.window)
    exact = layer_peers.in_float64(functools.partial(step, layers.experts), inputs)
    print(timing.machine(True), end="\n\n")
    print("| Spelling | Bare, us | torch.compile | Postlude | Peak MB, torch.compile | Postlude |\n" + "|---" * 6 + "|")
    for name in options.only:
        function = SPELLINGS[name]
        variants: dict[str, Any] = {
            "compile": torch.compile(function, dynamic=False),
            "postlude": postlude.jit(function),
        }
        steps = {who: functools.partial(step, variant) for who, variant in variants.items()}
        peers.check_accuracy(steps["postlude"](*inputs), step(function, *inputs), exact)
        timers = {who: timing.gpu_timer(own, [inputs], options.window) for who, own in steps.items()}
        seconds, ratios = timing.race({"bare": bare, **timers}, options.rounds)
        peaks = [f"{peak_bytes(functools.partial(own, *inputs)) / 1e6:.0f}" for own in steps.values()]
        print("|", " | ".join([name, f"{seconds * 1e6:.0f}", *(f"{ratios[who]:.2f}" for who in steps), *peaks]), "|")


if __name__ == "__main__":
    main()
