"""Each CPU mainloop, instruction and copy intrinsic, on operands whose sums are exact."""

import ctypes
import mmap
import random

import pytest
import torch

import postlude
import processors
from helpers import assert_same, integers

F32, F64, F16, BF16, I8 = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8


def at_the_end_of_memory(x):
    """A contiguous copy, with a page just after it that faults."""
    size = x.numel() * x.itemsize
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, 0) == 0
    return memory[end - size : end].view(x.dtype).view(x.shape).copy_(x)


def matrix(rows, columns, dtype, layout):
    """Dense along its rows (`r`), its columns (`c`) or neither (`s`)."""
    shape = {"r": (rows, columns), "c": (columns, rows), "s": (rows, 2 * columns - 1)}[layout]
    x = at_the_end_of_memory(
        torch.randint(-128, 128, shape, dtype=I8) if dtype == I8 else integers(*shape, dtype=dtype)
    )
    return {"r": x, "c": x.T, "s": x[:, ::2]}[layout]


def under_each_blocking(fused, *inputs, out=None, count=4):
    """The call's results under its likeliest blocking, and under a few others."""
    first, *others = max((launch.schedules for launch in fused._request(*inputs, out=out).launches()), key=len)
    for name in (first, *random.Random(0).sample(others, min(count, len(others)))):
        yield fused._with_switches(schedule=name)(*inputs, out=out)


PACKED = [(70, 150, 77), (33, 17, 1), (53, 81, 4300), (211, 530, 130)]
DOTS = [(1, 150, 77), (3, 21, 2100), (4, 9, 5), (45, 1, 300), (31, 2, 131)]
ROWS = [(1, 150, 77), (4, 2100, 19), (3, 5, 1100)]

# The processor, the dtype, the layouts of a and b, the shapes, and what the report must say of the first of them.
CASES = [
    ("avx2", F32, "rc", PACKED, "6x16 register tiles"),
    ("avx2", F32, "cr", PACKED, "6x16 register tiles"),
    ("avx2", F64, "cc", PACKED, "6x8 register tiles"),
    ("avx2", F16, "ss", PACKED, "6x16 register tiles"),
    ("avx2", I8, "rc", PACKED, "fma"),
    ("avx2", F32, "rc", [*DOTS, (14, 37, 520)], "dot products"),
    ("avx2", I8, "rc", DOTS, "dot products"),
    ("avx2", F32, "cr", [*ROWS, (8, 9, 10)], "scaled rows"),
    ("avx2", I8, "rr", ROWS, "scaled rows"),
    ("sse2", F32, "cc", PACKED, "6x8 register tiles"),
    ("sse2", F64, "rc", DOTS, "dot products"),
    ("avx_vnni", I8, "rc", PACKED, "vnni"),
    ("avx512", F32, "rc", PACKED, "6x64 register tiles"),
    ("avx512", F64, "cr", PACKED, "6x32 register tiles"),
    ("avx512", BF16, "rc", DOTS, "dot products"),
    ("avx512", F32, "rr", ROWS, "scaled rows"),
    ("avx512", I8, "cr", PACKED, "vnni"),
    ("avx512", I8, "rc", DOTS, "vnni"),
    ("amx", BF16, "rc", PACKED, "amx"),
    ("amx", BF16, "cr", PACKED, "amx"),
    ("amx", I8, "rc", PACKED, "amx"),
    ("amx", I8, "ss", PACKED, "amx"),
    ("clang", BF16, "cc", PACKED, "register tiles"),
    ("clang", F32, "rr", ROWS, "scaled rows"),
]


@pytest.mark.parametrize(
    ("processor", "dtype", "layouts", "shapes", "words"),
    CASES,
    ids=[f"{case[0]}-{str(case[1])[6:]}-{case[2]}-{case[4]}" for case in CASES],
)
def test_products_are_exact_and_stay_in_bounds(monkeypatch, processor, dtype, layouts, shapes, words):
    processors.use(monkeypatch, processor)
    fused = postlude.fuse(lambda accum: accum)
    for m, n, k in shapes:
        a, b = matrix(m, k, dtype, layouts[0]), matrix(k, n, dtype, layouts[1])
        assert (m, n, k) != shapes[0] or words in str(fused.explain(a, b))
        expected = (a.double() @ b.double()).to({I8: torch.int32, F64: F64}.get(dtype, F32))
        out = at_the_end_of_memory(torch.zeros_like(expected))
        for found in under_each_blocking(fused, a, b, out=out):
            assert_same(found, expected)
            out.zero_()


@pytest.mark.parametrize(
    ("processor", "rows"), [("avx2", 3), ("avx2", 40), ("avx512", 3), ("avx_vnni", 40), ("amx", 40)]
)
def test_the_extremes_of_int8(monkeypatch, processor, rows):
    processors.use(monkeypatch, processor)
    a, b = (
        torch.tensor([-128, 127], dtype=I8).repeat(count, 9001).view(-1, 9001).sort(0).values for count in (rows, 20)
    )
    a = a[rows // 2 :][:rows]
    assert_same(postlude.fuse(lambda accum: accum)(a, b.T), (a.double() @ b.double().T).int())


def parts_groups_and_reductions(accum, residual):
    low, high = (accum + residual).unflatten(-1, (-1, 2, 19)).unbind(-2)
    return low * high, low.sum(-2), high.amax((-3, -2)), (low - low.amax(-1, keepdim=True)).sum((-3, -1))


def reductions_in_two_passes(accum, residual):
    return (accum + residual).argmax(-2), accum.sum(-2), accum.argmin(-1)


@pytest.mark.parametrize("function", [parts_groups_and_reductions, reductions_in_two_passes])
@pytest.mark.parametrize(("rows", "layout"), [(310, "c"), (3, "c"), (3, "r")])
def test_no_blocking_changes_an_epilogue(function, rows, layout):
    a, b, residual = integers(rows, 300, bound=1), matrix(300, 7 * 38, F32, layout), integers(rows, 7 * 38)
    for found in under_each_blocking(postlude.fuse(function), a, b, residual, count=12):
        for ours, theirs in zip(found, function(a @ b, residual), strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize("size", [3, 8, 12])
def test_tiny_batched_products_share_tasks(size):
    a, b = integers(3000, size, size), integers(3000, size, size)
    fused = postlude.fuse(lambda accum: accum.relu())
    assert fused._request(a, b).launches()[0].blocks < 1000
    assert_same(fused(a, b), (a @ b).relu())
