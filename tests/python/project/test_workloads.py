import dataclasses

import pytest

import workloads
from helpers import plain_product
from peers import check_accuracy, eager, in_float64


@pytest.mark.parametrize("workload", workloads.GPU + workloads.CPU, ids=lambda w: f"{w.name}-{w.dtype}")
def test_workload(target, workload):
    """At full size on a GPU, and with fewer rows and a shorter K on the CPU."""
    on_gpu = target.device == "cuda"
    if not on_gpu:
        workload = dataclasses.replace(workload, m=min(workload.m, 70), k=min(workload.k, 160))
    elif workload.m * workload.n > 1 << 26:
        workload = dataclasses.replace(workload, m=1024)  # so that several workers' float64 results fit
    a, b, *arguments = inputs = workload.inputs(target.device)
    wider_than_a_tile = on_gpu and workload.epilogue is workloads.residual_layer_norm
    found = target.fuse(workload.epilogue, strict=not wider_than_a_tile)(*inputs)
    plain = eager(workload)(*inputs) if on_gpu else workload.epilogue(plain_product(a, b), *arguments)
    check_accuracy(found, plain, in_float64(workload.epilogue, *inputs))
