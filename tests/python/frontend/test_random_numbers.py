"""Random numbers have the right distributions, are independent, and depend only on the seed and the element."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Exponential, Normal, Uniform

import layers
import postlude
from exports import Export, aligned_bytes
from helpers import Target, assert_same, integers

REFERENCE = Target("reference")
UNLIKELY = 1e-5  # a p-value. Seeds are fixed, so a test that passes always does


def seeded(function, *inputs, seed=0, **keywords):
    torch.manual_seed(seed)
    return function(*inputs, **keywords)


def check_counts(counts, chances):
    """Pearson's chi-squared test."""
    expected = chances.double() * counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > UNLIKELY


@pytest.mark.parametrize(
    ("function", "distribution"),
    [
        (torch.rand_like, Uniform(0, 1)),
        (lambda x: torch.rand(x.shape, dtype=torch.float64), Uniform(0, 1)),
        (lambda x: x.clone().uniform_(-2, 3), Uniform(-2, 3)),
        (torch.randn_like, Normal(0, 1)),
        (lambda x: torch.randn(x.numel(), dtype=torch.float64), Normal(0, 1)),
        (lambda x: torch.empty_like(x).normal_(1, 3), Normal(1, 3)),
        (lambda x: torch.normal(x + 1, 2.0), Normal(1, 2)),
        (lambda x: torch.normal(1.0, x + 2), Normal(1, 2)),
        (lambda x: torch.normal(1.0, 2.0, x.shape), Normal(1, 2)),
        (lambda x: torch.empty_like(x).exponential_(4), Exponential(4.0)),
        ("rand(x.shape)", Uniform(0, 1)),
        ("torch.randn_like(x, dtype=float64)", Normal(0, 1)),
        ("exponential_like(x)", Exponential(1.0)),
    ],
)
def test_a_draw_has_its_distribution(function, distribution):
    x = torch.zeros(64, 128)
    found = REFERENCE.jit(function)(x)
    assert isinstance(function, str) or (found.shape, found.dtype) == (function(x).shape, function(x).dtype)
    quantiles = distribution.cdf(found.flatten().double())
    check_counts(torch.bincount((quantiles * 32).long(), minlength=32), torch.full((32,), 1 / 32))


@pytest.mark.parametrize(
    "function",
    [
        torch.bernoulli,
        lambda p: torch.empty(p.shape, dtype=torch.bool).bernoulli_(p[:, :1]),
        lambda p: torch.stack([torch.bernoulli(p[0], chance) for chance in (0, 0.02, 0.7, 1)]),
        lambda p: torch.stack([F.dropout(p[0] + 1, chance) != 0 for chance in (1, 0.98, 0.3, 0)]),
        "p.bernoulli()",
        "stack([dropout(p[0] + 1, 1), dropout(p[0] + 1, 0.98), dropout(p[0] + 1, 0.3), dropout(p[0] + 1, 0)]) != 0",
    ],
)
def test_trials_succeed_as_often_as_they_should(function):
    chances = (0, 0.02, 0.7, 1)
    found = REFERENCE.jit(function)(torch.tensor(chances)[:, None].expand(4, 3000))
    for row, chance in zip(found, chances, strict=True):
        assert abs(row.sum() - chance * len(row)) <= 4 * math.sqrt(chance * (1 - chance) * len(row))


def test_each_spelling_of_dropout_has_one_mask_and_scales_what_it_keeps():
    x = torch.arange(1.0, 121).view(2, 6, 10)
    expected = seeded(REFERENCE.jit(lambda x: F.dropout(x, 0.75)), x)
    assert 0 < expected.count_nonzero() < 60
    assert_same(expected, torch.where(expected != 0, 4 * x, 0))
    for function in (
        torch.nn.Dropout(0.75),
        lambda x: torch.native_dropout(x, 0.75, True)[0],
        lambda x: F.dropout(x.mT.contiguous().mT, 0.75, inplace=True),
        "F.dropout(x, 0.75)",
    ):
        assert_same(seeded(REFERENCE.jit(function), x), expected)
    written = x.clone()
    assert seeded(REFERENCE.jit(torch.nn.Dropout(0.75, inplace=True)), written) is written
    assert_same(written, expected)
    assert_same(seeded(REFERENCE.jit("dropout(x, p)"), x, 0.75, out=torch.empty_like(x)), expected)
    channels = REFERENCE.jit(torch.nn.Dropout1d(0.5))(x) / x
    assert set(channels.mean(-1).flatten().tolist()) == {0, 2}


def test_neighbours_draws_and_seeds_are_independent(target):
    fused, x = target.jit("rand_like(x, seed=seed), rand_like(x, seed=seed)"), torch.zeros(2, 128, 1024)
    (first, second), (next_seed, _) = ([y.cpu() for y in fused(*target.put(x), seed)] for seed in (0, 1))
    pairs = [(first, second), (first, next_seed), (second, next_seed), (first[0], first[1])]
    for lag in (1, 2, 64):
        for lines in (first.flatten(0, 1), first.flatten(0, 1).T):
            blocks = lines[: len(lines) // (2 * lag) * 2 * lag].unflatten(0, (-1, 2, lag))
            pairs.append((blocks[:, 0], blocks[:, 1]))
    for pair in pairs:
        for scale in (32, 32 * 256):  # the leading bits, and then later ones
            one, other = ((y * scale).long().flatten() % 32 for y in pair)
            check_counts(torch.bincount(one * 32 + other, minlength=1024), torch.full((1024,), 1 / 1024))


def test_a_long_row_is_uncorrelated_at_every_lag(target):
    n = 2**23
    row = target.jit("rand_like(x, seed=seed)")(*target.put(torch.zeros(n)), 1).cpu().double() - 0.5
    lags = torch.arange(1, n // 2)
    sums = torch.fft.irfft(torch.fft.rfft(row, 2 * n).abs().square())[lags]
    greatest = (sums * 12 / (n - lags).sqrt()).abs().max()  # in standard deviations
    assert len(lags) * math.erfc(greatest / math.sqrt(2)) > UNLIKELY


def test_uniform_numbers_are_never_0_or_1_in_any_dtype():
    # Rounding would make 1 of one bfloat16 number in 512, and of one float16 number in 4,096.
    for found in REFERENCE.jit("rand_like(x, bfloat16), rand_like(x, float16)")(torch.zeros(20000)):
        assert 0 < found.min() < 0.001 and 0.99 < found.max() < 1


@pytest.mark.parametrize("general", [False, True])
def test_every_target_and_schedule_gives_the_same_bits(target, general):
    text = "dropout(accum, 0.5, seed=seed), rand(accum.shape, seed=seed).mT, randn(accum.shape[1:], seed=seed)"
    fused = target.fuse(text)._with_switches(general=general)
    inputs = *target.operands(batch=(2,), exact=True), torch.tensor(-(2**40) - 3)
    found, expected = fused(*target.put(*inputs)), REFERENCE.fuse(text)(*inputs)
    assert_same(found[0], expected[0])
    assert_same(found[1], expected[1])
    torch.testing.assert_close(found[2].cpu(), expected[2])


def test_a_row_does_not_depend_on_how_many_there_are():
    fused = REFERENCE.jit(torch.rand_like)
    assert_same(seeded(fused, torch.zeros(9, 7))[:4], seeded(fused, torch.zeros(4, 7)))
    assert_same(seeded(fused, torch.zeros(3, 3, 7)).view(9, 7), seeded(fused, torch.zeros(9, 7)))
    assert fused(torch.zeros(0, 7)).shape == (0, 7) and 0 < fused(torch.zeros(())) < 1


def test_a_call_advances_the_generator_only_if_it_draws(any_target):
    dropout = torch.nn.Dropout(0.5)
    fused, (x,) = any_target.jit(dropout), any_target.put(torch.ones(8, 32))
    first, second = seeded(fused, x), fused(x)
    assert not torch.equal(first, second) and not torch.equal(first, seeded(fused, x, seed=1))
    seeded(fused.explain, x)
    dropout.eval()
    assert_same(fused(x), x)
    dropout.train()
    assert_same(fused(x), first)
    assert_same(fused(x), second)


def test_text_draws_from_numpys_generator_for_its_arrays():
    fused, x = REFERENCE.jit("x + rand_like(x)"), np.zeros(5, np.float32)
    np.random.seed(0)
    first, second = fused(x), fused(x)
    np.random.seed(0)
    assert (first != second).all() and (fused(x) == first).all()


def test_sampling_follows_the_softmax(target):
    x, head = torch.ones(20000, 8, dtype=target.dtype), (integers(24, 8) / 4).to(target.dtype)
    tokens = target.jit(layers.sample, strict=True)(*target.put(x, head), 2.0).cpu()
    check_counts(torch.bincount(tokens, minlength=24), (head.double().sum(1) / 2).softmax(0))


@pytest.mark.parametrize("name", ["cpu", "sm90"])
def test_dropout_before_a_norm_is_one_kernel(name):
    shapes = (16, 1024, 1024), (1024, 1024), (1024,), (16, 1024, 1024), (1024,), (1024,)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    assert postlude.jit(layers.dropout_norm, target=name, strict=True).explain(*inputs).kernels == 1


def test_an_export_takes_the_seed(target):
    fused = target.fuse(lambda accum: F.dropout(accum, 0.5))
    export = Export(fused.explain(*target.operands(40, 48, 32)))
    assert 'argument_0, or "seed": int64' in export.header
    a, b, seed = inputs = *target.operands(19, 48, 32, exact=True), torch.tensor(7)
    (found,) = target.put(torch.empty(19, 48, dtype=target.dtype))
    workspace = aligned_bytes(export.workspace_bytes(19), found.device)
    assert export.status(19, [*target.put(*inputs), found], workspace) == 0
    assert_same(found, REFERENCE.fuse("dropout(accum, 0.5, seed=seed)")(a, b, seed))


def test_a_graph_draws_anew_in_each_replay(gpu):
    fused, inputs = gpu.fuse(lambda accum: F.dropout(accum, 0.5)), gpu.put(*gpu.operands(exact=True))
    fused(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fused(*inputs)

    def replay():
        graph.replay()
        return found.clone()

    first, second = seeded(replay), replay()
    assert not torch.equal(first, second)
    assert_same(seeded(replay), first)
    assert_same(second, torch.where(second != 0, 2 * (inputs[0] @ inputs[1]), 0))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (torch.bernoulli, postlude.ArgumentError, "probability is not between 0 and 1"),
        (lambda x: x.clone().bernoulli_(math.nan), postlude.ArgumentError, "probability is between 0 and 1"),
        (lambda x: torch.normal(x, -x), postlude.ArgumentError, "deviation is negative"),
        (lambda x: x.clone().normal_(0, -1), postlude.ArgumentError, "deviation cannot be -1"),
        (lambda x: x.clone().exponential_(0), postlude.ArgumentError, "positive rate"),
        (lambda x: x.clone().uniform_(1, 0), postlude.ArgumentError, "needs a range"),
        (lambda x: torch.rand_like(x.int()), postlude.ArgumentError, "not int32"),
        (lambda x: torch.rand(3, generator=torch.Generator()), postlude.UnsupportedError, "(?i)generator"),
        (lambda x: torch.manual_seed(0) and torch.rand(3), postlude.UnsupportedError, "manual_seed"),
        (lambda x: torch.multinomial(x, 1), postlude.UnsupportedError, "multinomial"),
        ("dropout(x, 1.5)", postlude.ArgumentError, "not 1.5"),
        ("rand_like(x, seed=x)", postlude.ArgumentError, "a seed is one integer"),
        ("x[0] * rand(2**32 + 1)", postlude.UnsupportedError, "last dimension"),
        ("noise = rand(3)\ndef f(x): return x + noise", postlude.UnsupportedError, "move it into the def"),
    ],
)
def test_bad_draws_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        REFERENCE.jit(function)(torch.full((3,), 2.0))
