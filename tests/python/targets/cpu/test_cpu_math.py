"""The CPU's vector math, against the bounds that docs/semantics.md states."""

import math
import pathlib
import re

import mpmath
import numpy as np
import pytest
import torch

import postlude
import processors

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("tanh", "sinh", "cosh", "sin", "cos")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: special("erf", x),
    "erfc": lambda x: special("erfc", x),
}


def special(name, x):
    """NumPy has no error function, and the long double one has to be made from digits."""
    if x.dtype == np.float64:
        return getattr(torch, name)(torch.from_numpy(x)).numpy()
    with mpmath.workdps(22):
        return np.array([str(getattr(mpmath, name)(float(each))) for each in x.clip(-30, 30)], np.longdouble)


def stated_bounds(dtype):
    manual = (pathlib.Path(__file__).parents[4] / "docs" / "semantics.md").read_text()
    rows = re.findall(r"^\| (`\w+`(?:, `\w+`)*) \| ([\d.]+) \| ([\d.]+) \|$", manual, re.MULTILINE)
    return {name: float(row[1 if dtype == np.float32 else 2]) for row in rows for name in re.findall(r"\w+", row[0])}


def arguments(dtype, count):
    """Edge values, then every scale of number, and then many where the functions change."""
    limits, generator = np.finfo(dtype), np.random.default_rng(0)
    ends = np.array([limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    turning = np.concatenate(
        [np.log(ends), np.log(ends) + dtype(math.log(2)), np.log2(ends), np.sqrt(-np.log(ends[1:]))]
    )
    edges = np.concatenate(
        [[0, 1, math.inf, math.nan], ends, *(turning + step for step in (-0.7, -1e-3, 0, 1e-3, 0.7))]
    )
    bits = generator.integers(0, 1 << (limits.bits - 1), count).astype(f"u{limits.bits // 8}").view(dtype)
    spread = [generator.uniform(0, end, count) for end in (0.5, 2, 28, 1.1 * turning[0])]
    half_turns = generator.integers(0, 1 << 19, count) * (math.pi / 2)
    x = np.concatenate([edges, bits[np.isfinite(bits)], *spread, half_turns]).astype(dtype)
    return np.concatenate([x, -x])


def apply_each(zeros, x):
    return tuple(getattr(torch, name)(x - zeros) for name in EXACT)


def worst_errors(x, results):
    """In ulp. NaNs, infinities and the signs of zeros have to be right."""
    limits, worst = np.finfo(x.dtype), {}
    for (name, function), found in zip(EXACT.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))
            rounded = exact.astype(x.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite], err_msg=name)
        if name != "erf" or x.dtype == np.float32:  # mpmath has no negative zero
            np.testing.assert_array_equal(np.signbit(found[x == 0]), np.signbit(rounded[x == 0]), err_msg=name)
        if name == "sigmoid":
            finite &= exact >= limits.tiny
        ulp = np.exp2(np.floor(np.log2(np.maximum(abs(exact[finite]), limits.tiny))) - limits.nmant)
        worst[name] = float((abs(found[finite] - exact[finite]) / ulp).max())
    return worst


def assert_within_stated_bounds(x, results):
    bounds = stated_bounds(x.dtype)
    assert {name: error for name, error in worst_errors(x, results).items() if not error <= bounds[name]} == {}


def on_the_cpu(x, operands):
    zero = torch.zeros(1, 1, dtype=operands)
    results = postlude.fuse(apply_each)(zero, zero.expand(1, len(x)), torch.from_numpy(x))
    return [result[0].numpy() for result in results]


@pytest.mark.parametrize(
    ("processor", "dtype", "operands"),
    [
        (None, np.float32, torch.float32),
        (None, np.float64, torch.float64),
        (None, np.float64, torch.float32),
        ("sse2", np.float32, torch.float32),
        ("clang", np.float32, torch.float32),
    ],
)
def test_errors_are_as_stated(monkeypatch, processor, dtype, operands):
    if processor:
        processors.use(monkeypatch, processor)
    x = arguments(dtype, 30000 if dtype == np.float32 else 500)
    assert_within_stated_bounds(x, on_the_cpu(x, operands))


def test_gelu_is_as_stated():
    x = torch.linspace(-16, 16, 1_000_000)[None]
    found = postlude.fuse(torch.nn.functional.gelu)(torch.ones(1, 1), x)
    assert ((found - torch.nn.functional.gelu(x.double())) / x).abs().max() <= 2e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_powers_are_exact(dtype):
    def function(accum, twos, tens):
        return accum.exp2(), (twos + 0 * accum).log2(), (tens + 0 * accum).log10()

    powers = torch.arange(-30, 31, dtype=torch.float64)[None]
    twos, tens = (2**powers).to(dtype), (10**powers).to(dtype)
    found = postlude.fuse(function)(torch.ones(1, 1, dtype=dtype), powers.to(dtype), twos, tens)
    assert [x.tolist() for x in found] == [twos.tolist(), powers.tolist(), powers.tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_loads_and_every_tie_rounds_to_even(dtype):
    codes = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)[None]
    midpoints = (codes.float() / 2 + codes.roll(-1).float() / 2).view(torch.int32)
    x = torch.cat([midpoints - 1, midpoints, midpoints + 1]).view(torch.float32)
    zeros = torch.zeros(3, 1), torch.zeros(1, 1 << 16)
    loaded, stored = postlude.fuse(lambda accum, codes, x: (codes - accum, (x - accum).to(dtype)))(*zeros, codes, x)
    torch.testing.assert_close(loaded, codes.float().expand(3, -1), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(stored, x.to(dtype), rtol=0, atol=0, equal_nan=True)
