"""Calls on a GPU that is shared: with green contexts, another context, a framework's full cache, or CuPy's graphs."""

import contextlib
import gc

import numpy as np
import pytest
import torch

import postlude
from helpers import assert_same, integers
from targets.cuda.test_gpu_faults import assert_right, with_exchange, with_partials

SLEEP_CYCLES = 300_000_000


def green_context(multiprocessors):
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not contexts.SUPPORTED:
        pytest.skip("needs a PyTorch with green contexts")
    return contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)


@contextlib.contextmanager
def inside(context, how):
    torch.cuda.synchronize()
    if how == "stream":
        with torch.cuda.stream(context.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
        return
    context.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        context.pop_context()


@pytest.fixture(scope="module")
def partitions():
    """They are kept to the end, since PyTorch's allocator remembers their streams."""
    return {}


@pytest.fixture
def partition(partitions):
    return lambda size: partitions.get(size) or partitions.setdefault(size, green_context(size))


@pytest.mark.parametrize("how", ["current", "stream"])
def test_a_call_waits_for_its_green_contexts_work(gpu, partition, how):
    fused, (a, b) = gpu.fuse(with_partials), gpu.put(*gpu.operands(300, 136, exact=True))
    late = torch.zeros_like(a)
    with inside(partition(16), how):
        fused(late, b, 1.0)
        late.copy_(late + 0)  # loading a kernel may wait, which would hide a call that is out of order
        torch.cuda._sleep(SLEEP_CYCLES)
        found = fused(late.copy_(a), b, 1.0)
    assert_right(found, with_partials, a, b, 1.0)


@pytest.mark.parametrize("how", ["current", "stream"])
@pytest.mark.parametrize("size", [8, 24, 120])
def test_a_row_wide_reduction_fits_its_partition(hopper, partition, how, size):
    fused, (a, b) = hopper.fuse(with_exchange), hopper.put(*hopper.operands(5000, 2000, 64, exact=True))
    before = fused(a, b, 1.0)
    with inside(partition(size), how):
        found = fused(a, b, 1.0)
    for results in (before, found, fused(a, b, 1.0)):
        assert_right(results, with_exchange, a, b, 1.0)


def test_a_partitions_stream_is_captured_and_tuned_on(hopper, partition, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("POSTLUDE_CACHE_DIR", str(tmp_path))
    fused, (a, b) = hopper.fuse(with_exchange, tune=True), hopper.put(*hopper.operands(5000, 2000, 64, exact=True))
    with inside(partition(24), "stream"):
        tuned = fused(a, b, 1.0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            replayed = fused(a, b, 1.0)
        graph.replay()
    assert "and chose" in capfd.readouterr().err
    for results in (tuned, replayed):
        assert_right(results, with_exchange, a, b, 1.0)


def test_a_cupy_call_leaves_a_green_context_current(gpu, partition):
    driver, cupy = pytest.importorskip("cuda.bindings.driver"), pytest.importorskip("cupy")
    a, b = (cupy.asarray(x.numpy()) for x in gpu.operands(exact=True, dtype=torch.float32))
    fused = gpu.fuse("accum + 1")
    fused(a, b)  # leaves a block in CuPy's pool
    with inside(partition(16), "current"):
        context = int(driver.cuCtxGetCurrent()[1])
        found = fused(a, b)
        assert int(driver.cuCtxGetCurrent()[1]) == context
    np.testing.assert_array_equal(found.get(), a.get() @ b.get() + 1)


def test_a_kernel_from_the_primary_context_runs_in_the_callers_own(gpu):
    driver, cupy = pytest.importorskip("cuda.bindings.driver"), pytest.importorskip("cupy")
    a, b = (np.ascontiguousarray(x.numpy()) for x in gpu.operands(exact=True, dtype=torch.float32))
    fused, found = gpu.fuse("accum + 1"), np.zeros_like(a @ b)
    fused(cupy.asarray(a), cupy.asarray(b), out=cupy.asarray(found))

    def in_this_context(array):
        address = driver.cuMemAlloc(array.nbytes)[1]
        driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes)
        memory = cupy.cuda.UnownedMemory(int(address), array.nbytes, None, 0)
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))

    context = driver.cuCtxCreate(None, 0, 0)[1]
    try:
        *operands, out = map(in_this_context, (a, b, found))
        fused(*operands, out=out)
        assert int(driver.cuCtxGetCurrent()[1]) == int(context)
        driver.cuMemcpyDtoH(found.ctypes.data, out.data.ptr, found.nbytes)
    finally:
        driver.cuCtxDestroy(context)
    np.testing.assert_array_equal(found, a @ b + 1)


def test_tuning_takes_its_memory_from_pytorch(gpu, tmp_path, monkeypatch, capfd):
    """So it has whatever PyTorch's cache holds. Filling the card to show that would starve the other tests."""
    monkeypatch.setenv("POSTLUDE_CACHE_DIR", str(tmp_path))
    a, b, c = gpu.put(*gpu.operands(2048, 2048, 64, exact=True), integers(2048, 2048, dtype=gpu.dtype))
    expected = a @ b + c
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpu.fuse(lambda accum, c: accum + c, tune=True)(a, b, c, out=c)
    assert "and chose" in capfd.readouterr().err
    assert torch.cuda.max_memory_allocated() >= before + c.nbytes
    assert torch.cuda.memory_allocated() == before
    assert_same(c, expected)


def test_a_cupy_graph_keeps_its_workspace_and_constants(gpu):
    cupy = pytest.importorskip("cupy")

    def function(accum):
        return (accum + np.array([3, 1, 4, 1] * 34, np.float32)).sum(0)

    a, b = (x.numpy() for x in gpu.operands(3000, 136, exact=True, dtype=torch.float32))
    fused = postlude.fuse(function)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        operands = cupy.asarray(a), cupy.asarray(b)
        workspace_bytes, out = fused.explain(*operands).workspace_bytes, fused(*operands)
        assert workspace_bytes > 0
        fused(*operands, out=out)
        stream.begin_capture()
        fused(*operands, out=out)
        graph = stream.end_capture()
        del fused
        gc.collect()
        squatters = [cupy.full(size, 255, np.uint8) for size in [workspace_bytes] * 8 + [136 * 4] * 500]
        for _ in range(2):
            out.fill(0)
            graph.launch(stream)
            np.testing.assert_array_equal(out.get(), function(a @ b))
        assert all((squatter == 255).all() for squatter in squatters)
