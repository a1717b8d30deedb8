"""A backward pass finds the forward pass's random numbers again: in chunks, in checkpoints and under other tracers."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import postlude
from helpers import assert_same, integers
from postlude._torch.autograd import gradients as autograd


def dropped(accum):
    return F.dropout(accum, 0.5)


def positive_operands(rows=12, dtype=torch.float32, device="cpu"):
    """Their product has no zeros, so a result shows its mask."""
    return [(integers(*shape, bound=1) + 2).to(device, dtype).requires_grad_() for shape in ((rows, 8), (8, 16))]


def check_one_mask(function, a, b):
    """Returns the mask."""
    found = function(a, b)
    expected = 2 * (a @ b) * (found != 0)
    assert 0 < found.count_nonzero() < found.numel()
    assert_same(found, expected)
    seed = integers(*found.shape, bound=1).to(found)
    torch.testing.assert_close(torch.autograd.grad(found, (a, b), seed), torch.autograd.grad(expected, (a, b), seed))
    return found != 0


def test_the_backward_pass_keeps_a_seed_and_no_mask(any_target):
    a, b = positive_operands(dtype=any_target.dtype, device=any_target.device)
    fused, saved = any_target.fuse(dropped), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        fused(a, b)
    assert sorted(saved) == [(), b.shape, a.shape]
    check_one_mask(fused, a, b)


@pytest.mark.parametrize("function", [dropped, lambda x: torch.native_dropout(x, 0.5, True)[0], "dropout(x)"])
def test_each_call_keeps_its_own_seed(function):
    fused, x = postlude.jit(function, target="reference"), torch.ones(64, requires_grad=True)
    for found in [fused(x), fused(x)]:
        assert 0 < found.count_nonzero() < 64
        assert_same(torch.autograd.grad(found.sum(), x)[0], found)


@pytest.mark.parametrize("shape", [(2048, 6), (6, 2048)])
@pytest.mark.parametrize("strict", [False, True])  # which keeps the gradients from coming early
def test_chunks_see_their_places_in_the_whole(shape, strict, monkeypatch):
    monkeypatch.setattr(autograd.CHUNK_SIZES, "smallest", 1)
    rounds, plan = [], autograd.Rounds.__init__
    monkeypatch.setattr(autograd.Rounds, "__init__", lambda *args: rounds.extend(args[1]) or plan(*args))
    a, b = (torch.randn(x, dtype=torch.float64, requires_grad=True) for x in ((shape[0], 2), (2, shape[1])))
    torch.manual_seed(0)
    scales = postlude.jit(dropped, target="reference")(torch.ones(shape))
    assert 0.9 < scales.mean() < 1.1
    torch.manual_seed(0)
    found = postlude.fuse(lambda accum: dropped(accum).logsumexp(1).sum(), target="reference", strict=strict)(a, b)
    expected = (a @ b * scales).logsumexp(1).sum()
    torch.testing.assert_close(torch.autograd.grad(found, (a, b)), torch.autograd.grad(expected, (a, b)))
    nodes = [x.graph[node] for x in rounds for node in x.graph.order()]
    assert max(node.index for node in nodes if node.kind.name == "MATMUL") > 1  # a phase for each chunk


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(is_reentrant):
    fused, x = postlude.jit(dropped, target="reference"), torch.ones(64, requires_grad=True)
    found = checkpoint(lambda x: fused(fused(x)), x, use_reentrant=is_reentrant)
    found.sum().backward()
    assert 0 < found.count_nonzero() < 64
    assert_same(x.grad, found)


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_graph_draws_in_each_call_and_follows_the_mode():
    dropout = torch.nn.Dropout(0.5).eval()
    fused = postlude.fuse(lambda accum: dropout(accum), target="reference")
    compiled = torch.compile(lambda a, b: fused(a, b), backend="aot_eager", fullgraph=True)
    a, b = positive_operands()
    assert_same(compiled(a, b), a @ b)
    dropout.train()
    assert not torch.equal(check_one_mask(compiled, a, b), check_one_mask(compiled, a, b))
    check_one_mask(compiled, *positive_operands(7))
    twice = torch.compile(lambda a, b: fused(a, b) - fused(a, b), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        first, second = twice(a, b), twice(a, b)
    assert first.any() and not torch.equal(first, second)


@pytest.mark.parametrize("function", [dropped, "dropout(accum, 0.5)"])
def test_another_tracers_graph_draws_in_each_call(function):
    fused, (a, b) = postlude.fuse(function, target="reference"), positive_operands()
    graph = make_fx(lambda a, b: fused(a, b))(a, b)
    assert not torch.equal(check_one_mask(graph, a, b), check_one_mask(graph, a, b))
