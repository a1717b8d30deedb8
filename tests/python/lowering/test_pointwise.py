import math

import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import relative_error


def each(*functions):
    return lambda x, *rest: tuple(function(x, *rest) for function in functions)


def methods(names, prepare=lambda x: x):
    return each(*(lambda x, *rest, name=name: getattr(torch, name)(prepare(x), *rest) for name in names.split()))


SMOOTH = {
    "exponentials": methods("exp exp2 expm1 sinh cosh tanh sigmoid erf erfc"),
    "logarithms": methods("log log2 log10 log1p sqrt rsqrt reciprocal acosh", lambda x: x.abs() + 1.5),
    "trigonometry": methods("sin cos tan asin acos atan asinh atanh", lambda x: x.tanh() * 0.9),
    "powers": each(*(lambda x, p=p: (x.abs() + 0.5) ** p for p in (2, 3, 0.5, -0.5, -1, -2, 1.7)), lambda x: 2**x),
    "rectifiers": each(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.rrelu, F.hardtanh, F.hardswish),
    "gates": each(F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.mish, F.hardsigmoid, F.glu),
    "soft": each(F.softplus, lambda x: F.softplus(x, 2, 5), F.softsign, F.logsigmoid, F.tanhshrink, F.softshrink),
    "tails": each(*(lambda x, f=f: f(x * 0.25 - 3) for f in (F.gelu, F.silu, torch.sigmoid, F.softplus))),
    "decomposed": each(
        lambda x: torch.special.entr(x.abs()), lambda x: torch.xlogy(x, x * x + 1), torch.sinc, torch.deg2rad
    ),
}


@pytest.mark.parametrize("group", SMOOTH)
def test_smooth_functions(target, group):
    target.check(SMOOTH[group], *target.operands(), strict=True)


@pytest.mark.parametrize("group", ["exponentials", "logarithms", "trigonometry", "gates"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_smooth_functions_of_wide_operands(target, group, dtype):
    found = target.check(SMOOTH[group], *target.operands(dtype=dtype))
    assert all(x.dtype == dtype for x in found)


STEPPED = {
    "comparisons": methods("eq ne lt le gt ge maximum minimum fmax fmin copysign"),
    "logic": each(
        lambda x, y: (x > 0) & ~(y > 0) | (x == y) ^ (y < -1),
        lambda x, y: torch.logical_and(x, y) + torch.logical_not(y),
        lambda x, y: torch.where(x > y, x, 0.5),
        lambda x, y: x.masked_fill(y > 0, -math.inf),
        lambda x, y: x.clamp(-2, 3) + x.clamp(min=y) + x.clamp(max=1),
        lambda x, y: F.threshold(x, 1, 7) + F.hardshrink(y, 1.0) + F.prelu(x, y[0]),
    ),
    "rounding": lambda x, y: methods("floor ceil trunc round sign abs neg frac signbit")(x / 4 + y),
    "division": lambda x, y: (lambda d: (x // d, x % d, x.fmod(d), x.div(d, rounding_mode="trunc")))(y * 2 + 1),
    "integers": lambda x, y: (
        lambda i, j: (i // j, i % j, i.fmod(j), i & j, i | j, i ^ j, ~i, i << 2, i >> 1, i**2, j ** j.abs(), i / 4, -i)
    )(x.int(), y.long() * 2 + 1),
    "wrapping": lambda x, y: (x.to(torch.int8) * 100 // 3, y.abs().to(torch.uint8) - 2, x.int() * 2**30 < 0),
    "casts": lambda x, y: tuple(x.to(dtype) for dtype in (torch.bool, torch.int16, torch.float16, torch.float64)),
    "specials": lambda x, y: (lambda z: (z.isnan(), z.isinf(), z.isfinite(), z.nan_to_num(1, 2, 3)))(x / y),
}


@pytest.mark.parametrize("group", STEPPED)
def test_stepped_functions_are_exact(any_target, group):
    a, b = any_target.operands(exact=True)
    y = integers(70, 136, dtype=any_target.dtype)
    for found, expected in zip(any_target.run(STEPPED[group], a, b, y), STEPPED[group](a @ b, y), strict=True):
        assert_same(found, expected)


def test_two_operand_functions(target):
    function = methods("atan2 hypot logaddexp add sub mul")
    target.check(function, *target.operands(), target.normal(70, 136))


def test_in_place_forms(target):
    def function(accum, bias):
        x = accum.clone()
        x += bias
        x.mul_(2).relu_().add_(bias, alpha=3)
        y = torch.empty_like(x)
        torch.sub(x, 1, out=y)
        y[y > 4] = 4
        y[:, ::2] *= 2
        y[3].zero_()
        return F.silu(x, inplace=True), y

    target.check(function, *target.operands(exact=True), integers(136, dtype=target.dtype))


def test_writes_show_through_views(any_target):
    def function(accum):
        low, high = accum.chunk(2, -1)
        low += 1
        accum.T[5] = 7
        return accum, high, accum.T.contiguous().neg_()

    any_target.check(function, *any_target.operands(exact=True))


EDGES = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1e-40,
    -1e-40,
    88.7,
    88.8,
    -87.4,
    -100.0,
    -110.0,
    -1.0,
    1.0,
    3e38,
    -3e38,
]


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sqrt", "rsqrt", "exp2", "log2", "sin"]
)
def test_within_4_ulp(target, name):
    bits = torch.arange(0, 0x7F800000, 16411, dtype=torch.int32).view(torch.float32)
    x = torch.cat([torch.tensor(EDGES), bits, -bits, torch.linspace(-10, 10, 50001)])[None]
    a, b = torch.zeros(1, 1, dtype=target.dtype), torch.zeros(1, x.shape[1], dtype=target.dtype)
    found = target.run(lambda accum, x: torch.where(accum == 0, getattr(torch, name)(x), accum), a, b, x, precise=True)
    exact = getattr(torch, name)(x.double())
    finite = exact.float().isfinite()
    assert_same(found[~finite], exact.float()[~finite])
    ulp = 2 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
    assert ((found - exact).abs() / ulp)[finite].max() <= 4


def test_activations_at_the_edges(target):
    x = torch.tensor([EDGES])
    functions = (F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, torch.sigmoid, F.softplus, F.mish, F.relu)
    zeros = torch.zeros(1, 1, dtype=target.dtype), torch.zeros(1, len(EDGES), dtype=target.dtype)

    def function(accum, x):
        return each(*functions)(accum + x)

    for found, exact in zip(
        target.run(function, *zeros, x), postlude.fuse(function, target="reference")(*zeros, x), strict=True
    ):
        torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-7, equal_nan=True)


def test_casts_inside_pytorch_do_not_round(any_target):
    a, b = torch.tensor([[256.0, 1]]).bfloat16(), torch.tensor([[1.0, 1], [1, 0]]).bfloat16()
    found = any_target.run(lambda accum: (F.rms_norm(accum, (2,)) - 1).float(), a, b)
    exact = F.rms_norm(a.double() @ b.double(), (2,)) - 1
    assert relative_error(found, exact) < 1e-3


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64]


@pytest.mark.parametrize("first", DTYPES)
def test_promotion_is_pytorchs(first):
    def function(_, x, y, scalar, number):
        return (
            x + y,
            x * scalar,
            x + 1,
            x * 0.5,
            x / y,
            x * number,
            torch.where(x > 0, x, y),
            torch.cat([x, y]),
            x.sum(),
        )

    for second in DTYPES:
        arguments = torch.ones(2, dtype=first), torch.ones(2, dtype=second), torch.ones((), dtype=second), 2.0
        found = postlude.fuse(function, target="reference")(torch.ones(1, 1), torch.ones(1, 1), *arguments)
        for ours, theirs in zip(found, function(None, *arguments), strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("function", "keeps_tanh"),
    [
        (lambda x: 0.5 * x * (1 + torch.tanh(x)), False),
        (lambda x: (torch.tanh(x) + 1, 1 - torch.tanh(x) ** 2), False),
        (lambda x: (torch.tanh(x) + 1, torch.tanh(x)), True),
        (lambda x: torch.tanh(x) + 2, True),
    ],
)
def test_one_plus_tanh_is_a_sigmoid(target, function, keeps_tanh):
    a, b = target.operands()
    a[0] = 30  # far into both tails
    target.check(function, a, b)
    assert ("tanh" in dict(target.fuse(function)._request(a, b).dumps())["canonicalise"]) == keeps_tanh
