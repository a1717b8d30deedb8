"""GPU kernels are compiled here with or without a GPU, and ptxas says whether they spill."""

import re
import unittest.mock

import pytest
import torch
import torch.nn.functional as F

import postlude
import workloads
from postlude import _core, formats
from postlude._specialisation import find_nvrtc
from random_graphs import RandomGraph

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
WORKLOADS = {workload.name: workload for workload in workloads.GPU}


def ptxas_logs(function, inputs, architecture, **keywords):
    find_nvrtc()
    fused = postlude.fuse(function, target="sm90" if architecture == 90 else "sm80")
    for launch in fused._with_switches(architecture=architecture)._request(*inputs, **keywords).launches():
        assert launch.local_bytes <= SHARED_KIB[architecture] << 10
        yield _core.ptxas_log(launch.source, architecture)


def assert_no_spills(function, inputs, architecture):
    for log in ptxas_logs(function, inputs, architecture):
        assert re.findall(r"(\d+) bytes spill stores", log)[0] == "0", log
        assert "Performance Loss" not in log, log  # wgmma was serialised, or setmaxnreg ignored


def unfilled_inputs(workload):
    with unittest.mock.patch.object(torch, "randn", lambda *shape, device: torch.empty(shape, device="meta")):
        inputs = workload.inputs("cpu")
    return [torch.empty_like(x, device="cpu") if torch.is_tensor(x) else x for x in inputs]


@pytest.mark.parametrize("name", WORKLOADS)
def test_hopper_workloads_do_not_spill(name):
    assert_no_spills(WORKLOADS[name].epilogue, unfilled_inputs(WORKLOADS[name]), 90)


@pytest.mark.parametrize("architecture", [80, 86, 89, 100, 120])
@pytest.mark.parametrize("name", ["bert_residual", "expert_swiglu_fp8", "int8_dequantize"])
def test_other_gpus(name, architecture):
    assert_no_spills(WORKLOADS[name].epilogue, unfilled_inputs(WORKLOADS[name]), architecture)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("architecture", [86, 90])
def test_ragged_and_transposed(dtype, architecture):
    a, b, bias = (torch.empty(shape, dtype=dtype) for shape in ((520, 4104), (520, 1001), (1001,)))
    assert_no_spills(lambda accum, bias: (accum + bias.float()).relu(), (a.T, b, bias), architecture)


def test_top_k_of_a_ragged_softmax_does_not_spill():
    a, b = (torch.empty(n, 1024, dtype=torch.bfloat16) for n in (4096, 5000))
    assert_no_spills(lambda accum: tuple(accum.log_softmax(-1).topk(2)), (a, b.T), 90)


def test_a_prologue_does_not_serialise_a_decoding_mainloop():
    def layer(x, gain, packed, scales):
        return F.linear(F.rms_norm(x, gain.shape, gain), formats.int4(packed, scales))

    x, gain, scales = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((16, 4096), 4096, (4096, 32)))
    find_nvrtc()
    request = postlude.jit(layer, target="sm90")._request(x, gain, torch.empty(4096, 512, dtype=torch.int32), scales)
    (launch,) = request.launches()
    assert "Performance Loss" not in _core.ptxas_log(launch.source, 90)


@pytest.mark.parametrize(("columns", "k"), [(128, 8), (151936, 50)])
def test_top_k_does_not_spill(columns, k):
    a, b = (torch.empty(n, 512, dtype=torch.bfloat16) for n in (32, columns))
    assert_no_spills(lambda accum: tuple(accum.topk(k)), (a, b.T), 90)


@pytest.mark.parametrize("n", [2048, 2816])
def test_experts_do_not_spill(n):
    a, b = torch.empty(65536, 2048, dtype=torch.bfloat16), torch.empty(64, n, 2048, dtype=torch.bfloat16).mT
    assert_no_spills(workloads.swiglu, (a, postlude.grouped(b, torch.zeros(64, dtype=torch.int32))), 90)


@pytest.mark.parametrize("architecture", [80, 90])
def test_a_big_graph_does_not_spill(architecture):
    def function(accum, *tiles):
        return tuple(accum * (i + 1) + sum(tiles[i::8]) - tiles[19 - i] for i in range(8))

    assert_no_spills(function, [torch.empty(4096, 4096, dtype=torch.bfloat16) for _ in range(22)], architecture)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_compile(seed):
    graph = RandomGraph(seed)
    inputs, outputs = ([place.allocate("cpu")[1] for place in places] for places in (graph.placements, graph.outputs))
    assert all("registers" in log for log in ptxas_logs(graph.function, inputs, [80, 90][seed % 2], out=outputs))


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_more_columns_than_a_coordinate_holds_are_refused(target):
    a, b = torch.ones(1, 8, dtype=torch.bfloat16), torch.ones(8, 1, dtype=torch.bfloat16).expand(8, 2**31)
    with pytest.raises(postlude.UnsupportedError, match="columns would be 2147483648"):
        postlude.fuse(lambda accum: accum.amax(1), target=target).explain(a, b)


@pytest.mark.parametrize("schedule", ["128x256c-spread5/64", "128x128c-2x1-spread4/64", "160x256c-swapped-spread3/32"])
def test_a_split_through_memory_does_not_spill(schedule):
    find_nvrtc()
    a, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16) for rows in (300, 2048))
    (launch,) = postlude.fuse("accum", target="sm90")._with_switches(schedule=schedule)._request(a, weight.T).launches()
    assert schedule in launch.description
    assert " 0 bytes spill stores" in _core.ptxas_log(launch.source, 90)


@pytest.mark.parametrize("architecture", [80, 90])
def test_sorts_and_loops_over_gathered_rows_do_not_spill(architecture):
    def combine(y, order, weights):
        rows = torch.empty_like(y).index_copy(0, order, y).unflatten(0, weights.shape)
        gathered = (rows * weights[..., None]).sum(1)
        return gathered, y.new_zeros(weights.shape[0], 2048).index_add(0, order // 8, y * weights.reshape(-1, 1))

    y, weights = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((65536, 2048), (8192, 8)))
    find_nvrtc()
    fused = postlude.jit(combine, target=f"sm{architecture}")._with_switches(architecture=architecture)
    launches = fused._request(y, torch.empty(65536, dtype=torch.int64), weights).launches()
    assert [launch.description.split(",")[0] for launch in launches] == ["index", "sort", "loop", "loop"]
    assert all("load_vector<8>(p." in launch.source for launch in launches[2:])
    for launch in launches:
        assert " 0 bytes spill stores" in _core.ptxas_log(launch.source, architecture)


def test_the_report_says_why_an_operand_is_packed():
    fused = postlude.jit(lambda x, w: x @ w, target="sm90")
    report = fused.explain(*(torch.empty(shape, dtype=torch.bfloat16) for shape in ((40, 64), (64, 70))))
    assert "stored: packed w: the kernel loads dense, aligned lines of bfloat16 along N" in str(report)
