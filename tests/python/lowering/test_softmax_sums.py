"""Sums that are weighted by a softmax: entropies, KL divergences and expectations."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical

import postlude
import workloads
from helpers import Target
from peers import check_accuracy, in_float64

WIDE = 20001  # more columns than a GPU's kernel can hold


def written_out(z, t):
    shifted = z - z.amax(-1, keepdim=True)
    total = shifted.exp().sum(-1, keepdim=True)
    return -(shifted.exp() / total * (shifted - total.log())).sum(-1)


def by_logsumexp(z, t):
    logarithm = z - z.logsumexp(-1, keepdim=True)
    return -(logarithm * logarithm.exp()).sum(-1)


def guarded(z, t):
    p = z.softmax(-1)
    return -torch.where(p > 0, p * z.log_softmax(-1), 0).sum(-1)


def masked_divergence(z, t):
    return (z.softmax(-1) * (z.log_softmax(-1) - t)).masked_fill(t.isneginf(), 0).sum(-1)


def masked_twice(z, t):
    """Where `t` is masked whole, neither mask alone covers the row."""
    is_even = torch.arange(z.shape[-1], device=z.device) % 2 == 0
    terms = z.softmax(-1) * z.log_softmax(-1)
    return terms.masked_fill(t.isneginf() & is_even, 0).masked_fill(t.isneginf() & ~is_even, 0).sum(-1)


# Of logits, and of the log-probabilities of another distribution.
SPELLINGS = {
    "product": lambda z, t: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "exp": lambda z, t: (-z.log_softmax(-1).exp() * z.log_softmax(-1)).sum(-1),
    "log": lambda z, t: -(z.softmax(-1) * z.softmax(-1).log()).sum(-1),
    "expected_logit": lambda z, t: z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
    "written_out": written_out,
    "by_logsumexp": by_logsumexp,
    "entr": lambda z, t: torch.special.entr(z.softmax(-1)).sum(-1),
    "xlogy": lambda z, t: -torch.xlogy(z.softmax(-1), z.softmax(-1)).sum(-1),
    "guarded": guarded,
    "categorical": lambda z, t: Categorical(logits=z, validate_args=False).entropy(),
    "temperature": lambda z, t: (F.softmax(z / 2, -1) * F.log_softmax(z / 2, -1) / math.log(2)).mean(-1),
    "weighted_classes": lambda z, t: (z.softmax(-1) * t[0].exp() * z.log_softmax(-1)).sum(-1),
    "expectation": lambda z, t: (z.softmax(-1) * torch.arange(z.shape[-1], device=z.device)).sum(-1),
    "divergence": lambda z, t: (z.softmax(-1) * (z.log_softmax(-1) - t)).sum(-1),
    "masked_divergence": masked_divergence,
    "masked_twice": masked_twice,
    "masked_logarithm": lambda z, t: (z.softmax(-1) * z.log_softmax(-1).masked_fill(z.isneginf(), 0)).sum(-1),
    "labels_after_mask": lambda z, t: (t.exp() * z.log_softmax(-1).masked_fill(z.isneginf(), 0)).sum(-1),
    "kl_div": lambda z, t: F.kl_div(z.log_softmax(-1), t.exp(), reduction="none").sum(-1),
    "kl_div_of_logs": lambda z, t: F.kl_div(z.log_softmax(-1), t, reduction="batchmean", log_target=True),
    "kl_div_reversed": lambda z, t: F.kl_div(t, z.log_softmax(-1), reduction="none", log_target=True).sum(-1),
    "soft_labels": lambda z, t: F.cross_entropy(t, z.softmax(-1), reduction="none"),
    "masked_labels": lambda z, t: torch.where(t > -math.inf, t.exp() * z.log_softmax(-1), 0).sum(-1),
}
# Between them they have every reduction and every kind of mask.
COMPILED = ["product", "expected_logit", "entr", "masked_divergence", "masked_labels"]


def together(accum, bias, t):
    return tuple(SPELLINGS[name](accum.float() + bias, t) for name in COMPILED)


def unfilled(m, n, k=64):
    a, weight, t = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((m, k), (n, k), (m, n)))
    return a, weight.T, t


def special_rows(n):
    """A bias for each logit and another distribution, whose rows are masked in each way or hold bad values."""
    bias, least = torch.zeros(12, n), torch.finfo(torch.float32).min
    bias[0], bias[1, :-3], bias[2, 0], bias[3, 7] = -math.inf, -math.inf, math.inf, math.nan
    bias[4, :-3], bias[5, 3:], bias[6, 5], bias[7] = least, -1e9, -math.inf, 1024
    t = (torch.randn(12, n) + bias.nan_to_num(0, 0, -math.inf)).log_softmax(-1)
    t[0], t[8, 3], t[9] = -math.inf, -math.inf, -math.inf
    return bias, t


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_stores_logits(name):
    fused = postlude.fuse(lambda x, t: SPELLINGS[name](x.float(), t.float()), target="sm90", strict=True)
    assert fused.explain(*unfilled(256, WIDE)).workspace_bytes < 0.1 * 256 * WIDE * 2


@pytest.mark.parametrize("name", SPELLINGS)
def test_gradients_of_each_spelling(name):
    a, b, t = inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in ((5, 3), (3, 7), (5, 7))]
    found, expected = postlude.fuse(SPELLINGS[name], target="reference")(*inputs), SPELLINGS[name](a @ b, t)
    torch.testing.assert_close(found, expected)
    found, expected = (torch.autograd.grad(x.sin().sum(), inputs, materialize_grads=True) for x in (found, expected))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", SPELLINGS)
def test_masked_rows_of_each_spelling(name):
    """The reference target runs the rewritten graph only where a gradient is wanted."""

    def function(x, bias, t):
        return SPELLINGS[name](x + bias, t)

    a, b, bias, t = (x.double() for x in (torch.randn(12, 3), torch.randn(3, 9), *special_rows(9)))
    found = postlude.fuse(function, target="reference")(a.requires_grad_(), b, bias, t)
    torch.testing.assert_close(found, function(a @ b, bias, t), equal_nan=True)


def masked_product(draw, factors):
    """The text of a product, with masks and signs at any depth."""
    if len(factors) == 1:
        text = factors[0]
    else:
        cut = draw.randrange(1, len(factors))
        operator = draw.choice("*/") if factors[cut:] in (["t"], ["r"]) else "*"
        text = f"({masked_product(draw, factors[:cut])} {operator} {masked_product(draw, factors[cut:])})"
    return draw.choice(["{}", "{}", "(-{})", "where(m, {}, 0)", "where(n, {}, 0)"]).format(text)


NORMALISED = {
    "softmax": ["z.softmax(-1)", "z.log_softmax(-1)"],
    "less the logsumexp": ["(z - z.logsumexp(-1, True)).exp()", "(z - z.logsumexp(-1, True))"],
    "less the maximum": ["(z - z.amax(-1, True)).exp()", "(z - z.amax(-1, True))"],
}


@pytest.mark.parametrize("spelling", NORMALISED)
@pytest.mark.parametrize("seed", range(10))
def test_masks_hide_the_nans_that_they_hide_plainly(seed, spelling):
    """The rows hold every combination of two logits, two weights, a number for the row, and two masks."""
    choices = [(0, -math.inf, math.inf, math.nan)] * 2 + [(2, math.nan)] * 3 + [(0, 1)] * 4
    bias, t, r, m, n = torch.tensor(list(itertools.product(*choices))).double().split([2, 2, 1, 2, 2], 1)
    a, b, rest = torch.randn(len(t), 3).double(), torch.randn(3, 2).double(), (bias, t, r, m.bool(), n.bool())
    draw = random.Random(seed)
    factors = [*NORMALISED[spelling], "t", "r"]
    texts = [masked_product(draw, draw.sample(factors, draw.randint(2, 4))) for _ in range(10)]
    for text in [*texts, "where(n, z.softmax(-1) * where(m, z.log_softmax(-1) * r, 0), 0)"]:
        terms = eval(f"lambda z, t, r, m, n: {text}", {"where": torch.where})

        def function(x, bias, *others, terms=terms):
            return terms(x + bias, *others).sum(-1)

        found = postlude.fuse(function, target="reference")(a.requires_grad_(), b, *rest)
        expected = function(a @ b, *rest)
        if "/ where" in text:  # dividing by zero makes an infinite weight, which the semantics allow to give NaN
            expected = expected.masked_fill(found.isnan(), math.nan)
        torch.testing.assert_close(found, expected, equal_nan=True, msg=text)


def test_a_mask_leaves_out_an_infinite_logit(target):
    def function(accum, bias, t):
        z = accum.float() + bias
        logarithm = z - z.logsumexp(-1, keepdim=True)
        return tuple(torch.where(bias < math.inf, t * x, 0).sum(-1) for x in (logarithm, logarithm.exp()))

    a, b = target.operands(3, WIDE, exact=True)
    bias, t = torch.zeros(3, WIDE), (torch.rand(3, WIDE) + 1) / WIDE
    bias[1:, 7], t[2] = math.inf, -t[2]
    found = target.run(function, a, b, bias, t, strict=True)
    assert [x[1:].tolist() for x in found] == [[-math.inf, math.inf], [0, 0]]
    torch.testing.assert_close(found, function(a @ b, bias, t), rtol=1e-4, atol=0)
    assert "partials of" in str(postlude.fuse(function, target="sm90", strict=True).explain(*unfilled(3, WIDE), t))

    a, b, bias, t = inputs = [torch.randn(x).double().requires_grad_() for x in ((5, 3), (3, 7), (5, 7), (5, 7))]
    both = postlude.fuse(function, target="reference")(*inputs), function(a @ b, bias, t)
    torch.testing.assert_close(*(torch.autograd.grad(sum(x).sum(), inputs) for x in both), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values(target, dtype):
    a, b = target.operands(12, WIDE, dtype=dtype)
    noise = torch.randn(12, WIDE)
    logits = a.float() @ b.float()
    ordinary = noise, torch.randn(12, WIDE).log_softmax(-1)
    large_offset = noise + 3000, noise.log_softmax(-1)
    confident = 20.0 * F.one_hot(torch.randint(WIDE, (12,)), WIDE), noise.log_softmax(-1)
    nearly_alike = noise, (logits + 1.01 * noise).log_softmax(-1)
    for rest in ordinary, large_offset, confident, nearly_alike:
        found = target.run(together, a, b, *rest, strict=True)
        check_accuracy(found, together(a @ b, *rest), in_float64(together, a, b, *rest))

    a, b, *rest = inputs = *target.operands(12, WIDE, exact=True, dtype=dtype), *special_rows(WIDE)
    found = dict(zip(COMPILED, target.run(together, *inputs, strict=True), strict=True))
    expected = dict(zip(COMPILED, together(a @ b, *rest), strict=True))
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-3)  # float32 sums of 1,024


@pytest.mark.parametrize("name", ["categorical", "guarded", "entr", "masked_divergence"])
def test_masked_logits_leave_the_others_their_gradients(name):
    z, t = torch.randn(4, 7, dtype=torch.float64), torch.randn(4, 7, dtype=torch.float64).log_softmax(-1)
    mask = torch.tensor([0, 0, 0, 0, 0, -math.inf, -math.inf], dtype=torch.float64)
    fused = postlude.fuse(lambda x, mask, t: SPELLINGS[name](x + mask, t + mask), target="reference")
    (found,) = torch.autograd.grad(fused(z.requires_grad_(), torch.eye(7, dtype=z.dtype), mask, t).sum(), z)
    (expected,) = torch.autograd.grad(SPELLINGS[name](z[:, :5], t[:, :5]).sum(), z)
    torch.testing.assert_close(found, expected)


def test_the_gradient_of_an_entropy_holds_nothing_like_its_logits(target):
    def gradients(function, a, b, labels):
        logarithm, entropy = function(a.requires_grad_(), b.requires_grad_(), labels)
        return torch.autograd.grad((logarithm + 0.5 * entropy).sum(), (a, b))

    def plain(a, b, labels):
        return workloads.log_probability_and_entropy(a @ b, labels)

    m, n = 512, 33_001
    a, b, labels = inputs = workloads.Workload("", plain, m, n, 16, "l", target.dtype).inputs(target.device)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(profile_memory=True, acc_events=True, activities=activities) as profile:
        found = gradients(target.fuse(workloads.log_probability_and_entropy, strict=True), *inputs)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest < m * n * target.dtype.itemsize / 4
    exact = gradients(lambda *x: in_float64(workloads.log_probability_and_entropy, *x), a.double(), b.double(), labels)
    check_accuracy(found, gradients(plain, *inputs), exact)


@pytest.mark.parametrize("name", ["product", "exp", "expected_logit", "entr", "categorical", "divergence"])
def test_each_logit_has_one_exponential(name):
    def function(x, t):
        return SPELLINGS[name](x.float(), t), x.float().logsumexp(-1)

    product, *_ = postlude.fuse(function, target="sm90")._request(*unfilled(256, WIDE)).launches()
    assert product.source.partition("struct Epilogue")[2].count("exp(") == 1


def test_text_and_numpy():
    special = pytest.importorskip("scipy.special")

    def entropy(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return special.entr(weights / weights.sum(-1, keepdims=True)).sum(-1)

    a, b = Target("cpu").operands(5, WIDE)
    text = "-sum(softmax(accum, -1) * log_softmax(accum, -1), -1)"
    for function, inputs in (text, (a, b)), (entropy, (a.numpy(), b.numpy())):
        assert postlude.fuse(function, target="sm90", strict=True).explain(*inputs).kernels == 2
    found = postlude.fuse(entropy)(a.numpy(), b.numpy())
    np.testing.assert_allclose(found, entropy(a.double().numpy() @ b.double().numpy()), rtol=1e-6)


def variance(z, t):
    p = z.softmax(-1)
    return (p * (t - (p * t).sum(-1, keepdim=True)) ** 2).sum(-1)


@pytest.mark.parametrize(
    "function",
    [
        variance,
        lambda z, t: ((z.softmax(-1) - t.exp()) * (z.log_softmax(-1) - t)).sum(-1),
        lambda z, t: (z.softmax(-1) * (z.softmax(-1) + 1e-8).log()).sum(-1),
        lambda z, t: (z.softmax(-1) * z.log_softmax(-1).clamp(min=-5)).sum(-1),
        lambda z, t: torch.where(z.softmax(-1) > 1e-4, z.softmax(-1) * z.log_softmax(-1), 0).sum(-1),
    ],
)
def test_sums_that_one_pass_would_change_take_two(function):
    with pytest.raises(postlude.UnsupportedError, match="used again"):
        postlude.fuse(function, target="sm90", strict=True).explain(*unfilled(256, WIDE))


@pytest.mark.parametrize(
    "term",
    [
        lambda z, t: t * z.log_softmax(-1),
        lambda z, t: t * (z.log_softmax(-1) - 1),
        lambda z, t: t * z.softmax(-1) * z.log_softmax(-1),
    ],
)
def test_an_infinite_weight_never_gives_a_finite_sum(term):
    x, w, t = torch.randn(1, 8).expand(41, 8), torch.randn(8, 40), torch.rand(41, 40)
    t.fill_diagonal_(math.inf)
    found = postlude.jit(lambda x, w, t: term(x @ w, t).sum(-1))(x, w, t)
    assert found.isfinite().tolist() == [False] * 40 + [True]
