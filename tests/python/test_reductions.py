import math

import pytest
import torch
import torch.nn.functional as F

import postlude
import workloads
from helpers import assert_same, integers
from peers import check_accuracy, in_float64, relative_error

# Of a [3, 150, 640] accumulator, seen as [3, 150, 5, 128].
SPANS = {
    "rows": (2, 3),
    "columns": (1,),
    "columns and batches": (0, 1),
    "batches": (0,),
    "groups": (3,),
    "across groups": (2,),
    "blocks": (1, 3),
    "everything": (0, 1, 2, 3),
}


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize("shared_b", [True, False])
def test_exact_reductions(target, span, shared_b):
    def function(accum):
        x, dims = accum.float().unflatten(-1, (5, 128)) + 1, SPANS[span]
        flat = x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
        signs = torch.where(flat > 9, -1, 1)
        return (
            x.sum(dims),
            x.amax(dims),
            (x + 99).amin(dims),
            flat.argmax(-1),
            flat.argmin(-1),
            (x > 12).any(dims),
            (x > -9).all(dims),
            signs.prod(-1),
        )

    a, b = target.operands(150, 640, 16, batch=(3,), exact=True)
    b = b if shared_b else integers(3, 16, 640, dtype=target.dtype, bound=1)
    for found, expected in zip(target.run(function, a, b, strict=True), function(a @ b), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("span", SPANS)
def test_rounded_reductions_beside_a_full_result(target, span):
    def function(accum):
        x, dims = accum.float().unflatten(-1, (5, 128)), SPANS[span]
        return accum, (x + 1).mean(dims), x.var(dims), x.logsumexp(dims), torch.linalg.vector_norm(x, 2, dims)

    target.check(function, *target.operands(150, 640, 16, batch=(3,)), strict=True)


@pytest.mark.parametrize("group", [2, 3, 4, 7, 32, 96])
def test_groups_of_any_width(target, group):
    def function(accum):
        groups = accum.unflatten(-1, (-1, group))
        return (groups - groups.amax(-1, keepdim=True)).flatten(-2), groups.sum(-1), groups.argmax(-1)

    target.check(function, *target.operands(37, 9 * group, 8, exact=True), strict=True)


def test_reductions_of_parts_and_of_reductions(target):
    def function(accum):
        gated = torch.mul(*accum.float().chunk(2, -1))
        return (
            gated.sum(1),
            gated.abs().amax(),
            accum.float().amax(1).sum(),
            accum.argmax(1),
            accum.float().sum(1).sqrt().isnan(),
        )

    target.check(function, *target.operands(70, 1200, 8, exact=True), strict=True)


def test_a_reduction_of_an_argument_runs_first(target):
    def function(accum, x):
        return accum * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    a, b = target.operands()
    target.check(function, a, b, a, strict=True)


NORMS = {
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: x.log_softmax(-1) * w,
    "layer_norm": lambda x, w: F.layer_norm(x + w, x.shape[-1:], w, w),
    "rms_norm": lambda x, w: (F.rms_norm(x + w, x.shape[-1:], w, 1e-6), x + w),
    "normalize": lambda x, w: F.normalize(x),
    "twice": lambda x, w: F.layer_norm(x, x.shape[-1:]).softmax(-1) + x,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("n", [100, 256, 1500])
def test_reductions_that_are_used_again(target, name, n):
    target.check(NORMS[name], *target.operands(70, n), target.normal(n), strict=n <= 256 or target.name == "cpu")


def test_a_row_panel_with_a_deep_product(target):
    target.check(NORMS["layer_norm"], *target.operands(50, 3000, 2100), target.normal(3000))


@pytest.mark.parametrize("n", [200, 3000])
def test_variance_under_a_large_mean(target, n):
    def function(accum):
        x = accum.float() + 30000
        return x.var(1), x.var(0), F.layer_norm(x, (n,))

    a, b = target.operands(300, n, 16, exact=True)
    exact = (a @ b).double()
    for found, truth in zip(
        target.run(function, a, b), (exact.var(1), exact.var(0), F.layer_norm(exact, (n,))), strict=True
    ):
        assert relative_error(found, truth) < 1e-3  # float32 resolves 0.002 at 30,000, and the spread is about 5


@pytest.mark.parametrize("n", [200, 3000])
def test_rows_of_mostly_minus_infinity(target, n):
    mask = torch.full((70, n), -math.inf)
    mask[1:, -3:], mask[2, 0], mask[3, 7] = 0, math.inf, math.nan
    target.check(
        lambda x, m: ((x + m).softmax(-1), (x + m).logsumexp(-1), (x + m).argmax(-1) * 0), *target.operands(70, n), mask
    )
    found = target.run(lambda x, m: (x + m).argmax(-1), *target.operands(70, n), mask)
    assert (found[0], found[2], found[3]) == (0, 0, 7)


def test_reductions_repeat_to_the_bit(target):
    fused = target.fuse(lambda x: (x.float().sum(0), x.float().sum(1), x.float().var()))
    operands = target.put(*target.operands(1000, 1100, 64))
    first = fused(*operands)
    assert all(torch.equal(x, y) for _ in range(20) for x, y in zip(fused(*operands), first, strict=True))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("smoothing", "weighted", "cap"), [(0.0, False, None), (0.1, False, 30.0), (0.1, True, None)])
def test_cross_entropy_stores_no_logits(target, reduction, smoothing, weighted, cap):
    def function(accum, labels, weight):
        logits = accum.float() if cap is None else torch.tanh(accum.float() / cap) * cap
        return F.cross_entropy(logits, labels, weight, ignore_index=5, reduction=reduction, label_smoothing=smoothing)

    labels = torch.randint(2001, (70,))
    labels[::9], labels[1], labels[2] = 5, 0, 2000
    target.check(function, *target.operands(70, 2001), labels, torch.rand(2001) if weighted else None, strict=True)


def test_cross_entropy_of_a_batch_with_shifted_labels(target):
    def function(accum, labels):
        return F.cross_entropy(accum[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())

    target.check(function, *target.operands(20, 700, batch=(3,)), torch.randint(700, (3, 20)), strict=True)


@pytest.mark.parametrize("n", [200, 2000])
def test_confident_logits_keep_their_small_losses(target, n):
    def function(accum, boost, labels):
        return F.cross_entropy(accum + boost, labels, reduction="none"), (accum + boost).log_softmax(-1).amax(-1)

    labels = torch.randint(n, (64,))
    a, b, *rest = inputs = *target.operands(64, n, dtype=torch.float32), 14.0 * F.one_hot(labels, n), labels
    check_accuracy(target.run(function, *inputs), function(a @ b, *rest), in_float64(function, *inputs))


def test_a_label_out_of_range_gives_nan(any_target):
    labels = torch.tensor([1, 700, -1, -100])
    losses = any_target.run(workloads.cross_entropy, *any_target.operands(4, 700), labels)
    assert losses.isnan().tolist() == [False, True, True, False]
    assert losses[3] == 0


@pytest.mark.parametrize("name", ["sm90", "sm80"])
def test_cross_entropy_needs_little_workspace(name):
    m, n, k = 8192, 50257, 768
    inputs = (
        torch.empty(m, k, dtype=torch.bfloat16),
        torch.empty(n, k, dtype=torch.bfloat16).T,
        torch.empty(m, dtype=torch.long),
    )
    report = postlude.fuse(workloads.cross_entropy, target=name, strict=True).explain(*inputs)
    assert report.workspace_bytes < 0.02 * m * n * torch.bfloat16.itemsize
