"""Indices, labels, divisors and probabilities that plain code refuses, and that only a running kernel can see."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import Target, assert_same, integers

M, N, K = 37, 21, 16

# Each takes the product and an index for each row, which is good from 0 to N - 1.
LOOKUPS = {
    "cross_entropy": lambda z, at: F.cross_entropy(z.float(), at),
    "smoothed": lambda z, at: F.cross_entropy(z.float(), at, label_smoothing=0.1, reduction="none"),
    "gather": lambda z, at: z.gather(1, at[:, None]),
    "table": lambda z, at: z + torch.eye(N, dtype=z.dtype, device=z.device)[at],
    "pairs": lambda z, at: z[torch.arange(M, device=z.device).flip(0), at],
    "embedding": lambda z, at: z + F.embedding(at, torch.eye(N, dtype=z.dtype, device=z.device)),
    "one_hot": lambda z, at: z * F.one_hot(at, N),
    "index_add": lambda z, at: z.new_zeros(N, N).index_add(0, at, z.sign()),
    "summed rows": lambda z, at: z[:N][at].sign().unflatten(0, (1, M)).sum(1),
    "by the product": lambda z, at: torch.arange(N, device=z.device)[(z * 0).long() + at[:, None]],
}


@pytest.fixture(params=["cpu", "reference"])
def host(request):
    return Target(request.param)


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_raises_on_the_cpu(host, name):
    a, b = host.operands(M, N, K, exact=True)
    fused, good = host.fuse(LOOKUPS[name]), torch.randint(N, (M,))
    for row, bad in ((0, N), (M - 1, -N - 1), (17, 2**40)):
        with pytest.raises(IndexError, match=f"index or label {bad} is out of bounds") as caught:
            fused(a, b, good.index_fill(0, torch.tensor(row), bad))
        assert isinstance(caught.value, postlude.ArgumentError)
        assert isinstance(caught.value, RuntimeError)
    torch.testing.assert_close(fused(a, b, good), LOOKUPS[name](a @ b, good))


@pytest.mark.parametrize("name", LOOKUPS)
def test_good_indices_pass(target, name):
    a, b = target.operands(M, N, K, exact=True)
    good = torch.randint(N, (M,))
    torch.testing.assert_close(target.run(LOOKUPS[name], a, b, good), LOOKUPS[name](a @ b, good))


def test_padding_is_not_checked(target):
    """A tile's padding reads as zero, which would be a bad index here, and a bad divisor."""

    def function(accum, table, positions, divisors):
        return table[positions - 100] + table[accum.long() - 64] + positions // divisors

    a, b = torch.ones(M, 64, dtype=target.dtype), torch.ones(64, 24, dtype=target.dtype)
    arguments = integers(5), torch.randint(100, 105, (M, 24), dtype=torch.int32), torch.randint(1, 4, (M, 24))
    assert_same(target.run(function, a, b, *arguments), function(a @ b, *arguments))


def test_an_ignored_label_is_no_fault(target):
    a, b = target.operands(M, N, K, exact=True)
    labels, weights = torch.randint(N, (M,)).index_fill(0, torch.tensor([0, 9]), 255), torch.rand(N)

    def loss(accum, labels, weights):
        return F.cross_entropy(accum.float(), labels, weights, ignore_index=255)

    torch.testing.assert_close(target.run(loss, a, b, labels, weights), loss(a @ b, labels, weights))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z, y: z.long() // y, "divided by zero"),
        (lambda z, y: z.int() % y, "divided by zero"),
        (lambda z, y: torch.fmod(y + 1, y) + z, "divided by zero"),
        (lambda z, y: torch.div(z.long(), 0, rounding_mode="trunc"), "divided by zero"),
        ("floor_divide(to(accum, 'int32'), y)", "divided by zero"),
        (lambda z, y: z.long() ** -1, "negative power"),
        (lambda z, y: F.binary_cross_entropy(z, z.sigmoid()), "not between 0 and 1"),
    ],
)
def test_other_bad_data_raises_on_the_cpu(host, function, message):
    with pytest.raises(postlude.ArgumentError, match=message):
        host.run(function, *host.operands(M, N, K, exact=True), torch.arange(N).flip(0))


def test_numpy_keeps_its_own_rules():
    a, b, y = integers(M, K).numpy(), integers(K, N).numpy(), np.arange(N)

    def divided(z, y):
        return z.astype(np.int64) // y, z.astype(np.int64) % y

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(postlude.fuse(divided)(a, b, y), divided(a @ b, y))
    with pytest.raises(IndexError, match=f"{N} is out of bounds"):
        postlude.fuse(lambda z, y: z[:, y + 1])(a, b, y)
    with pytest.raises(ValueError, match="negative power"):
        postlude.fuse(lambda z, y: z + y ** (y - 1))(a, b, y)


def test_a_failed_call_leaves_its_arguments_as_they_were():
    def updates(accum, residual, table, positions):
        residual += accum + table[positions]

    a, b, residual, table = integers(M, K), integers(K, N), integers(M, N), integers(5, N)
    before, positions = residual.clone(), torch.arange(M) // 7
    with pytest.raises(IndexError):
        postlude.fuse(updates)(a, b, residual, table, positions)
    with pytest.raises(IndexError):
        postlude.fuse(lambda z, x, table, at: z + x + table[at])(a, b, residual, table, positions, out=residual)
    assert_same(residual, before)


def test_a_bad_label_raises_with_gradients_and_under_the_back_end(fresh_dynamo):
    from peers import backend

    a, b = torch.randn(M, K).bfloat16().requires_grad_(), torch.randn(K, 500).bfloat16()
    labels = torch.full((M,), 500)
    with pytest.raises(IndexError):
        postlude.fuse(F.cross_entropy)(a, b, labels)
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        torch.compile(lambda a, b, y: F.cross_entropy(a @ b, y), backend=backend())(a, b, labels)


CHILD = """
import sys, torch, postlude
sys.path[:] = {path}
from lowering.test_bad_data import LOOKUPS, M, N, K
a, b = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in ((M, K), (K, N)))
at = torch.zeros(M, device="cuda", dtype=torch.int64)
fused = postlude.fuse(LOOKUPS[{name!r}], target={target!r})
fused(a, b, at)
torch.cuda.synchronize()
print("passed", flush=True)
at[M - 1] = N
fused(a, b, at)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("name", ["cross_entropy", "table", "index_add", "summed rows", "by the product"])
def test_a_bad_index_fails_an_assertion_on_a_gpu(gpu, name):
    code = CHILD.format(path=sys.path, name=name, target=gpu.name)
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (child.returncode, child.stdout.split()[0]) == (1, "passed"), child.stderr
    assert "CUDA error" in child.stderr
    assert "assert" in child.stderr.lower()
    assert "is out of bounds" in child.stdout + child.stderr


@pytest.mark.parametrize("name", LOOKUPS)
def test_checks_leave_wgmma_asynchronous(name):
    from postlude import _core, _specialisation

    _specialisation.find_nvrtc()
    a, b = torch.empty(M, 64, dtype=torch.bfloat16), torch.empty(N, 64, dtype=torch.bfloat16).T
    request = postlude.fuse(LOOKUPS[name], target="sm90")._request(a, b, torch.zeros(M, dtype=torch.int64))
    sources = [launch.source for launch in request.launches()]
    assert any(re.search(r"check\((v\d|passed)", source) for source in sources)
    for source in (source for source in sources if "= check(" in source):
        assert "serialized" not in _core.ptxas_log(source, 90)


def test_cupy_wraps_its_indices(gpu):
    cupy = pytest.importorskip("cupy")

    def function(accum, table, at):
        return accum + table[at], table.take(at, axis=0)

    a, b, table = (cupy.asarray(integers(*shape).numpy()) for shape in ((4, K), (K, N), (5, N)))
    at = cupy.array([0, 7, -1, -13])
    for ours, theirs in zip(gpu.fuse(function)(a, b, table, at), function(a @ b, table, at), strict=True):
        assert ours.tolist() == theirs.tolist()
