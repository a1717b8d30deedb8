"""Operands whose rows are chosen by indices, and are read where they lie. Small integers make every sum exact."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import postlude
from exports import Export
from helpers import Target, assert_same, integers, random_bytes
from lowering.test_k_groups import BF16, E4M3, F16, F32, I8, by_groups, ends_of

ROWS = 90  # of a source


def small(*shape, dtype):
    return integers(*shape, dtype=dtype, bound=1)


def indices(*shape, rows=ROWS):
    """Half of them are negative, and many are repeated."""
    return torch.randint(-rows, rows, shape)


def widened(inputs):
    return [x.double() if x.is_floating_point() or x.dtype == I8 else x for x in inputs]


def check(target, function, *inputs, fused=None, plain=None):
    found = (fused or target.jit(function))(*target.put(*inputs))
    assert_same(found, (plain or function)(*widened(inputs)).to(found.dtype))


def stored(target, function, *inputs):
    """The report's lines about values that are stored for a product, other than plain operands that a GPU packs."""
    report = str(target.jit(function).explain(*target.put(*inputs)))
    return [line for line in report.splitlines() if re.match("stored: (?!packed )", line)]


def check_in_place(target, function, *inputs, plain=None):
    """Only the CPU and Hopper promise to store no copy."""
    check(target, function, *inputs, plain=plain)
    assert target.name == "sm80" or not stored(target, function, *inputs)


def rows_times(x, at, weight):
    return x[at] @ weight


def gradient(x, at, g, to):
    return x[at].T @ g[to]


@pytest.mark.parametrize("layout", ["NK", "KN"])
def test_sizes_that_change(any_target, layout):
    fused = any_target.jit(rows_times)
    for m, n, k in (
        (70, 136, 72),
        (1, 136, 72),
        (3, 40, 200),
        (16, 264, 520),
        (531, 520, 200),
        (131, 35, 77),
        (0, 8, 8),
    ):
        weight = small(n, k, dtype=any_target.dtype).T if layout == "NK" else small(k, n, dtype=any_target.dtype)
        check(any_target, rows_times, small(ROWS, k, dtype=any_target.dtype), indices(m), weight, fused=fused)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, I8, E4M3], ids=str)
def test_each_dtype(target, dtype):
    def function(x, at, weight):
        if x.dtype == E4M3:
            one = torch.ones((), device=x.device)
            return torch._scaled_mm(x[at], weight, one, one, out_dtype=F32)
        return torch._int_mm(x[at], weight) if x.dtype == I8 else x[at] @ weight

    inputs = small(ROWS, 208, dtype=dtype), indices(150).int(), small(144, 208, dtype=dtype).T
    (check_in_place if target.name == "cpu" or dtype != F32 else check)(target, function, *inputs)


# Each takes a table of shape (ROWS, 72), indices of shape (4, 35) that are not negative, and a (136, 72) weight.
SPELLINGS = {
    "batched": lambda x, at, w: F.linear(x[at], w),
    "embedding": lambda x, at, w: F.linear(F.embedding(at, x), w).relu(),
    "index_select": lambda x, at, w: x.index_select(0, at[1]) @ w.T,
    "divided": lambda x, at, w: x[at.flatten() // 3] @ w.T,
    "strided indices": lambda x, at, w: x[at.T] @ w.T,
    "twice": lambda x, at, w: x[at[0][at[1] % 35]] @ w.T,
    "sliced source": lambda x, at, w: x[3::2, 8:][at[0] % 40] @ w[:, 8:].T,
    "within batches": lambda x, at, w: x.view(2, 45, 72)[:, at[0] // 2] @ w.T,
    "a weight for each batch": lambda x, at, w: x[at] @ w[:128].view(4, 32, 72).mT,
    "sliced result": lambda x, at, w: (x[at.flatten()] @ w.T)[5::3, 8:],
    "halves": lambda x, at, w: torch.sub(*F.linear(x[at], w).chunk(2, -1)),
    "one token": lambda x, at, w: x[:1][at[0] // ROWS] @ w.T,
    "masked": lambda x, at, w: torch.where((at % 3 > 0)[..., None], x[at], 0) @ w.T,
    "filled": lambda x, at, w: x[at[0]].masked_fill((at[1] > 40)[:, None], 0) @ w.T,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_store_no_copy(target, name):
    x, weight = small(ROWS, 72, dtype=target.dtype), small(136, 72, dtype=target.dtype)
    check_in_place(target, SPELLINGS[name], x, torch.randint(ROWS, (4, 35)), weight)


# These take the same. Something is stored, or may be.
COMPUTED = {
    "source": lambda x, at, w: (x.relu() - x.flip(0))[at] @ w.T,
    "source from a product": lambda x, at, w: (x @ w.T).clamp(-2, 2)[at] @ w,
    "source from a reduction": lambda x, at, w: (x - x.amax(0))[at] @ w.T,
    "index from a product": lambda x, at, w: x[(w @ x.T).argmax(-1)] @ w.T,
    "index from a reduction": lambda x, at, w: x[at.sum(0) % ROWS] @ w.T,
    "scaled rows": lambda x, at, w: (x[at] * (at % 3)[..., None]) @ w.T,
    "filled with ones": lambda x, at, w: x[at].masked_fill((at > 40)[..., None], 1) @ w.T,
    "rows used again": lambda x, at, w: x[at] + x[at] @ w[:72],
    "columns of b": lambda x, at, w: x @ w[at[0]].T,
    "columns of a": lambda x, at, w: x[:, at[0] % 72] @ w[:35],
    "source by columns": lambda x, at, w: x.T[at % 72] @ w[:ROWS],
    "unaligned source": lambda x, at, w: x[:, 1:][at] @ w[:, 1:].T,
    "rows that are not whole": lambda x, at, w: x.view(-1, 36)[at[:2].T].flatten(1) @ w.T,
}


@pytest.mark.parametrize("name", COMPUTED)
def test_computed_sources_and_indices(target, name):
    x, weight = small(ROWS, 72, dtype=target.dtype), small(136, 72, dtype=target.dtype)
    check(target, COMPUTED[name], x, torch.randint(ROWS, (4, 35)), weight)


def test_a_computed_source_is_stored_in_place_of_its_rows(target):
    inputs = small(ROWS, 72, dtype=target.dtype), indices(500), small(136, 72, dtype=target.dtype)
    lines = stored(target, COMPUTED["source"], *inputs)
    assert target.name == "sm80" or [f"({ROWS}, 72)" in line for line in lines] == [True]


@pytest.mark.parametrize("m", [3, 150])
def test_a_masked_row_is_zero_whatever_it_holds(any_target, m):
    def function(x, at, weight):
        return x[at].masked_fill((at < 9)[:, None], 0) @ weight

    x, at = small(ROWS, 200, dtype=any_target.dtype), torch.arange(m) * 7 % ROWS
    x[:9] = torch.nan
    check(any_target, function, x, at, small(136, 200, dtype=any_target.dtype).T)


WEIGHTS = {
    "padded": lambda x, at, w, codes, scales: x[at] @ F.pad(w[:130, :250], (0, 6, 0, 6)).T,
    "cast": lambda x, at, w, codes, scales: x[at] @ codes.view(I8).clamp(-1, 1).repeat(1, 2).to(x.dtype).T,
    "decoded": lambda x, at, w, codes, scales: x[at] @ postlude.formats.int4(codes, scales.to(x.dtype)).T,
    "two": lambda x, at, w, codes, scales: x[at] @ w[:64].T - (x[at] @ w[72:].T).relu(),
    "side by side": lambda x, at, w, codes, scales: x[at] @ torch.cat([w[96:], w[:48]]).T,
}


@pytest.mark.parametrize("m", [5, 150])
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_beside_gathered_rows(target, name, m):
    x, weight = small(ROWS, 256, dtype=target.dtype), small(136, 256, dtype=target.dtype)
    check(target, WEIGHTS[name], x, indices(m), weight, random_bytes(136, 128), small(136, 2, dtype=target.dtype))


def test_a_source_of_another_dtype_is_rounded(target):
    def function(x, at, weight):
        return x[at].to(weight.dtype) @ weight

    x, weight = small(ROWS, 72, dtype=F32) * (1 + 2**-12), small(72, 136, dtype=BF16)
    check(target, function, x, indices(70), weight, plain=lambda x, at, weight: x.round()[at] @ weight)


def test_rows_gathered_along_k(any_target):
    fused = any_target.jit(gradient)
    for m, n, k in ((72, 136, 200), (264, 280, 333), (8, 72, 4500), (35, 53, 1), (8, 8, 0)):
        x, g = small(ROWS, m, dtype=any_target.dtype), small(ROWS, n, dtype=any_target.dtype)
        check(any_target, gradient, x, indices(k), g, indices(k), fused=fused)


ALONG_K = {
    "a": lambda x, at, g, to: (x[at].T, g),
    "b": lambda x, at, g, to: (x.T, g[to]),
    "both": lambda x, at, g, to: (x[at // 2].T, g[to]),
    "masked": lambda x, at, g, to: (x[at].masked_fill((to < 0)[:, None], 0).T, g[to].where((at < 99)[:, None], 0)),
}


@pytest.mark.parametrize("name", ALONG_K)
def test_groups_of_k_gather_their_rows(target, name):
    def function(ends, *inputs):
        y = torch._grouped_mm(*ALONG_K[name](*inputs), offs=ends)
        return y[..., :72] - y[..., 72:].relu()

    def plain(ends, *inputs):
        y = by_groups(*ALONG_K[name](*inputs), ends)
        return y[..., :72] - y[..., 72:].relu()

    x, g = small(400, 136, dtype=target.dtype), small(400, 144, dtype=target.dtype)
    at, to = indices(2, 400, rows=400)
    check_in_place(target, function, ends_of(70, 0, 70, 70, 1, 150), x, at, g, to, plain=plain)


def test_a_result_may_overwrite_the_source_or_the_index(any_target):
    def over_source(x, at, weight):
        x.copy_(x[at] @ weight)

    def over_index(x, at, weight):
        at.copy_((x[at] @ weight).argmax(-1))

    for function in (over_source, over_index):
        inputs = [
            small(700, 136, dtype=any_target.dtype),
            indices(700, rows=700),
            small(136, 136, dtype=any_target.dtype),
        ]
        ours = any_target.put(*(x.clone() for x in inputs))
        any_target.jit(function)(*ours)
        function(*inputs)
        for found, expected in zip(ours, inputs, strict=True):
            assert_same(found, expected)


# Each takes a (ROWS, 72) matrix, 80 indices and two ends.
BAD_INDICES = {
    "rows": lambda x, at, ends: x[at] @ x.T,
    "grouped rows": lambda x, at, ends: torch._grouped_mm(x[at], x[:80].view(2, 40, 72).mT, offs=ends),
    "along K": lambda x, at, ends: x[:80].T @ x[at],
    "groups of K": lambda x, at, ends: torch._grouped_mm(x[at].T, x[:80], offs=ends),
}


@pytest.mark.parametrize("host", ["cpu", "reference"])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises_on_the_cpu(host, name):
    fused, x, good = Target(host).jit(BAD_INDICES[name]), small(ROWS, 72, dtype=F32), indices(80)
    for row, bad in ((0, ROWS), (79, -ROWS - 1), (33, 2**40)):
        with pytest.raises(IndexError, match=f"index or label {bad} is out of bounds"):
            fused(x, good.index_fill(0, torch.tensor(row), bad), ends_of(30, 40))
    assert fused(x, good, ends_of(30, 40)).isfinite().all()


CHILD = """
import sys, torch, postlude
sys.path[:] = {path}
from lowering.test_gathered_rows import BAD_INDICES, ROWS
x, at = torch.ones(ROWS, 72, device="cuda", dtype=torch.bfloat16), torch.zeros(80, device="cuda", dtype=torch.int64)
ends = torch.tensor([30, 80], device="cuda", dtype=torch.int32)
fused = postlude.jit(BAD_INDICES[{name!r}], target={target!r})
fused(x, at, ends)
torch.cuda.synchronize()
print("passed", flush=True)
at[79] = 2**40
fused(x, at, ends)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("name", ["grouped rows", "groups of K"])
def test_a_bad_index_fails_an_assertion_on_a_gpu(gpu, name):
    code = CHILD.format(path=sys.path, name=name, target=gpu.name)
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (child.returncode, child.stdout.split()[0]) == (1, "passed"), child.stderr
    assert "assert" in child.stderr.lower()
    assert "is out of bounds" in child.stdout + child.stderr


def test_a_native_export_gathers_at_any_m(target):
    def function(at, x, weight):
        return (x[at] @ weight).relu()

    x, weight = small(ROWS, 72, dtype=target.dtype), small(136, 72, dtype=target.dtype).T
    export = Export(target.jit(function).explain(*target.put(indices(70, 2), x, weight)))
    for m in (1, 5, 70, 700):
        at = indices(m, 2)
        found = torch.empty(m, 2, 136, dtype=target.dtype, device=target.device)
        export(*target.put(at, x, weight), found)
        assert_same(found, function(at, x, weight))
    if target.name == "cpu":
        with pytest.raises(RuntimeError, match="BAD_DATA"):
            export(at + 2 * ROWS, x, weight, found)
