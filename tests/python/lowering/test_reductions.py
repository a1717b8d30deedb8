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


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_soft_labels_store_no_logits(target, reduction):
    def function(accum, labels):
        return F.cross_entropy(accum.float(), labels, reduction=reduction)

    target.check(function, *target.operands(70, 20001), torch.randn(70, 20001).softmax(-1), strict=True)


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


@pytest.mark.parametrize("n", [200, 2001])
@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_that_is_masked_whole_is_uniform(any_target, n, fill, dtype):
    def losses(accum, hidden, labels, soft):
        logits = accum.float().masked_fill(hidden, fill)
        kinds = (labels, 0.0), (labels, 0.1), (soft, 0.0)
        return tuple(F.cross_entropy(logits, y, reduction="none", label_smoothing=share) for y, share in kinds)

    def whole(accum, hidden):
        return accum.float().masked_fill(hidden, fill).log_softmax(-1)

    a, b = any_target.operands(70, n, dtype=dtype)
    hidden = (torch.arange(70) % 3 == 0)[:, None]
    inputs = a, b, hidden, torch.randint(n, (70,)), torch.randn(70, n).softmax(-1)
    found = *any_target.run(losses, *inputs, strict=True), -any_target.run(whole, a, b, hidden)
    for loss in found:
        torch.testing.assert_close(loss[::3], torch.full_like(loss[::3], math.log(n)))
    check_accuracy(found[:3], losses(a @ b, *inputs[2:]), in_float64(losses, *inputs))


@pytest.mark.parametrize("n", [200, 3000])
@pytest.mark.parametrize("written_out", [False, True])
def test_log_softmax_of_infinite_logits(any_target, n, written_out):
    def function(x, mask, weights):
        shifted = (x + mask) - (x + mask).amax(-1, keepdim=True)
        y = shifted - shifted.exp().sum(-1, keepdim=True).log() if written_out else (x + mask).log_softmax(-1)
        return y, (y * weights).sum(-1)

    mask = torch.zeros(70, n)
    mask[0], mask[1, :-3], mask[2, 0], mask[3, 7] = -math.inf, -math.inf, math.inf, math.nan
    a, b, *rest = inputs = *any_target.operands(70, n, exact=True), mask, torch.rand(70, n)
    torch.testing.assert_close(any_target.run(function, *inputs), function(a @ b, *rest), equal_nan=True)


def test_a_log_softmax_that_is_written_out_stores_no_logits(target):
    def function(accum, bias, labels):
        logits = accum.float() + bias
        shifted = logits - logits.amax(1, keepdim=True)
        log_probabilities = shifted - shifted.exp().sum(1, keepdim=True).log()
        return log_probabilities.gather(1, labels), log_probabilities.mean(1)

    inputs = *target.operands(70, 20001), torch.randn(20001), torch.randint(20001, (70, 1))
    target.check(function, *inputs, strict=True)


def test_a_maximum_and_a_shifted_sum_share_their_partials(target):
    def function(accum, bias, labels):
        return F.cross_entropy(accum + bias, labels)

    inputs = *target.operands(70, 20001), target.normal(20001), torch.randint(20001, (70,))
    assert str(target.fuse(function).explain(*target.put(*inputs))).count("partials of") == 2


@pytest.mark.parametrize("name", ["sm90", "sm80"])
def test_cross_entropy_needs_little_workspace(name):
    m, n, k = 8192, 50257, 768
    inputs = (
        torch.empty(m, k, dtype=torch.bfloat16),
        torch.empty(n, k, dtype=torch.bfloat16).T,
        torch.empty(m, dtype=torch.long),
    )
    report = postlude.fuse(workloads.cross_entropy, target=name, strict=True).explain(*inputs)
    # Each tile leaves two words a row, its maximum and its sum, and either may take 2% of what the logits would.
    assert report.workspace_bytes < 2 * 0.02 * m * n * torch.bfloat16.itemsize
