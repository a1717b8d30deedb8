"""The state of PyTorch's modules and settings, also under torch.compile and in the backward pass."""

import functools
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import postlude
from helpers import integers

A, B = integers(5, 4), integers(4, 6)
fuse = functools.partial(postlude.fuse, target="reference")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0
        self.dropout = nn.Dropout(0.0)
        self.act = nn.LeakyReLU(0.5)
        self.rest = nn.Sequential(nn.Hardtanh(-8, 8), nn.Identity())
        self.branches = nn.ModuleDict({"last": nn.Identity()})
        self.register_buffer("table", torch.ones(3))

    def forward(self, z):
        z = self.branches["last"](self.rest(self.act(z)))
        return z * (2 if self.training else 3) + (self.dropout.training * len(self.table))


CHANGES = {
    "eval": lambda block: block.eval(),
    "a child's mode": lambda block: block.dropout.eval(),
    "a child's attribute": lambda block: setattr(block.act, "negative_slope", 0.25),
    "a grandchild's attribute": lambda block: setattr(block.rest[0], "max_val", 1),
    "a new child": lambda block: setattr(block, "act", nn.ReLU()),
    "a longer Sequential": lambda block: block.rest.append(nn.ReLU()),
    "a ModuleDict": lambda block: block.branches.update({"last": nn.ReLU()}),
    "a buffer's shape": lambda block: setattr(block, "table", torch.ones(4)),
    "a hook": lambda block: block.act.register_forward_hook(lambda module, args, y: y + 1),
    "a pre-hook": lambda block: block.rest[1].register_forward_pre_hook(lambda module, args: args[0] + 1),
    "forward": lambda block: setattr(block.act, "forward", torch.abs),
}


@pytest.mark.parametrize("form", ["module", "method", "argument"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(form, change, traces):
    block = Block()
    fused = fuse({"module": block, "method": block.forward, "argument": lambda z, block: block(z)}[form])
    args = [block] * (form == "argument")
    for block.step in range(4):
        if block.step == 2:
            CHANGES[change](block)
        assert torch.equal(fused(A, B, *args), block(A @ B))
    assert len(traces) == 2


def test_hooks_and_what_they_read():
    act, config = nn.ReLU(), SimpleNamespace(shift=1)
    fused = fuse(act)
    for register in (act.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, args, y: y + config.shift):
            for config.shift in (1, 2):
                assert torch.equal(fused(A, B), (A @ B).relu() + config.shift)
        assert torch.equal(fused(A, B), (A @ B).relu())


def test_dropout_drops_once_it_trains():
    fused = fuse(dropout := nn.Dropout(1.0).eval())
    assert torch.equal(fused(A, B), A @ B)
    dropout.train()
    assert not fused(A, B).any()


def test_new_modules_share_a_trace_and_none_stays_alive(traces):
    fused, watched = fuse(lambda z, block: block(z)), []
    for call in range(200):
        block = Block().train(call % 2 == 0)
        assert torch.equal(fused(A, B, block), block(A @ B))
        watched += weakref.ref(block), weakref.ref(block.table)
    del block
    gc.collect()
    assert not any(alive() is not None for alive in watched)
    assert len(traces) == 2


def test_a_function_behind_one_of_pytorchs_decorators():
    scale = 2

    @torch.no_grad()
    def helper(z):
        return z * scale

    fused = fuse(lambda z: helper(z))
    for scale in (2, 3):
        assert torch.equal(fused(A, B), A @ B * scale)


def test_a_method_that_only_pytorch_names():
    config = SimpleNamespace()

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z * config.scale

    fused = fuse(lambda z: Scale.apply(z))
    for config.scale in (2, 3):
        assert torch.equal(fused(A, B), A @ B * config.scale)


def test_pytorchs_settings():
    fused = fuse(function := lambda z: z + torch.are_deterministic_algorithms_enabled())
    try:
        for flag in (False, True, False):
            torch._C._set_deterministic_algorithms(flag)  # the public function imports Inductor
            assert torch.equal(fused(A, B), function(A @ B))
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_captured_tensors_element_is_fresh_or_refused():
    scale = torch.tensor(2.0)
    fused = fuse(lambda z: z * scale.item())
    for value in (2, 3):
        scale.fill_(value)
        np.testing.assert_array_equal(fused(A.numpy(), B.numpy()), A @ B * value)
    with pytest.raises(postlude.UnsupportedError, match="captured"):
        fused(A, B)


def test_the_exact_type_of_a_traced_array_is_refused():
    for a, b in ((A, B), (A.numpy(), B.numpy())):
        with pytest.raises(postlude.UnsupportedError, match="use isinstance"):
            fuse(lambda z: z if type(z) in (torch.Tensor, np.ndarray) else -z)(a, b)


def test_a_backward_pass_uses_the_state_of_its_own_forward_pass():
    config, a = SimpleNamespace(), A.clone().requires_grad_()
    fused = fuse(lambda z: F.relu(z) * config.scale)
    results = [fused(a, B) for config.scale in (2, 3)]
    config.scale = 4
    for scale, result in zip((2, 3), results, strict=True):
        expected = torch.autograd.grad(((a @ B).relu() * scale).sum(), a)
        assert torch.equal(torch.autograd.grad(result.sum(), a)[0], expected[0])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_compiled_graph_sees_changes(needs_gradient, fresh_dynamo):
    block, first, second = Block(), SimpleNamespace(scale=1), SimpleNamespace(scale=1)
    one, other = map(lambda config: lambda z: z * config.scale, (first, second))
    fused, a = postlude.fuse(lambda z, act: act(block(z))), A.clone().requires_grad_(needs_gradient)
    compiled = torch.compile(lambda a: fused(a, B, one) + fused(a, B, other), backend="aot_eager", fullgraph=True)
    for training, first.scale, second.scale in [(1, 1, 1), (1, 1, 1), (0, 1, 1), (0, 2, 1), (0, 1, 2), (1, 1, 1)] * 2:
        block.train(bool(training))
        assert torch.equal(compiled(a), block(A @ B) * (first.scale + second.scale))


def test_a_counter_is_refused_under_torch_compile(fresh_dynamo):
    config = SimpleNamespace(step=0)

    @postlude.fuse
    def fused(z):
        config.step += 1
        return z * config.step

    with pytest.raises(Exception, match="changes Python state each time"):
        torch.compile(lambda a: fused(a, B), backend="aot_eager", fullgraph=True)(A)


def test_a_dtype_that_is_found_through_parameters_is_watched():
    module, a = torch.nn.Linear(2, 2), torch.ones(2, 2)
    fused = postlude.fuse(lambda z: z.to(next(module.parameters()).dtype))
    assert fused(a, a).dtype == torch.float32
    module.double()
    assert fused(a, a).dtype == torch.float64


def test_functional_call_is_traced_once(capsys):
    norm, a, weight = torch.nn.LayerNorm(2), torch.randn(2, 2), torch.randn(2)

    def function(z, weight):
        print("traced")
        return torch.func.functional_call(norm, {"weight": weight, "bias": weight}, (z,))

    expected, fused = function(a @ a, weight), postlude.fuse(function)
    capsys.readouterr()
    for _ in range(3):
        torch.testing.assert_close(fused(a, a, weight), expected)
    assert capsys.readouterr().out == "traced\n"


def test_what_a_line_does_not_reach_is_not_refused():
    scope = {"torch": torch}  # outside this file, whose assertions pytest rewrites
    source = """def function(z, noise):
    assert isinstance(z, torch.Tensor), f"got {type(z)}"
    return z + torch.poisson(z) * noise if noise else z"""
    exec(source, scope)
    fused, a = postlude.fuse(scope["function"]), torch.ones(1, 1)
    assert fused(a, a, 0.0).item() == 1
    with pytest.raises(postlude.UnsupportedError, match="poisson"):
        fused(a, a, 0.5)
