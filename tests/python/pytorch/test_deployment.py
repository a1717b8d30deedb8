"""Modules that hold a `Fused`, through torch.export, AOTInductor and torch.func."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import postlude
from helpers import random_bytes
from postlude import formats, ops

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

jit = functools.partial(postlude.jit, target="reference")
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
WIDTH = 32


class Holder(nn.Module):
    """Calls `function` on its input and its own buffers."""

    def __init__(self, function, *tensors):
        super().__init__()
        self.function = jit(function)
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"tensor{index}", tensor)

    def forward(self, x):
        return self.function(x, *self.buffers())


class CompiledChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8))
        self.function = jit(self.child)

    def forward(self, x):
        return self.function(x)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 8)
        self.register_buffer("cache", torch.zeros(64, 8))

    @jit
    def forward(self, x):
        y = F.linear(x, self.weight, self.bias)
        self.cache[torch.arange(x.shape[0])] = y.detach()
        return y + self.cache.sum(0)


class WritingTwice(nn.Linear):
    """Right only if the call returns the very tensor that it wrote."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.function = jit(self.add_to)

    def add_to(self, x, residual):
        return residual.add_(F.linear(x, self.weight, self.bias))

    def forward(self, x):
        self.function(x, residual := x * 2).mul_(3)
        return residual


def replaced_forward():
    module = nn.Linear(WIDTH, 8)
    module.forward = jit(module.forward)
    return module


def quantised():
    def function(x, blocks, packed, scales):
        hidden = ops.gelu(F.linear(x, formats.q4_0(blocks, dtype=x.dtype)))
        return F.linear(hidden, formats.int4(packed, scales))

    blocks = torch.cat([(torch.rand(16, 1) / 16).half().view(torch.uint8), random_bytes(16, 16)], -1)
    return Holder(function, blocks, random_bytes(8, 2, dtype=torch.int32), torch.rand(8, 1) / 16)


def experts():
    ends = torch.tensor([1, 1, 4], dtype=torch.int32)
    return Holder(lambda x, b, ends: (x @ postlude.grouped(b, ends)).tanh(), torch.randn(3, WIDTH, 8) / 8, ends)


MODULES = [CompiledChild, Caching, WritingTwice, replaced_forward, quantised, experts]


def exported(module, strict):
    rows = {0: torch.export.Dim("rows", min=5, max=60)}
    return torch.export.export(module, (torch.randn(6, WIDTH),), dynamic_shapes=[rows], strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", MODULES)
def test_an_export_is_right_at_other_sizes(make, strict):
    module, x = make(), torch.randn(11, WIDTH)
    program = exported(copy.deepcopy(module), strict).module()
    assert "postlude" not in program.code
    close(program(x), module(x))
    close(dict(program.named_buffers()), dict(module.named_buffers()))


@pytest.mark.parametrize("make", MODULES)
def test_transforms(make):
    module, x, tangent = make(), torch.randn(7, WIDTH), torch.randn(7, WIDTH)

    def loss(x, buffers):
        return functional_call(module, {name: each.clone() for name, each in buffers.items()}, x).sin().sum()

    buffers = {name: each for name, each in module.named_buffers() if name == "cache"}
    (gradient,) = torch.autograd.grad(loss(leaf := x.clone().requires_grad_(), buffers), leaf)
    close(torch.func.grad(loss)(x, buffers), gradient)
    close(torch.func.jvp(lambda x: loss(x, buffers), (x,), (tangent,))[1], (gradient * tangent).sum())
    stacked = {name: torch.stack([each, each]) for name, each in buffers.items()}
    close(torch.vmap(loss)(torch.stack([x, -x]), stacked), torch.stack([loss(x, buffers), loss(-x, buffers)]))


def test_a_written_inference_tensor_is_returned_as_itself():
    with torch.inference_mode(), FlopCounterMode(display=False):
        module, x = WritingTwice(), torch.randn(3, WIDTH)
        assert module.function(x, residual := x * 2) is residual


@pytest.mark.parametrize("function", [lambda x, w: F.dropout(x @ w, 0.5), "def f(x, w): return dropout(x @ w, 0.5)"])
def test_an_export_draws_new_masks(function):
    program, x = exported(Holder(function, torch.randn(WIDTH, 8)), False).module(), torch.randn(50, WIDTH)
    first, second = program(x) == 0, program(x) == 0
    assert 0.4 < first.float().mean() < 0.6 and not torch.equal(first, second)


def test_aot_inductor_takes_any_size_and_needs_no_postlude(tmp_path):
    class Together(nn.ModuleList):
        def forward(self, x):
            return [module(x) for module in self]

    module, x = Together(make() for make in (Caching, WritingTwice, quantised)), torch.randn(11, WIDTH)
    torch._inductor.aoti_compile_and_package(exported(module, True), package_path=str(tmp_path / "model.pt2"))
    torch.save((x, module(x)), tmp_path / "case.pt")
    script = """if True:
        import sys
        sys.modules["postlude"] = None
        import torch, torch._inductor.codecache
        x, expected = torch.load("case.pt")
        torch.testing.assert_close(torch._inductor.aoti_load_package("model.pt2")(x), expected, rtol=1e-4, atol=1e-4)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
