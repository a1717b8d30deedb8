"""Where holding a value unrounded, or contracting an operation, could give an answer that is simply wrong."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same
from peers import backend, check_accuracy, relative_error

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def all_comparisons(_, x, number):
    return *(compare(x, number) for compare in COMPARISONS), number >= x


@pytest.mark.parametrize(("dtype", "number"), [(torch.bfloat16, -1e4), (torch.float16, 0.1), (torch.bfloat16, 257)])
@pytest.mark.parametrize("form", ["constant", "run-time", "0-d"])
def test_a_tensor_equals_the_number_that_filled_it(target, dtype, number, form):
    x = (number * torch.tensor([1, 1.02, 0.98, -1, 0, math.nan])).to(dtype)
    a, b = target.operands(4, 6, 8)
    given = torch.tensor(number, dtype=torch.float64) if form == "0-d" else number
    if form == "constant":
        found = target.run(lambda accum, x: all_comparisons(accum, x, number), a, b, x)
    else:
        found = target.run(all_comparisons, a, b, x, given)
    assert [x.tolist() for x in found] == [x.tolist() for x in all_comparisons(None, x, given)]


def test_so_does_one_that_the_function_fills(any_target):
    def function(accum, hidden):
        filled = accum.masked_fill(hidden, -1e4), torch.where(hidden, -1e4, accum), hidden.to(accum.dtype) * -1e4
        return tuple(compare(x, -1e4) for x in filled for compare in COMPARISONS)

    a, b = any_target.operands(4, 8, 8, dtype=torch.bfloat16)
    hidden = torch.rand(4, 8) < 0.5
    for ours, theirs in zip(any_target.run(function, a, b, hidden), function(a @ b, hidden), strict=True):
        assert_same(ours, theirs)


def test_a_clamps_bound_ties_with_an_element_that_holds_it(any_target):
    def function(z, bound):
        capped = z.clamp(max=bound)
        return capped, z.clamp(min=0.1) != z, capped == capped.amax(), capped.argmax(1)

    def run(call):
        a = torch.tensor([[0.1, 0.3, 0, 0]], dtype=torch.float16, device=any_target.device, requires_grad=True)
        capped, *others = call(a, torch.eye(4).to(a), 0.1)
        return [x.tolist() for x in (*others, *torch.autograd.grad(capped.sum(), a))]

    assert run(any_target.fuse(function)) == run(lambda a, b, bound: function(a @ b, bound))


def test_the_back_end_sees_an_overflow_too(fresh_dynamo, log):
    a, b = torch.full((64, 8), 300.0).half(), torch.full((8, 64), 300.0).half()
    assert (torch.compile(lambda a, b: (a @ b).nan_to_num(), backend=backend())(a, b) == 65504).all()
    assert log("fused")


def test_and_in_text_and_numpy():
    a, mask = np.ones((2, 2), np.float16), np.float16([0.1, 0.2])
    for function in ("where(mask == 0.1, 0, accum)", lambda accum, mask: np.where(mask == 0.1, 0, accum)):
        assert postlude.fuse(function)(a, a, mask).tolist() == [[0, 2]] * 2


def test_tests_for_infinity_see_an_overflow(any_target):
    def function(z):
        return z.nan_to_num(), z.isfinite(), z.isinf(), z.isposinf(), z.isneginf(), z == math.inf, z.abs() < math.inf

    a, b = torch.full((2, 8), 64.0).half(), torch.tensor([256.0, -256, 127.9375, 1] * 2).expand(8, 8).half()
    for ours, theirs in zip(any_target.run(function, a, b), function((a.float() @ b.float()).half()), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_equal_huge_logits_are_uniform(target, dtype):
    a, b = torch.full((3, 8), 1e9 / 8).to(dtype), torch.ones(8, 4, dtype=dtype)
    loss = target.run(F.cross_entropy, a, b, torch.tensor([0, 1, 3]))
    assert loss.item() == pytest.approx(math.log(4), rel=torch.finfo(dtype).eps)


def values_and_gradients(call, a, b, *others):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    result = call(a, b, *others)
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape).to(result.dtype)
    return result.detach().cpu(), *(x.cpu() for x in torch.autograd.grad(result, (a, b), weights))


def assert_within_the_bound(target, function, a, b, *others):
    def plainly(a, b, *others):
        return function(a @ b, *others)

    exact = values_and_gradients(plainly, a.double(), b.double(), *others)
    eager = values_and_gradients(plainly, *target.put(a, b, *others))
    check_accuracy(values_and_gradients(target.fuse(function), *target.put(a, b, *others)), eager, exact)


@pytest.mark.parametrize("scale", [1e4, 1e8])
@pytest.mark.parametrize(
    "function",
    [
        lambda z, y, s: F.cross_entropy(z * s, y),
        lambda z, y, s: F.cross_entropy(z * s + 0.5 * z, y, label_smoothing=0.1),
        lambda z, y, s: (F.silu(z) * s).log_softmax(-1),
        lambda z, y, s: (z * s).softmax(-1) + z,
    ],
)
def test_a_scaled_logit_cancels_against_its_maximum(target, function, scale):
    a, b = target.operands(64, 300, 32, dtype=torch.float32)
    assert_within_the_bound(target, function, a, b, torch.randint(300, (64,)), scale)


def test_a_product_that_is_used_twice_is_one_number(target):
    def function(accum, scale):
        scaled = accum * scale
        return scaled - scaled.detach(), scaled + (scaled.round() - scaled)

    zeros, whole = target.run(function, *target.operands(dtype=torch.float32), 12.3)
    assert not zeros.any()
    assert_same(whole, whole.round())


@pytest.mark.parametrize(("m", "n", "k"), [(512, 4100, 1024), (64, 1000, 1536)])
def test_a_recomputed_product_is_the_same_product(target, m, n, k):
    a, b = target.operands(m, n, k, dtype=torch.float32)
    a *= 30
    assert_within_the_bound(target, lambda z, y: F.cross_entropy(z, y, reduction="none"), a, b, (a @ b).argmax(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, shift: F.layer_norm(z + shift, z.shape[-1:]),
        lambda z, shift: F.group_norm(z + shift, 4),
        lambda z, shift: (z + shift).var(0),
        lambda z, shift: (x := z + shift) - x.mean(-1)[:, None],
    ],
)
def test_a_large_mean_is_subtracted_accurately(target, function):
    a, b = target.operands(256, 1024, 64, dtype=torch.float32)
    shift = 3000 + torch.randn(1024)
    exact = function(a.double() @ b.double(), shift.double())
    eager = relative_error(function(a @ b, shift), exact)
    assert relative_error(target.run(function, a, b, shift), exact) <= 1.1 * eager + 1e-6
