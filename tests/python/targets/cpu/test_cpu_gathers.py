"""Gathered rows, groups of K and interleaved parts, in each CPU mainloop and with each instruction."""

import ctypes
import mmap

import pytest
import torch

import postlude
import processors
from helpers import assert_same, integers, random_bytes
from lowering.test_experts import grouped
from lowering.test_k_groups import by_groups, ends_of
from targets.cpu.test_cpu_mainloops import BF16, F16, F32, F64, I8, at_the_end_of_memory, matrix, under_each_blocking

ROWS = 57  # of a source


def indices(count):
    """The last is the source's last row. One in seven is masked."""
    at = torch.randint(-ROWS, ROWS, (count,))
    at[-1] = ROWS - 2
    return at_the_end_of_memory(at + (at >= 0) * (at < ROWS - 1))


def rows_of(x, at):
    return x[at].masked_fill((at % 7 == 3)[:, None], 0)


def times(a, b):
    return torch._int_mm(a.to(I8), b) if b.dtype == I8 else a.to(b.dtype) @ b


def check(fused, expected, *inputs, words=""):
    assert words in (report := str(fused.explain(*inputs)))
    assert "gather." in report
    assert "stored: " not in report
    for found in under_each_blocking(fused, *inputs, count=3):
        assert_same(found, expected.to(found.dtype))


PACKED = [(70, 150, 77), (53, 81, 4300), (211, 530, 130)]


@pytest.mark.parametrize(
    ("processor", "source", "dtype", "layout", "shapes", "words"),
    [
        ("avx2", F32, F32, "c", PACKED, "gather.in_place"),
        ("avx2", F32, F16, "r", PACKED, "gather.rows"),
        ("avx512", I8, I8, "c", PACKED, "vnni"),
        ("amx", F32, BF16, "c", PACKED, "amx"),
        ("amx", I8, I8, "r", PACKED, "amx"),
        ("avx512", I8, I8, "c", [(3, 21, 2100), (1, 150, 77), (45, 2, 300)], "dot products"),
        ("clang", F64, F64, "c", [(3, 21, 9000), (45, 1, 300)], "dot products"),
        ("sse2", F16, F32, "r", [(4, 2100, 19), (1, 5, 9000)], "scaled rows"),
    ],
    ids=lambda x: "" if isinstance(x, list) else str(x),
)
def test_rows_of_a(monkeypatch, processor, source, dtype, layout, shapes, words):
    processors.use(monkeypatch, processor)
    fused = postlude.jit(lambda at, x, b: times(rows_of(x, at), b))
    for m, n, k in shapes:
        at, x, b = indices(m), matrix(ROWS, k, source, "r"), matrix(k, n, dtype, layout)
        check(fused, rows_of(x.double(), at) @ b.double(), at, x, b, words=words)


@pytest.mark.parametrize(
    ("processor", "dtype", "m", "words"),
    [
        ("avx2", F32, 70, "gather.transpose"),
        ("avx512", I8, 70, "vnni"),
        ("amx", BF16, 70, "amx"),
        ("clang", F16, 3, "scaled rows"),
    ],
    ids=str,
)
def test_groups_of_gathered_k(monkeypatch, processor, dtype, m, words):
    processors.use(monkeypatch, processor)
    fused = postlude.jit(lambda at, to, x, g, ends: torch._grouped_mm(rows_of(x, at).T, rows_of(g, to), offs=ends))
    x, g = matrix(ROWS, m, dtype, "r"), matrix(ROWS, 83, dtype, "r")
    for ends in (ends_of(33, 33, 0, 1, 700, 33), ends_of(9001), ends_of(3, 9000)):
        at, to = indices(int(ends[-1])), indices(int(ends[-1]))
        expected = by_groups(rows_of(x.double(), at).T, rows_of(g.double(), to), ends)
        check(fused, expected, at, to, x, g, at_the_end_of_memory(ends), words=words)


@pytest.mark.parametrize("m", [3, 40])
def test_a_decoded_weight_meets_an_a_that_is_gathered_along_k(m):
    def function(x, at, codes, scales):
        return rows_of(x, at).T @ postlude.formats.int4(codes, scales).T

    inputs = integers(ROWS, m), indices(9216), random_bytes(20, 4608), integers(20, 72, bound=1)
    check(postlude.jit(function), function(*inputs), *inputs, words="decoding")


@pytest.mark.parametrize(("period", "m"), [(2, 70), (3, 70), (4, 70), (4, 3)])
def test_interleaved_parts_are_multiplied_as_one(period, m):
    def function(accum, residual):
        parts = accum.unflatten(-1, (3, -1))[..., : 37 * period].unflatten(-1, (-1, period)).unbind(-1)
        mixed = residual + sum(part.relu() * (turn + 1) for turn, part in enumerate(parts))
        return mixed, mixed.amax(-1)

    fused = postlude.fuse(function)
    for k in (77, 4300):
        a, b, residual = integers(m, k, bound=1), matrix(k, 3 * 40 * period, F32, "r"), integers(m, 3, 37)
        assert "pack.elements" not in str(fused.explain(a, b, residual))
        for found in under_each_blocking(fused, a, b, residual):
            for ours, theirs in zip(found, function(a @ b, residual), strict=True):
                assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("layout", "rows", "words"), [("GNK", 5, "dot products"), ("GKN", 5, "scaled rows"), ("GNK", 200, "register tiles")]
)
def test_experts_stream_by_their_rows_and_idle_ones_are_never_read(layout, rows, words):
    plain = integers(8, 256, 256)
    weights = at_the_end_of_memory(plain)
    for idle in (0, 2, 3, 7):
        assert weights[idle].data_ptr() % mmap.PAGESIZE == 0
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(weights[idle].data_ptr()), weights[idle].nbytes, 0) == 0
    plain, weights = (x.mT if layout == "GNK" else x for x in (plain, weights))
    x, at, ends = integers(ROWS, 256), indices(8 * rows), ends_of(0, 1, 0, 0, 5 * rows, rows, rows, 0)
    fused = postlude.jit(lambda at, x, weights, ends: grouped(x[at], weights, ends))
    check(fused, grouped(x[at].double(), plain.double(), ends), at, x, weights, ends, words=words)
