"""Streams, graphs, devices and memory on a real GPU. test_driver_faults.py has what a stand-in driver can show."""

import concurrent.futures
import gc

import pytest
import torch

import postlude
from helpers import assert_same, integers
from memory import resident_bytes


def with_partials(accum, shift):
    """Takes workspace, and two kernels."""
    x = accum.float() + shift
    return x, x.sum(0)


def with_exchange(accum, shift):
    """On Hopper, the blocks of a wide row wait for each other."""
    x = accum.float() + shift
    return x - x.amax(1, keepdim=True), x.sum(0)


def assert_right(found, function, a, b, shift):
    for ours, theirs in zip(found, function(a.float() @ b.float(), shift), strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("function", [with_partials, with_exchange])
def test_two_streams_at_once(gpu, function):
    fused = gpu.fuse(function)
    operands = {torch.cuda.Stream(): gpu.put(*gpu.operands(1500, 2000, 64, exact=True)) for _ in range(2)}
    fused(*next(iter(operands.values())), 0.0)
    torch.cuda.synchronize()
    calls = []
    for shift in map(float, range(20)):
        for stream, (a, b) in operands.items():
            with torch.cuda.stream(stream):
                if not shift:
                    torch.cuda._sleep(200_000_000)  # so that both queues fill, and then drain together
                calls.append((fused(a, b, shift), a, b, shift))
    torch.cuda.synchronize()
    for found, *inputs in calls:
        assert_right(found, function, *inputs)


def test_threads_with_a_stream_each(gpu):
    fused, (a, b) = gpu.fuse(with_partials), gpu.put(*gpu.operands(1500, 2000, 64, exact=True))
    torch.cuda.synchronize()

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            for shift in map(float, range(10)):
                assert_right(fused(a[thread:], b, shift), with_partials, a[thread:], b, shift)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("function", [with_partials, with_exchange])
def test_graphs_replay_between_plain_calls_and_outlive_their_fused(gpu, function):
    fused, (a, b) = gpu.fuse(function), gpu.put(*gpu.operands(1500, 2000, 64, exact=True))
    graphs = []
    for shift in (1.0, 2.0):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, fused(a, b, shift), shift))
    del fused
    gc.collect()
    for _ in range(3):
        a.copy_(a.roll(1, 0))
        for graph, found, shift in graphs:
            graph.replay()
            assert_right(gpu.fuse(function)(a[:999], b, 7.0), function, a[:999], b, 7.0)
            assert_right(found, function, a, b, shift)


@pytest.mark.parametrize("culprit", ["a", "b", "bias", "out"])
def test_one_tensor_on_the_host_is_refused(gpu, culprit):
    a, b = gpu.operands(exact=True)
    tensors = {"a": a, "b": b, "bias": integers(136, dtype=a.dtype), "out": torch.full((70, 136), 7.0)}
    a, b, bias, out = (x if name == culprit else x.cuda() for name, x in tensors.items())
    with pytest.raises(postlude.ArgumentError, match=f"{culprit} is on cpu"):
        gpu.fuse(lambda accum, bias: accum + bias)(a, b, bias, out=out)
    assert (out == 7).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_tensors_gpu_and_two_gpus_are_refused():
    fused, a, b = postlude.fuse(with_partials), integers(300, 64), integers(64, 136)
    for device in ("cuda:1", "cuda:0"):
        assert_right(fused(a.to(device), b.to(device), 1.0), with_partials, a.to(device), b.to(device), 1.0)
        assert torch.cuda.current_device() == 0
    with pytest.raises(postlude.ArgumentError, match="a is on cuda:0 and b is on cuda:1"):
        fused(a.to("cuda:0"), b.to("cuda:1"), 1.0)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: (x * x.T).amax(0)], ids=["result", "workspace"])
def test_running_out_of_memory_is_pytorchs_error_and_the_next_call_works(gpu, function):
    fused, (a, b) = gpu.fuse(function), gpu.put(*gpu.operands(2**19, 2**19, 8, exact=True))
    with pytest.raises(torch.OutOfMemoryError):
        fused(a, b)
    assert_same(fused(a[:64], b[:, :64]), function(a[:64] @ b[:, :64]))


def test_memory_stays_flat_over_changing_shapes(hopper):
    fused, (a, b) = hopper.fuse(with_partials), hopper.put(*hopper.operands(1400, 256, 64, exact=True))

    def memory_after(shapes):
        """There are more shapes than a `Fused` remembers, so each is traced again when its turn comes round."""
        for index in range(shapes):
            rows = a[: 200 + index % 1200]
            for _ in range(40):
                fused(rows, b, 1.0)
        assert_right(fused(a, b, 1.0), with_partials, a, b, 1.0)
        gc.collect()
        return torch.cuda.memory_allocated(), postlude.stats()["compiles"], resident_bytes()

    (tensors, kernels, host), (tensors_later, kernels_later, host_later) = memory_after(1200), memory_after(2500)
    assert tensors_later <= tensors
    assert kernels_later == kernels  # which are all that Postlude itself keeps on the card
    assert host_later - host < 8 << 20


def test_tuning_does_not_spoil_another_threads_capture(hopper, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTLUDE_CACHE_DIR", str(tmp_path))
    a, b = hopper.put(*hopper.operands(600, 400, 64, exact=True))
    out, count, stream = torch.empty_like(a @ b), torch.zeros(1, device="cuda"), torch.cuda.Stream()

    def tune():
        with torch.cuda.stream(stream):
            hopper.fuse("accum - 3", tune=True)(a, b, out=out)

    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count += 1
        pool.submit(tune).result()
    graph.replay()
    torch.cuda.synchronize()
    assert count.item() == 1
    assert_same(out, a @ b - 3)


def test_a_graph_keeps_the_arrays_that_its_function_made(gpu):
    def function(accum):
        return accum.float() + torch.tensor([3.0, 1.0, 4.0, 1.0] * 34, device=accum.device)

    fused, (a, b) = gpu.fuse(function), gpu.put(*gpu.operands(exact=True))
    fused(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = fused(a, b)
    del fused
    gc.collect()
    squatters = [torch.full((136,), torch.nan, device="cuda") for _ in range(4000)]
    graph.replay()
    assert_same(found, function(a @ b))
    assert squatters[0].isnan().all()
