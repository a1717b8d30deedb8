"""NumPy functions, on NumPy's arrays and on CuPy's."""

import copy
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import postlude

RANDOM = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


A, B, BIAS = whole(20, 8), whole(8, 24), whole(24)


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    if request.param == "cupy" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return pytest.importorskip(request.param)


def assert_agrees(found, expected):
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True):
        ours, theirs = (x.get() if hasattr(x, "get") else np.asarray(x) for x in (ours, theirs))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=2e-5, atol=2e-5)


def in_place(xp, x, y):
    x += y
    xp.maximum(x, 0, out=x)
    x[:, ::2] *= 2
    x[x > 9] = 9
    z = np.empty_like(x)
    xp.multiply(x, 3, out=z)
    return z, x.T


FUNCTIONS = {
    "gelu": lambda xp, x, y: 0.5 * (x + y) * (1 + xp.tanh(0.79788456 * (x + 0.044715 * x**3))),
    "real": lambda xp, x, y: (
        xp.exp(x / 8),
        xp.log1p(abs(x)),
        xp.sqrt(xp.square(x)),
        xp.arctan2(x, y),
        xp.cbrt(x),
        xp.sign(x),
    ),
    "logic": lambda xp, x, y: (
        xp.where((x > y) & ~(x == 2), x, 0.5),
        xp.logical_or(x, y),
        xp.clip(x, -1, 2),
        xp.isfinite(x),
    ),
    "integers": lambda xp, x, y: (
        x.astype(np.int8) * 50,
        x.astype(np.int32) // 3,
        x.astype(np.int16) % 5,
        x.astype(np.int32) / 2,
    ),
    "promotion": lambda xp, x, y: (
        x.astype(np.int32) + y,
        x * np.float64(2),
        x.astype(np.float16) * 2.0,
        (x > 0).sum(1),
    ),
    "reductions": lambda xp, x, y: (
        x.sum(0),
        xp.mean(x, axis=1, keepdims=True),
        x.max(),
        x.argmin(1),
        x.std(axis=0, ddof=1),
        np.linalg.norm(x, axis=1),
    ),
    "softmax": lambda xp, x, y: (lambda e: e / e.sum(-1, keepdims=True))(xp.exp(x - x.max(-1, keepdims=True))),
    "layouts": lambda xp, x, y: (
        x.T[::-1],
        x.reshape(20, 2, 12).transpose(1, 0, 2),
        x[None, 3, ..., 2:9],
        np.concatenate(np.split(x, 2, 1)[::-1], -1),
        np.stack([x, x], -1),
    ),
    "indexing": lambda xp, x, y: (x + y[abs(x).astype(int) % 24], np.take_along_axis(x, x.argmax(1)[:, None], 1)),
    "own arrays": lambda xp, x, y: xp.where(xp.arange(24) <= xp.arange(20)[:, None], x, -1) * xp.linspace(0, 1, 24),
    "in place": in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(xp, name):
    a, b, bias = map(xp.asarray, (A, B, BIAS))
    function = FUNCTIONS[name]
    found = postlude.fuse(lambda accum, y: function(xp, accum, y))(a, b, bias)
    assert isinstance(found[0], xp.ndarray)
    assert_agrees(found, function(xp, a @ b, bias))


def assigned(x, key, value):
    x[key] = value
    return x


SPELLINGS = [
    lambda x, y: (x.sum(1, keepdims=1), x.sum(np.int64(1)), np.sum(a=x), x.max(1, initial=5), x.sum(0, initial=2)),
    lambda x, y: (abs(x).astype(np.uint8) < 300, abs(x).astype(np.uint8) == -1),
    lambda x, y: (x * isinstance(x, np.ndarray), x * x.itemsize, x * np.size(x, 0), x.real, x.conj()),
    lambda x, y: (x.astype(np.float64, order="C", casting="safe"), y.transpose((0,)), np.roll(x, (1, 2), (0, 1))),
    lambda x, y: (
        x[:, (1, 2)],
        x[range(20), x.argmax(1)],
        assigned(x.copy(), (..., y > 0), 7),
        assigned(x, 0, y[None]),
    ),
    lambda x, y: (*divmod(x, 2), np.sinc(x / 4), np.logaddexp2(x, y), np.logaddexp.reduce(x, 1), np.outer(y, y)),
    lambda x, y: (np.isclose(x, y), np.select([x > 1, x < 0], [x, y], 0), np.isneginf(np.where(x > 0, -np.inf, x))),
    lambda x, y: (np.ptp(x, 1), np.count_nonzero(x, 1), np.average(x, 1, abs(y) + 1), np.average(x, 0)),
    lambda x, y: tuple(f(np.where(x > 2, np.nan, x), 1) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin)),
    lambda x, y: (np.atleast_2d(y), np.atleast_3d(y), *np.broadcast_arrays(x, y), *np.unstack(x[:2])),
    lambda x, y: (np.dstack([x, x]), np.column_stack([x.T, y]), np.vstack([x, y]), np.hstack([y, x.sum()])),
    lambda x, y: (np.append(x, y), np.fliplr(x), np.flipud(x), np.diff(x, 2), np.pad(x, ((0, 0), (1, 2)))),
    lambda x, y: (np.copyto(x, y, where=x > 0), x)[1],
    lambda x, y: tuple(
        x.reshape(20, 4, 6)[key]
        for i in ([0, 3], 1)
        for key in (
            np.s_[:, i, ..., [1, 2]],
            np.s_[:, ..., i, [1, 2]],
            np.s_[:, i, [1, 2], ...],
            np.s_[None, i, ..., 0, [1, 2]],
        )
    ),
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings(function):
    assert_agrees(postlude.fuse(function, target="reference")(A, B, BIAS), function(A @ B, BIAS))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.int64])
def test_scipy_promotes_in_its_own_way(dtype):
    special = pytest.importorskip("scipy.special")

    def function(_, x):
        return (
            special.erf(x),
            special.expit(x),
            special.log1p(x),
            special.xlogy(x, x),
            special.entr(x),
            special.exp10(x),
        )

    x = abs(BIAS).astype(dtype)
    assert_agrees(postlude.fuse(function, target="reference")(A, B, x), function(None, x))


def test_numbers_and_out(xp):
    def function(accum, alpha, count, typed):
        return xp.maximum(alpha * accum, -alpha) + count + xp.sqrt(count * 1.0).astype(np.float32) * typed

    a, b, out = xp.asarray(A.astype(np.float16)), xp.asarray(B.astype(np.float16)), xp.empty((24, 20), np.float32).T
    for numbers in ((0.5, 4, np.float32(2)), (2.0, 9, np.float32(-1))):
        assert postlude.fuse(function)(a, b, *numbers, out=out) is out
        assert_agrees(out, function((a @ b).astype(np.float32), *numbers))


def test_negative_strides(xp):
    a, b, c, out = (xp.asarray(x)[::-1, ::-1] for x in (A, B, whole(20, 24), whole(20, 24)))
    assert_agrees(postlude.fuse(lambda accum, c: accum + c)(a, b, c, out=out), a @ b + c)


def test_read_only_and_oddly_stored_arrays():
    fused = postlude.fuse(lambda accum, bias: accum + bias)
    frozen = np.broadcast_to(BIAS, (20, 24))
    assert_agrees(fused(A, B, frozen), A @ B + BIAS)
    with pytest.raises(postlude.ArgumentError, match="read-only"):
        fused(A, B, BIAS, out=frozen)
    records = np.zeros((20, 24), [("flag", np.uint8), ("value", np.float32)])
    assert_agrees(fused(A.astype(">f4"), B, BIAS, out=records["value"]), A @ B + BIAS)
    assert not records["flag"].any()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_ml_dtypes(dtype):
    found = postlude.fuse(lambda accum, bias: (accum + bias).astype(dtype))(
        A.astype(dtype), B.astype(dtype), BIAS.astype(dtype)
    )
    assert_agrees(found, (A @ B + BIAS).astype(dtype))


def scalars_changed_in_place(x):
    first, total, count = x[0, 0], x.sum(), (x > 0).sum()
    before = total
    x[0, 0] = 5
    first += 1
    total += x
    count /= 2
    x[1, 1, ...] += 1
    return x, first, before, total, count


def copies_written(x):
    fresh = x.T * 2, x.T.astype(np.float64), np.zeros_like(x.T), copy.deepcopy(x.T), x.T.copy(), x.copy("F"), x[:, ::2]
    for y in fresh:
        y.reshape(-1)[0], y.T.reshape(-1)[1], y.ravel()[2] = 7, 8, 9
    return fresh


def arrays_of_one_number_written(x):
    total = x.sum()
    fresh = np.where(total > 0, total, 0), np.copy(total), np.roll(total, 1), np.tile(total, ()), np.ones_like(total)
    for y in fresh:
        y += 1
    return fresh


def reshaped_in_place(x):
    y = x[2:]
    y.shape = (-1, 6)
    y[1] = 7
    return x, y


@pytest.mark.filterwarnings("ignore:Setting the shape")
@pytest.mark.parametrize(
    "function", [scalars_changed_in_place, copies_written, arrays_of_one_number_written, reshaped_in_place]
)
def test_a_write_shows_only_where_it_does_in_numpy(function):
    assert_agrees(postlude.fuse(function, target="reference")(A, B), function(A @ B))


def test_unsigned_values_compare_exactly_with_any_integer():
    def function(x, large, n):
        return large > -1, large == n, large > 2**62, n < large

    large = np.array([0, 2**62 + 1, 2**64 - 3], np.uint64)
    for n in (-3, 2**62):
        assert_agrees(postlude.fuse(function, target="reference")(A, B, large, n), function(None, large, n))


HOLDER = types.SimpleNamespace(bias=BIAS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda accum: np.cumsum(accum), "cumsum"),
        (lambda accum: accum.argsort(), "argsort"),
        (lambda accum: np.add.accumulate(accum), "add.accumulate"),
        (lambda accum: accum.sum(where=accum > 0), "where="),
        (lambda accum: np.asarray(accum), "values"),
        (lambda accum: torch.exp(accum), "frameworks are mixed: PyTorch cannot"),
        (lambda accum: np.logaddexp.reduce(accum, initial=0), "initial="),
        (lambda accum: setattr(accum, "dtype", np.int32), "assigning to an array's dtype"),
        (lambda accum: accum + BIAS * 2, "pass that tensor"),
        (lambda accum, bias=BIAS: accum + bias * 2, "pass that tensor"),
        (lambda accum: accum + HOLDER.bias[None], "pass that tensor"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(postlude.UnsupportedError, match=message):
        postlude.fuse(function)(A, B)


def test_no_framework_is_imported_unless_it_is_used():
    script = """
import sys, postlude
assert not {"torch", "numpy", "cupy"} & sys.modules.keys()
import numpy as np
assert postlude.fuse(lambda accum: accum + 1)(np.ones((2, 3)), np.ones((3, 2))).sum() == 16
assert not {"torch", "cupy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
