"""How the CPU target lives with the rest of a process."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import postlude
import workloads
from exports import Export
from helpers import assert_same, integers, plain_product
from peers import check_accuracy


def run_alone(code):
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr


def test_pytorchs_pool_is_shared_and_a_child_that_imports_late_does_not_hang():
    run_alone("""
        import os, re, signal, torch

        def threads_and_runtimes():
            runtimes = re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read())
            return len(os.listdir("/proc/self/task")), set(runtimes)

        def multiply():
            import postlude
            return (postlude.fuse(lambda accum: accum + 1)(ones, ones).numpy() == 1025).all()

        ones = torch.ones(1024, 1024).relu()  # starts PyTorch's threads
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if multiply() else 1)
        assert os.waitpid(child, 0)[1] == 0
        before = threads_and_runtimes()
        assert multiply()
        assert threads_and_runtimes() == before
    """)


def test_openmps_thread_count_is_followed():
    run_alone("""
        import os, numpy as np, postlude

        ones = np.ones((1024, 1024), np.float32)
        before = len(os.listdir("/proc/self/task"))
        postlude.fuse(lambda accum: accum + 1)(ones, ones)
        assert len(os.listdir("/proc/self/task")) == before + 2
    """)


def test_pytorchs_runtime_and_count_are_taken_though_another_runtime_came_first():
    pytest.importorskip("sklearn")  # which brings an OpenMP runtime of its own
    run_alone("""
        import concurrent.futures, os, numpy as np, sklearn, postlude

        def new_threads(rows):
            before = set(os.listdir("/proc/self/task"))
            postlude.fuse("accum + 1")(np.ones((rows, 1024), np.float32), np.ones((1024, 1024), np.float32))
            return len(set(os.listdir("/proc/self/task")) - before)

        assert new_threads(1024) == 2
        import torch

        torch.set_num_threads(6)
        assert new_threads(1000) == 5
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # OpenMP gives each thread a count of its own
            assert pool.submit(new_threads, 1000).result() == 5
    """)


def test_python_runs_while_a_kernel_does():
    """Another thread sees a result that is only partly written, which it could not if the call held the GIL."""
    ones, out = torch.ones(1024, 1024), torch.zeros(1024, 1024)
    fused, corners = postlude.fuse(lambda accum: accum + 1), out.numpy()[::1023, ::1023]
    seen, done = threading.Event(), threading.Event()

    def watch():
        while not (seen.is_set() or done.is_set()):
            (first, _), (_, last) = corners.tolist()  # no other Python runs between these two reads
            if first != last:
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(200):
        corners[:] = 0
        fused(ones, ones, out=out)
        if seen.is_set():
            break
    done.set()
    watcher.join()
    assert seen.is_set()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [3, 7, 16])
@pytest.mark.parametrize(
    "shape", [(1, 8192, 1024), (40, 4096, 512), (1000, 1000, 200), (30000, 8, 64), (200, 200, 9000)]
)
def test_work_divides_evenly_and_values_stay(threads, count, shape):
    threads(count)
    m, n, k = shape
    a, b = integers(m, k), integers(n, k).T
    fused = postlude.fuse(lambda accum: accum)
    tasks = fused._request(a, b).launches()[0].blocks
    assert tasks / (count * -(-tasks // count)) >= 0.85
    assert_same(fused(a, b), a @ b)


def sliced(accum, residual):
    low, high = accum.chunk(2, -1)
    return low - high + residual, (low + high).amax(-2)


@pytest.mark.parametrize(
    ("dtype", "batch", "m", "transposed"),
    [
        (torch.float32, (), 20, True),
        (torch.float32, (), 1, False),
        (torch.int8, (2,), 13, False),
        (torch.float64, (), 3, True),
    ],
)
def test_threads_share_a_long_k_with_few_tiles(threads, dtype, batch, m, transposed):
    threads(7)
    k = 200_003
    a, b = integers(*batch, m, k, dtype=dtype, bound=1), integers(*batch, 10, k, dtype=dtype, bound=1).mT
    if transposed:
        a, b = a.mT.contiguous().mT, b.contiguous()
    residual, fused = integers(m, 5, dtype=dtype), postlude.fuse(sliced, strict=True)
    assert "slices of K" in str(fused.explain(a, b, residual))
    assert fused._request(a, b, residual).launches()[0].blocks >= 6
    for _ in range(2):
        for found, expected in zip(fused(a, b, residual), sliced(plain_product(a, b), residual), strict=True):
            assert_same(found, expected)


def test_groups_of_rows_can_be_sliced(threads):
    threads(16)
    a, b = integers(11, 100_000, bound=1), integers(2, 100_000, 8, bound=1)
    fused, grouped = (
        postlude.fuse(lambda accum: accum + 1),
        postlude.grouped(b, torch.tensor([2, 9], dtype=torch.int32)),
    )
    assert "slices of K" in str(fused.explain(a, grouped))
    assert_same(fused(a, grouped), torch.cat([a[:2] @ b[0], a[2:9] @ b[1], torch.zeros(2, 8)]) + 1)


def test_slices_give_the_same_bits_each_time_and_in_an_export(threads):
    threads(7)
    a, b = torch.randn(12, 50_000), torch.randn(50_000, 16)
    fused = postlude.fuse(lambda accum: accum)
    first, exported = fused(a, b), torch.empty(12, 16)
    check_accuracy(first, a @ b, a.double() @ b.double())
    assert "slices of K" in str(fused.explain(a, b))
    assert all(torch.equal(fused(a, b), first) for _ in range(20))
    Export(fused.explain(a, b))(a, b, exported)
    assert torch.equal(exported, first)


@pytest.mark.parametrize("function", [lambda x: x - x.amax(-1, keepdim=True), lambda x: x.argmax(-1)])
def test_threads_share_a_few_long_rows_unless_strict(threads, function):
    threads(8)
    a, b = integers(2, 2048), integers(500, 2048).T
    shared, whole = postlude.fuse(function), postlude.fuse(function, strict=True)
    assert shared._request(a, b).launches()[0].blocks >= 8
    assert whole.explain(a, b).workspace_bytes == 0
    assert shared.explain(torch.empty(20000, 2048), b).workspace_bytes == 0
    for fused in (shared, whole):
        assert_same(fused(a, b), function(a @ b))


@pytest.mark.parametrize("workload", workloads.CPU, ids=lambda workload: workload.name)
def test_only_partials_grow_with_the_rows(workload):
    def memory(rows):
        a, b, *arguments = dataclasses.replace(workload, m=rows).inputs("meta")
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if torch.is_tensor(x) else x
            for x in (a, b, *arguments)
        ]
        fused = postlude.fuse(workload.epilogue, strict=True)
        return fused.explain(*inputs).workspace_bytes, max(
            launch.local_bytes for launch in fused._request(*inputs).launches()
        )

    (workspace, _), (tall_workspace, tall_scratch) = memory(workload.m), memory(10 * workload.m)
    has_partials = workload.epilogue in (workloads.gelu_backward, workloads.mixed_dag, workloads.cross_entropy)
    assert (workspace > 0) == has_partials
    assert tall_workspace <= 10 * workspace
    assert tall_scratch <= 4 << 20


def test_an_unknown_schedule_is_refused():
    with pytest.raises(postlude.ArgumentError, match="no product of this call has a schedule named 1x1x1"):
        postlude.fuse("accum")._with_switches(schedule="1x1x1").explain(integers(5, 4), integers(4, 6))
