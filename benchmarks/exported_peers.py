"""Builds the SM90 exports that race.py takes as peers, and prints what each costs to compile. It needs no GPU.

Times are processor seconds. Builds are kept in build/exports, with their times.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

import peers
import postlude
import workloads
from exports import Export
from postlude import _core
from postlude._specialisation import find_nvrtc
from workloads import Workload

FORMATS = ("native", "cutlass")
EXAMPLE_ROWS = 40  # no workload's own, at which a native export would simply have Postlude's plan


def build(workload: Workload, format: str) -> Export | None:
    """None where the format cannot express the epilogue."""
    example = dataclasses.replace(workload, m=EXAMPLE_ROWS).inputs("cpu")
    try:
        return Export(postlude.fuse(workload.epilogue, target="sm90").explain(*example), format)
    except postlude.UnsupportedError:
        return None


def contestant(workload: Workload, format: str) -> Callable[..., Any] | None:
    """It has passed the same check as Postlude."""
    export = build(workload, format)
    if export is None:
        return None
    inputs = workload.inputs("cuda")
    plain = peers.as_tuple(peers.eager(workload)(*inputs))
    specs = [(x.shape, x.dtype) for x in plain]

    def call(*values: Any) -> list[torch.Tensor]:
        results = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in specs]
        export(*values, *results)
        return results

    peers.check_accuracy(call(*inputs), plain, peers.in_float64(workload.epilogue, *inputs))
    return call


def nvrtc_seconds(workload: Workload) -> float:
    launches = postlude.fuse(workload.epilogue, target="sm90")._request(*workload.inputs("cpu")).launches()
    start = time.process_time()
    for launch in launches:
        _core.ptxas_log(launch.source, 90)
    return time.process_time() - start


def main() -> None:
    suite = {workload.name: workload for workload in workloads.GPU}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suite, default=suite, metavar="NAME")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    find_nvrtc()
    print(f"| Workload | Postlude | {' | '.join(options.formats)} |\n|---|---|{'---|' * len(options.formats)}")
    for name in options.only:
        built = [build(suite[name], format) for format in options.formats]
        cells = [f"{export.build_seconds:.0f}" if export else "refused" for export in built]
        print(f"| {name} | {nvrtc_seconds(suite[name]):.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
