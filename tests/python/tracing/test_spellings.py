"""The many ways to write one thing in PyTorch. These test the tracer, so the reference target serves."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import integers

SPELLINGS = [
    lambda x, y, row, labels: F.batch_norm(x, row, row.abs() + 1, row, row),
    lambda x, y, row, labels: F.batch_norm(x, None, None, training=True),
    lambda x, y, row, labels: F.group_norm(x.view(3, 8, 2), 2, row, row),
    lambda x, y, row, labels: F.interpolate(x[None], scale_factor=2),
    lambda x, y, row, labels: F.pad(x, (1, 2), mode="reflect"),
    lambda x, y, row, labels: torch.lerp(x * 1e30, y, 1.0),
    lambda x, y, row, labels: torch.cat([labels[:, None], torch.empty(0)], 1),
    lambda x, y, row, labels: x.sum().flip(0),
    lambda x, y, row, labels: (
        x.half().add(labels[:, None], alpha=0.5),
        x.add(y.char(), alpha=100),
        (x > 0).add(y > 0, alpha=2),
    ),
    lambda x, y, row, labels: ((x / 4).frac(), torch.addcdiv(x, y, row + 9, value=2), (x / 8).logit(0.01)),
    lambda x, y, row, labels: ((x / y).nan_to_num(), (x / y).isposinf(), (x / y).isneginf(), (x * y / y).nansum(1)),
    lambda x, y, row, labels: (
        *x.aminmax(dim=1),
        x.count_nonzero(0),
        F.mse_loss(x, y),
        F.mse_loss(x, y, reduction="sum"),
    ),
    lambda x, y, row, labels: F.binary_cross_entropy((x / 8).sigmoid(), y.sigmoid()),
    lambda x, y, row, labels: y[labels[0] % 6] + x,
    lambda x, y, row, labels: (x.t_(), x.unsqueeze_(0).transpose_(0, 1).squeeze_(1).add_(1), x),
    lambda x, y, row, labels: (x[:2].unsqueeze_(0).zero_(), x),
    lambda x, y, row, labels: (torch.max(x, 1, out=(y[:, 0], labels))[0], y, labels),
    lambda x, y, row, labels: (x.__setitem__((slice(None), row > 0), 9), x)[1],
    lambda x, y, row, labels: x * torch.Tensor([2.0]) + torch.from_numpy(np.arange(8)),
    lambda x, y, row, labels: (copy.deepcopy(x).zero_(), x),
    lambda x, y, row, labels: (setattr(x, "data", y), y.add_(1), x)[2],
    lambda x, y, row, labels: ((z := x.T * 2).contiguous().zero_(), z.reshape(-1).zero_(), z),
    lambda x, y, row, labels: ((z := x.T.clone()).T.view(-1)[:5].zero_(), z),
    lambda x, y, row, labels: (x.index_select(1, labels[0]), x[0].gather(0, labels[0])),
    lambda x, y, row, labels: (x.sum().index_select(0, labels[0] * 0), x.sum().gather(0, labels[:2] * 0)),
    lambda x, y, row, labels: x.tensor_split([5, 2], 1),
    lambda x, y, row, labels: ((z := x.view(2, 3, 8).transpose(0, 1) * 2) @ row, F.linear(z, row)),
    lambda x, y, row, labels: (x @ row[:, None], x.int()[None] @ row.int()[None, :, None]),
    lambda x, y, row, labels: F.adaptive_avg_pool2d(x.view(2, 3, 2, 4).permute(0, 3, 1, 2) * 2, 1),
    lambda x, y, row, labels: [torch.linspace(x[0, 0], labels[0], steps) for steps in (0, 1, 5)],
    lambda x, y, row, labels: (torch.linspace(4.3, -3, 50, dtype=torch.int32), torch.logspace(x[0, 0], 2, 1)),
    lambda x, y, row, labels: [torch.arange(-0.9, 4.2, 1.5, dtype=d) for d in (torch.int32, torch.int64, torch.half)],
]


def inputs(dtype=torch.float32):
    return (*(integers(*shape, dtype=dtype) for shape in ((6, 4), (4, 8), (6, 8), (8,))), torch.randint(8, (6,)))


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings(function):
    a, b, *arguments = inputs()
    copies = [x.clone() for x in arguments]
    found = postlude.fuse(function, target="reference")(a, b, *copies)
    torch.testing.assert_close((found, copies), (function(a @ b, *arguments), arguments))


def test_common_operations_import_nothing_slow():
    script = """
import sys, torch, torch.nn.functional as F, postlude
def function(x, labels):
    x = F.rms_norm(F.layer_norm(F.gelu(x).nan_to_num(), (4,)), (4,)).softmax(1)
    return F.cross_entropy(x, labels, label_smoothing=0.1), F.mse_loss(x, F.normalize(x)), x.aminmax()
postlude.fuse(function).explain(torch.ones(2, 3), torch.ones(3, 4), torch.arange(2))
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


WITH_NUMBERS = [
    lambda x, labels, s, n: torch.where(x > 0, s, 0.0),
    lambda x, labels, s, n: torch.xlogy(labels, s) + torch.xlogy(s, labels + 1),
    lambda x, labels, s, n: torch.xlogy(x, s),
    lambda x, labels, s, n: (x.clamp(0, s), labels.clamp(1, n), labels.clamp(s, 3)),
    lambda x, labels, s, n: (torch.add(x, x, alpha=s), torch.sub(x, labels[:, None], alpha=s), x.add_(x, alpha=n)),
    lambda x, labels, s, n: torch.add(labels, labels.to(torch.int8), alpha=n + 100),
    lambda x, labels, s, n: (x * (n + 1), labels * -n, labels * (1 / n), x / (n - 1)),
]


@pytest.mark.parametrize("function", WITH_NUMBERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_run_time_numbers_promote_as_numbers(function, dtype):
    a, b, _, _, labels = inputs(dtype)
    fused, keys = postlude.fuse(function, target="reference"), set()
    for numbers in ((0.5, 2), (0.25, 4)):
        torch.testing.assert_close(fused(a, b, labels, *numbers), function(a @ b, labels, *numbers))
        keys.add(fused.with_options(target="cpu").explain(a, b, labels, *numbers).key)
    assert len(keys) == 1


def test_a_run_time_number_keeps_its_precision_beside_float64():
    def function(x, s):
        return torch.where(x > 0, s, x), x.clamp(0, s), torch.add(x * 0, x, alpha=s), torch.xlogy(x, s)

    a, b = inputs(torch.float64)[:2]
    torch.testing.assert_close(
        postlude.fuse(function, target="reference")(a, b, 0.1), function(a @ b, 0.1), rtol=1e-15, atol=0
    )


@pytest.mark.parametrize("make", [torch.asarray, torch.as_tensor])
def test_a_constructor_with_a_dtype_is_a_cast(make):
    fused = postlude.fuse(lambda accum: make(accum, dtype=torch.bfloat16).float(), target="reference")
    assert fused(torch.tensor([[257.0]]), torch.ones(1, 1)).item() == 256


def test_integer_arguments_do_not_wrap():
    a, b = inputs(torch.float64)[:2]
    found = postlude.fuse(lambda x, n: x * (1 / (n * n * n)), target="reference")(a, b, 2**30)
    assert torch.equal(found, a @ b * 2.0**-90)


def test_a_tensor_made_from_numbers_has_the_default_dtype():
    found = postlude.fuse(lambda accum, s: torch.mul(s, s), target="reference")(*inputs()[:2], 0.5)
    torch.testing.assert_close(found, torch.tensor(0.25))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.gelu(x, approximate="fast"), "one of 'none', 'tanh'"),
        (lambda x: x[0].tril(), "two dimensions"),
        (lambda x: x.roll((1, 2), 0), "2 shifts"),
        (lambda x: x.flip(3), "out of range"),
        (lambda x: x.mm(x[:1, :1]), "cannot multiply"),
        (lambda x: x + torch.arange(0, 8, 0), "step"),
        (lambda x: torch.arange(3, 2.5), "from 3 to 2.5"),
        (lambda x: torch.arange(0, torch.inf), "from 0 to inf"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(postlude.ArgumentError, match=message):
        postlude.fuse(function)(*inputs()[:2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.tensor_split(torch.tensor([1, 2])), "tensor_split needs a tensor's values"),
        (lambda x: x[torch.ones(6, dtype=torch.uint8)], "indexing by a mask"),
    ],
)
def test_shapes_that_depend_on_data_are_refused(function, message):
    with pytest.raises(postlude.UnsupportedError, match=message):
        postlude.fuse(function)(*inputs()[:2])


def test_a_dimension_passed_as_an_argument_is_not_an_operand():
    def function(x, dim):
        return x.max(dim)[0], torch.min(x, dim)[1]

    a, b = inputs()[:2]
    fused = postlude.fuse(function, target="reference")
    for dim in (1, 0):
        torch.testing.assert_close(fused(a, b, dim), function(a @ b, dim))


@pytest.mark.parametrize("function", [lambda accum, s, dim: (accum * s).sum(dim), "sum(accum * s, dim)"])
def test_numpys_scalars_are_numbers_beside_tensors(function):
    a, b = inputs()[:2]
    fused = postlude.fuse(function, target="reference")
    for scale in (np.float32(0.5), 0.25, np.float16(2), np.int8(3)):
        assert torch.equal(fused(a, b, scale, np.int64(1)), (a @ b * float(scale)).sum(1))
    assert torch.equal(postlude.fuse("accum * s", target="reference")(a, b, np.float32(0.5)), a @ b / 2)
