"""Races a mixture of experts' SwiGLU against PyTorch's grouped product followed by a compiled activation, on a GPU."""

import argparse

import torch
from torch import Tensor

import peers
import postlude
import timing
import workloads

EXPERTS = 64
# Rows in all, the width of gate and up together, and the hidden size: OLMoE's, then DeepSeek-V2-Lite's.
SHAPES = [(m, n, 2048) for n in (2048, 2816) for m in (512, 16384, 65536)]


def make_inputs(m: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row picks an expert at random."""
    counts = torch.randint(EXPERTS, (m,), device="cuda").bincount(minlength=EXPERTS)
    weights = torch.randn(EXPERTS, n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
    return torch.randn(m, k, device="cuda", dtype=torch.bfloat16), weights.mT, counts.cumsum(0).int()


def measure(shape: tuple[int, int, int], options: argparse.Namespace) -> str:
    fused, activation = postlude.fuse(workloads.swiglu), torch.compile(workloads.swiglu, dynamic=False)
    input_sets = [make_inputs(*shape) for _ in range(4)]
    a, b, ends = input_sets[0]
    schedules = fused._request(a, postlude.grouped(b, ends)).launches()[0].schedules[: options.schedules]
    variants = {"postlude": fused, **{name: fused._with_switches(schedule=name) for name in schedules}}
    contestants = {
        "pytorch": lambda a, b, ends: activation(torch._grouped_mm(a, b, offs=ends)),
        **{name: lambda a, b, ends, f=f: f(a, postlude.grouped(b, ends)) for name, f in variants.items()},
    }
    rows = a.tensor_split(ends[:-1].tolist())
    exact = workloads.swiglu(torch.cat([x.double() @ matrix.double() for x, matrix in zip(rows, b, strict=True)]))
    plain = workloads.swiglu(torch._grouped_mm(a, b, offs=ends))
    for name in variants:
        peers.check_accuracy(contestants[name](a, b, ends), plain, exact)
    timers = {name: timing.gpu_timer(call, input_sets, options.window) for name, call in contestants.items()}
    seconds, ratios = timing.race(timers, options.rounds)
    others = ", ".join(f"{name} {1 / ratios[name]:.2f}" for name in schedules)
    return f"| {'x'.join(map(str, shape))} | {seconds * 1e6:.0f} | {1 / ratios['postlude']:.2f} | {others}".strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--window", type=float, default=0.1, help="seconds to warm up, and to time, in a round")
    parser.add_argument("--schedules", type=int, default=0, metavar="N", help="also race the N likeliest schedules")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| M x N x K | PyTorch, us | Times as fast |\n|---|---|---|")
    for shape in SHAPES:
        print(measure(shape, options), flush=True)


if __name__ == "__main__":
    main()
