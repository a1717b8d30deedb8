"""Running out of memory, and not doing so."""

import gc
import os
import weakref

import pytest
import torch

import postlude
from processes import Processes


@pytest.fixture
def process():
    return Processes(os.environ["POSTLUDE_CACHE_DIR"])


@pytest.mark.parametrize(
    ("epilogue", "target", "message"),
    [
        ("accum", "cpu", "Unable to allocate"),
        ("(accum * accum.T).amax(0)", "cpu", "bytes of workspace"),
        ("(accum * accum.T).amax(0)", "reference", ""),
    ],
)
def test_running_out_is_a_memory_error_and_the_next_call_works(process, epilogue, target, message):
    code = f"""
        import memory

        fused, ones = postlude.fuse({epilogue!r}, target={target!r}), np.ones((2**16, 1), np.float32)
        memory.cap(2 << 30)
        try:
            fused(ones, ones.T)
        except MemoryError as error:
            report(str(error), bool((fused(ones[:99], ones[:99].T) == 1).all()))
    """
    found, right, _ = process(code, OMP_NUM_THREADS="2")
    assert message in found
    assert right


@pytest.mark.parametrize("function", [lambda x, w: (x @ w).clip(0, 1) @ w, "relu(x @ w) @ w"], ids=["function", "text"])
@pytest.mark.parametrize("form", ["torch", "numpy", "gradients"])
def test_a_first_call_frees_its_arrays_without_the_collector(function, form):
    """Inductor's CUDA graphs fail if a tensor is alive only until the next collection."""
    x, w = (torch.ones(4, 4, requires_grad=form == "gradients") for _ in range(2))
    x, w = (x.numpy(), w.numpy()) if form == "numpy" else (x, w)
    fused = postlude.jit(function, target="reference")
    gc.disable()
    try:
        y = fused(x, w)
        if form == "gradients":
            y.sum().backward()
        watched = [*map(weakref.ref, (x, w, y))]
        del x, w, y
        assert [alive() is None for alive in watched] == [True] * 3
    finally:
        gc.enable()


def test_100000_calls_over_changing_shapes_leave_memory_flat(process):
    code = """
        import gc, memory

        fused = postlude.fuse(lambda accum, shift: (accum + shift, accum.sum(0)))
        tall, wide = np.ones((100, 4), np.float32), np.ones((4, 200), np.float32)

        def memory_after(turns, calls):
            # No shape comes twice, and wide ones, whose plans are larger, are spread evenly.
            for shape in (turn * 2473 % 7500 for turn in turns):
                x, y = tall[: 40 + shape % 50], wide[:, : 40 + shape // 50]
                for _ in range(calls):
                    found, sums = fused(x, y, float(shape))
                assert (found == 4 + shape).all() and (sums == 4 * len(x)).all()
            gc.collect()
            return memory.heap_bytes(), sys.getallocatedblocks(), postlude.stats()

        # The first shapes fill the memo.
        report(*memory_after(range(4000), 2), *memory_after(range(4000, 6500), 40))
    """
    heap, objects, kernels, heap_later, objects_later, kernels_later, _ = process(code, OMP_NUM_THREADS="1")
    assert heap_later - heap < 256 << 10
    assert kernels_later == kernels
    assert objects_later - objects < 1000
