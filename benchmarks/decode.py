"""Times a decoder's chain of small products on a GPU, against cuBLAS and against only reading the weights."""

import argparse
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import peers
import postlude
import timing

# Each product's width, and then the next one's. Together the weights are many times the size of L2.
MODELS = {"1B": (2048, 3072, 2048, 8192) * 8, "8B": (4096, 6144, 4096, 14336) * 2}


def chain(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return functools.reduce(product, weights, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64])
    options = parser.parse_args()
    print(timing.machine(True), end="\n\n")
    print("| Widths | Rows | Reading the weights, us | cuBLAS | Postlude |\n" + "|---" * 5 + "|")
    fused = postlude.fuse("accum")
    for name, widths in MODELS.items():
        shapes = [(n, k) for k, n in zip(widths, (*widths[1:], widths[0]), strict=True)]
        memory = torch.randn(sum(n * k for n, k in shapes), device="cuda", dtype=torch.bfloat16)
        pieces = memory.split([n * k for n, k in shapes])
        weights = [piece.view(n, k).mul_(k**-0.5).T for piece, (n, k) in zip(pieces, shapes, strict=True)]
        for rows in options.rows:
            x = torch.randn(rows, widths[0], device="cuda", dtype=torch.bfloat16)
            exact = chain(lambda a, b: a.double() @ b.double(), x, weights)
            peers.check_accuracy(chain(fused, x, weights), chain(torch.mm, x, weights), exact)
            timers = {
                "reading": timing.gpu_timer(torch.sum, [(memory.view(torch.float32),)], 0.05),
                "cuBLAS": timing.gpu_timer(chain, [(torch.mm, x, weights)], 0.05),
                "postlude": timing.gpu_timer(chain, [(fused, x, weights)], 0.05),
            }
            seconds, ratios = timing.race(timers, 3)
            print(f"| {name} | {rows} | {seconds * 1e6:.0f} | {ratios['cuBLAS']:.2f} | {ratios['postlude']:.2f} |")


if __name__ == "__main__":
    main()
