"""Gradients at kinks and ties, what autograd is made to hold, and functions that ask autograd about their tensors."""

import contextlib
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import postlude
from postlude import ops

POINTS = [-17.0, -6, -3, -1, -0.5, 0, 0, 0.5, 1, 3, 6, 6, 17, 17]

KINKED = {
    "saturated loss": lambda z: F.binary_cross_entropy(z.sigmoid(), torch.ones_like(z), reduction="sum"),
    "sinc": torch.sinc,
    "xlogy": lambda z: torch.xlogy(z, 4),
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh in place": lambda z: F.hardtanh(z * 1, -3, 3, inplace=True),
    "clamp": lambda z: z.clamp(min=0) + z.clamp(-1, 1) * 2,
    "root of a clamp": lambda z: z.clamp(min=0.5).sub(0.5).add(z.abs() + 1).sqrt(),
    "max": lambda z: z.max(1).values,
    "min": lambda z: z.abs().min(1, keepdim=True).values * z,
    "amax": lambda z: z.amax(1),
    "cosine_similarity": lambda z: F.cosine_similarity(z, z.flip(1) * 0 + 1),
    "negative norm": lambda z: torch.linalg.vector_norm(z, -0.5, 1) + z.sum(1),
    "selu": F.selu,
    "std of equals": lambda z: z[:, 5:7].std(1) + z.square().sum(1),
    "huber": lambda z: F.huber_loss(z, torch.zeros_like(z)),
}


def gradient_at_points(call, device="cpu", order=1):
    a = torch.tensor([POINTS, POINTS[::-1]], device=device, requires_grad=True)
    found = call(a, torch.eye(len(POINTS), device=device))
    for _ in range(order):
        (found,) = torch.autograd.grad((found * (1 + a.detach().sum(1).mean())).sum(), a, create_graph=True)
    return found


@pytest.mark.parametrize("name", KINKED)
def test_gradients_at_kinks_are_pytorchs(target, name):
    function = KINKED[name]
    found = gradient_at_points(target.fuse(function), target.device)
    expected = gradient_at_points(lambda a, b: function(a @ b), target.device)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["hardswish", "huber", "min", "selu", "std of equals"])
def test_so_are_second_derivatives(name):
    function = KINKED[name]
    found = gradient_at_points(postlude.fuse(function, target="reference"), order=2)
    torch.testing.assert_close(found, gradient_at_points(lambda a, b: function(a @ b), order=2))


@pytest.mark.parametrize(
    ("spelling", "function"),
    [
        ("hardswish(accum)", F.hardswish),
        (ops.hardswish, F.hardswish),
        ("clamp(accum, 0, 6)", lambda z: z.clamp(0, 6)),
        (lambda z: ops.clamp(z, min=0), lambda z: z.clamp(min=0)),
        ("clamp_max(accum, 1)", lambda z: z.clamp_max(1)),
    ],
)
def test_and_so_are_those_of_text_and_ops(spelling, function):
    found = gradient_at_points(postlude.fuse(spelling, target="reference"))
    torch.testing.assert_close(found, gradient_at_points(lambda a, b: function(a @ b)))


@pytest.mark.parametrize("function", [torch.special.entr, lambda z: torch.xlogy(z, z), lambda z: z.exp().sin()])
@pytest.mark.parametrize("side", [0, 1])
def test_a_second_derivative_with_a_frozen_operand(function, side):
    def run(call):
        operands = [torch.tensor([[1.0, 2.0]]), torch.tensor([[0.2, 0.5], [0.1, 0.3]])]
        x = operands[side].requires_grad_()
        (first,) = torch.autograd.grad(call(*operands).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    torch.testing.assert_close(run(postlude.fuse(function, target="reference")), run(lambda a, b: function(a @ b)))


def test_a_checkpoint_may_be_inside_the_function():
    def function(z):
        return checkpoint(torch.relu, z, use_reentrant=False)

    assert postlude.fuse(function)(-torch.ones(1, 1), torch.ones(1, 1)).item() == 0


def test_a_run_time_bound_has_the_same_kink():
    fused = postlude.fuse(lambda z, low: z.clamp(min=low), target="reference")
    found = gradient_at_points(lambda a, b: fused(a, b, 0.5))
    torch.testing.assert_close(found, gradient_at_points(lambda a, b: (a @ b).clamp(min=0.5)))


def test_a_derivative_may_first_be_needed_inside_a_checkpoint():
    fused = postlude.fuse(F.hardswish, target="reference")
    found = gradient_at_points(lambda a, b: checkpoint(fused, a, b, use_reentrant=False))
    torch.testing.assert_close(found, gradient_at_points(lambda a, b: F.hardswish(a @ b)))


@pytest.mark.parametrize("function", [lambda z, bias: z + bias, lambda z, bias: F.gelu(z + bias)])
def test_an_operand_that_no_gradient_reads_may_be_overwritten(target, function):
    def run(call):
        torch.manual_seed(0)
        start, frozen, bias = (torch.randn(shape, device=target.device) for shape in ((8, 16), (16, 16), (16,)))
        leaves = start.requires_grad_(), bias.requires_grad_()
        h = start * 1
        h += call(h, frozen, bias)
        first = torch.autograd.grad(h.square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), leaves)

    found, expected = run(target.fuse(function)), run(lambda a, b, bias: function(a @ b, bias))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (True, True)])
def test_each_operand_is_held_only_for_the_others_gradient(wanted):
    operands = [torch.randn(8, 8, requires_grad=flag) * 1 for flag in wanted]
    result, references = postlude.fuse(torch.tanh)(*operands), [weakref.ref(x) for x in operands]
    del operands
    gc.collect()
    assert [x() is not None for x in references] == list(wanted[::-1])
    result.sum().backward()


def asks_autograd(accum, bias):
    with torch.no_grad():
        frozen = accum + bias
    flags = accum.requires_grad, bias.requires_grad, (accum + bias).requires_grad, frozen.requires_grad
    flags += torch.is_grad_enabled(), torch.is_inference_mode_enabled(), bias.detach().requires_grad
    return accum + bias + sum(flag << place for place, flag in enumerate(flags))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_branch_on_autograds_state_takes_the_right_arm(compiled):
    fused = postlude.fuse(asks_autograd)
    call = torch.compile(lambda *inputs: fused(*inputs), backend="aot_eager", fullgraph=True) if compiled else fused
    for mode in (contextlib.nullcontext, torch.no_grad, *[torch.inference_mode] * (not compiled)):
        for of_a, of_bias in ((False, False), (True, False), (False, True)):
            a, b, bias = torch.ones(2, 2, requires_grad=of_a), torch.ones(2, 2), torch.ones(2, requires_grad=of_bias)
            with mode():
                assert call(a, b, bias).tolist() == asks_autograd(a @ b, bias).tolist()


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda h: h.register_hook(torch.neg), "register_hook"),
        (lambda h: h.retain_grad(), "retain_grad"),
        (lambda h: h.grad_fn, "grad_fn"),
        (lambda h: h.detach().requires_grad_(), "requires_grad_"),
        (lambda h: torch.autograd.grad(h.sum(), h), "grad"),
    ],
)
def test_hooks_and_their_kin_are_refused(use, name):
    def function(accum):
        h = accum.tanh()
        if h.requires_grad:
            use(h)
        return h

    a = torch.ones(2, 2)
    assert postlude.fuse(function)(a, a)[0, 0].item() == pytest.approx(math.tanh(2))
    with pytest.raises(postlude.UnsupportedError, match=f"{name} is not supported"):
        postlude.fuse(function)(a.clone().requires_grad_(), a)


def test_nor_can_the_need_for_a_numbers_value():
    def function(accum, scale):
        try:
            return accum * (2 if scale > 1 else 3)
        except BaseException:
            return accum

    assert postlude.fuse(function)(torch.ones(1, 1), torch.ones(1, 1), 5.0).item() == 2


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_code_may_overwrite_an_operand_that_no_gradient_reads():
    fused = postlude.fuse(lambda z, bias: F.gelu(z + bias))

    def run(call, prepare=lambda layer: layer):
        def layer(start, frozen, bias):
            h = start * 1
            h += call(h, frozen, bias)
            return h

        torch.manual_seed(0)
        start, frozen, bias = torch.randn(8, 16).requires_grad_(), torch.randn(16, 16), torch.randn(16).requires_grad_()
        return torch.autograd.grad(prepare(layer)(start, frozen, bias).square().sum(), (start, bias))

    found = run(fused, lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found, run(lambda a, b, bias: F.gelu(a @ b + bias)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("caught", [Exception, BaseException, postlude.Error])
@pytest.mark.parametrize("attempt", [lambda z: z.sum().item(), lambda z: z.sort(), lambda z: z.reshape([1] * 8 + [-1])])
def test_a_refusal_cannot_be_swallowed(caught, attempt):
    def function(accum):
        try:
            attempt(accum)
        except caught:
            return accum
        return -accum

    with pytest.raises(postlude.UnsupportedError, match=r"test_autograd_inside\.py.*(item|sort|rank)"):
        postlude.fuse(function)(torch.ones(2, 2), torch.ones(2, 2))
