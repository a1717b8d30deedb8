"""Races the CPU target on other shapes, layouts and dtypes than the workloads have.

Every figure is a time divided by the bare GEMM's in the same round. Results are checked first.
"""

import argparse
import dataclasses
import math
from typing import Any

import torch

import peers
import postlude
import timing
import workloads
from workloads import Workload, bias_gelu, bias_residual, dequantize, plain

LEAST_SECONDS = 1e-3  # of a timed stretch


@dataclasses.dataclass(frozen=True)
class Case(Workload):
    dtype: torch.dtype = torch.float32
    transposed_a: bool = False
    row_major_b: bool = False
    batch: int = 0

    def inputs(self, device: str) -> tuple[Any, ...]:
        a, b, *arguments = super().inputs(device)
        if self.batch:
            a, b = torch.randn(self.batch, *a.shape), torch.randn(self.batch, *b.shape)
        return a.T.contiguous().T if self.transposed_a else a, b.contiguous() if self.row_major_b else b, *arguments


CASES = [
    Case("4 rows", bias_gelu, 4, 3072, 768, "r"),
    Case("16 rows", bias_gelu, 16, 3072, 768, "r"),
    Case("64 rows", bias_gelu, 64, 3072, 768, "r"),
    Case("4 rows, row-major b", bias_gelu, 4, 3072, 768, "r", row_major_b=True),
    Case("softmax of 1 row", workloads.router_softmax, 1, 32000, 768),
    Case("LayerNorm of 64 rows", workloads.residual_layer_norm, 64, 1024, 4096, "rtrr"),
    Case("one column", plain, 8192, 1, 768),
    Case("thin K", bias_gelu, 4096, 1024, 16, "r"),
    Case("deep K", plain, 256, 256, 16384),
    Case("covariance", plain, 32, 32, 500_000, transposed_a=True, row_major_b=True),
    Case("odd sizes", bias_residual, 1001, 777, 333, "rt"),
    Case("transposed a, row-major b", plain, 1024, 1024, 1024, transposed_a=True, row_major_b=True),
    Case("batch of 16384", plain, 8, 8, 8, batch=16384),
    Case("batch of 512", workloads.router_softmax, 64, 64, 64, batch=512),
    Case("float64", plain, 1024, 1024, 1024, dtype=torch.float64),
]
# PyTorch is very slow at these where the processor has no instructions for them.
NARROW_CASES = [
    Case("bfloat16", plain, 2048, 2048, 2048, dtype=torch.bfloat16),
    Case("bfloat16 GELU", bias_gelu, 4096, 3072, 768, "r", torch.bfloat16),
    Case("bfloat16 residual", bias_residual, 8192, 1024, 1024, "rt", torch.bfloat16),
    Case("int8", plain, 2048, 2048, 2048, dtype=torch.int8),
    Case("int8 dequantized", dequantize, 4096, 3072, 768, "CRr", torch.int8),
]


def run(case: Case, rounds: int, without: list[str]) -> str:
    input_sets = [case.inputs("cpu") for _ in range(2)]
    fused = postlude.fuse(case.epilogue)._with_switches(disabled_intrinsics=without)
    contestants: dict[str, Any] = {
        "bare": peers.bare,
        "eager": peers.eager(case),
        "vendor": peers.vendor(case, "cpu"),
        "postlude": fused,
    }
    inputs = input_sets[0]
    peers.check_accuracy(fused(*inputs), contestants["eager"](*inputs), peers.in_float64(case.epilogue, *inputs))
    input_sets *= math.ceil(LEAST_SECONDS / 2 / timing.cpu_timer(peers.bare, input_sets)())
    timers = {name: timing.cpu_timer(function, input_sets) for name, function in contestants.items() if function}
    seconds, ratios = timing.race(timers, rounds)
    cells = [f"{ratios[name]:.2f}" if name in ratios else "" for name in ("eager", "vendor", "postlude")]
    return " | ".join(["", case.name, f"{case.m}x{case.n}x{case.k}", f"{seconds * 1e6:.0f}", *cells, ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--narrow", action="store_true", help="race bfloat16 and int8 instead")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=("amx", "vnni"), help="instructions to leave unused"
    )
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    timing.keep_freed_memory_mapped()
    torch.manual_seed(0)
    print("| Case | MxNxK | Bare, us | Eager | Vendor | Postlude |\n" + "|---" * 6 + "|")
    for case in NARROW_CASES if options.narrow else CASES:
        print(run(case, options.rounds, options.without), flush=True)


if __name__ == "__main__":
    main()
