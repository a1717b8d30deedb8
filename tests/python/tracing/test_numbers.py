"""A run-time number behaves as the Python number that it stands for."""

import functools

import numpy as np
import pytest
import torch

import postlude
from helpers import integers

A, B = integers(5, 4, dtype=torch.float64), integers(4, 6, dtype=torch.float64)
fuse = functools.partial(postlude.fuse, target="reference")


def is_float(x):
    return type(x) is float


@pytest.mark.parametrize(
    "test",
    [
        lambda s: type(s) is float,
        lambda s: type(s) == int,  # noqa: E721
        lambda s: type(s) in (int, bool),
        lambda s: type(s + 1) is float,
        lambda s: type(s).__name__ == "float",
        lambda s: is_float(-s),
        lambda *numbers: float in map(type, numbers),
        lambda s: repr(s) == "2.0",
    ],
)
def test_a_branch_on_a_numbers_type(test):
    fused = fuse(function := lambda z, s: z * s if test(s) else z - s)
    for s in (2.0, 2, 3.0, np.float64(2)):
        assert torch.equal(fused(A, B, s), function(A @ B, s))


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except (ArithmeticError, postlude.Error) as error:
        return type(error)


@pytest.mark.parametrize("framework", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize(
    ("compute", "ordinary", "edge"),
    [
        (lambda s: s + s, (1, 5, -7), 2**62),
        (lambda s: (s + s + s) / 2, (1, 5, -7), 2**62),
        (lambda s: (s - 2) * 1.0, (1, 5, -7), -(2**63)),
        (lambda s: -s, (1, 5, -7), -(2**63)),
        (lambda s: abs(s), (1, 5, -7), -(2**63)),
        (lambda s: s / 3, (3, 5, -7), 2**62 + 700),
        (lambda s: 1 / s, (1, 2, -4), 0),
        (lambda s: 1 / (s * 2 - 1), (1.0, 1.5, 0.0), 0.5),
        (lambda s: s**-1, (1.0, 2.0, -4.0), 0.0),
        (lambda s: 2.0**s, (1.0, 2.0, -4.0), 2000.0),
        (lambda s: abs(s**0.5), (1.0, 4.0, 0.0), -4.0),
    ],
)
def test_arithmetic_is_pythons_and_ordinary_values_share_a_trace(framework, compute, ordinary, edge, traces):
    a, b = framework(A + 100), framework(B + 100)
    fused = fuse(function := lambda z, s: z * compute(s))
    for s in ordinary:
        assert outcome(fused, a, b, s) == outcome(function, a @ b, s)
    assert len(traces) == 1
    for each in (fused, fuse(function)):  # after ordinary values, and first
        assert outcome(each, a, b, edge) == outcome(function, a @ b, edge)
