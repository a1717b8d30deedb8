"""The time and memory of a language model's loss, forward and backward, against eager PyTorch's."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import peers
import postlude
import timing


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def step(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    value = loss(hidden, weight.T, labels)
    return value.detach(), *torch.autograd.grad(value, (hidden, weight))


def exact_step(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """In float64, a few rows at a time."""
    hidden, weight = (x.detach().double().requires_grad_() for x in (hidden, weight))
    total = hidden.new_zeros(())
    for rows, own_labels in zip(hidden.split(1024), labels.split(1024), strict=True):
        part = F.cross_entropy(rows @ weight.T, own_labels, reduction="sum") / len(labels)
        part.backward()
        total += part.detach()
    assert hidden.grad is not None and weight.grad is not None
    return total, hidden.grad, weight.grad


def peak_bytes(function: Callable[[], Any], on_gpu: bool) -> int:
    """Beyond what was held before. The gradients themselves are counted."""
    if on_gpu:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).cumsum(0).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", metavar="TOKENSxVOCABULARYxHIDDEN", help="8192x128256x4096, or less on a CPU")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    m, n, k = map(int, (options.shape or ("8192x128256x4096" if on_gpu else "1024x32000x256")).split("x"))
    timing.keep_freed_memory_mapped()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    hidden = torch.randn(m, k, device=options.device).to(dtype).requires_grad_()
    weight = (torch.randn(n, k, device=options.device) / k**0.5).to(dtype).requires_grad_()
    inputs = hidden, weight, torch.randint(n, (m,), device=options.device)

    losses: dict[str, Callable[..., Tensor]] = {
        "eager": lambda a, b, labels: loss_of(a @ b, labels),
        "postlude": postlude.fuse(loss_of),
    }
    steps = {name: functools.partial(step, loss, *inputs) for name, loss in losses.items()}
    peers.check_accuracy(steps["postlude"](), steps["eager"](), exact_step(*inputs))
    peaks = {name: peak_bytes(function, on_gpu) for name, function in steps.items()}
    timers = {name: timing.step_timer(function, on_gpu) for name, function in steps.items()}
    seconds, ratios = timing.race(timers, options.rounds)
    print(f"{timing.machine(on_gpu)}, {dtype}, {m} tokens, vocabulary {n}, hidden size {k}")
    print(f"eager: {seconds * 1e3:.1f} ms, {peaks['eager'] / 2**20:.0f} MiB")
    print(f"postlude over eager: time {ratios['postlude']:.2f}, memory {peaks['postlude'] / peaks['eager']:.2f}")


if __name__ == "__main__":
    main()
