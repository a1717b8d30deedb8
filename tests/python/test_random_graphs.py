"""`pytest tests/python/test_random_graphs.py --graphs 0:2000` runs more, and `--graphs 17:18` replays one."""

import pytest
import torch

import postlude
from helpers import assert_same
from peers import relative_error
from postlude._torch import chunks
from random_graphs import POISON, RandomGraph


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("graphs").split(":"))))


def run(graph, fused, device):
    inputs = [place.holding(x, device) for place, x in zip(graph.placements, graph.inputs, strict=True)]
    memories, outputs = zip(*(place.allocate(device) for place in graph.outputs), strict=True)
    fused(*inputs, out=outputs)
    results = [x.cpu().clone() for x in outputs]
    for memory, place in zip(memories, graph.outputs, strict=True):
        bits = memory.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[place.dtype.itemsize])
        bits.as_strided(place.shape, place.strides, place.offset).fill_(-1)
        assert (memory == POISON).all(), "something outside an output was written"
    return results


def compare(graph, found, expected):
    if graph.rounded:
        torch.testing.assert_close(found[-1], expected[-1], rtol=2e-5, atol=2e-5)
    for ours, theirs in list(zip(found, expected, strict=True))[: len(found) - graph.rounded]:
        assert_same(ours, theirs)


def stored_as(x, dtype):
    return (x if dtype.is_floating_point else x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)).to(dtype)


def test_the_reference_agrees_with_pytorch(seed):
    graph = RandomGraph(seed)
    print(graph.source)
    expected = [stored_as(x.double(), place.dtype) for x, place in zip(graph.expected, graph.outputs, strict=True)]
    compare(graph, run(graph, postlude.fuse(graph.function, target="reference"), "cpu"), expected)


@pytest.mark.parametrize("general", [False, True], ids=["fused", "general"])
def test_each_target_agrees_with_the_reference(target, seed, general):
    graph = RandomGraph(seed)
    print(graph.source, *graph.placements, *graph.outputs, sep="\n")
    found = run(graph, target.fuse(graph.function)._with_switches(general=general), target.device)
    compare(graph, found, run(graph, postlude.fuse(graph.function, target="reference"), "cpu"))


@pytest.mark.parametrize("reduced", [False, True], ids=["kept", "in chunks"])
def test_gradients_agree_with_pytorch(seed, reduced, monkeypatch):
    graph = RandomGraph(seed)
    print(graph.source)
    monkeypatch.setattr(chunks, "_SMALLEST", 1)
    a, b, *arguments = inputs = [x.double().requires_grad_() for x in graph.inputs]

    def function(*values):
        results = graph.function(*values)[: len(graph.expected) - graph.rounded]
        return [(x * x).sum() if reduced else x for x in results]

    def gradients(results):
        total = sum((x * (torch.arange(x.numel()).view(x.shape) % 3)).sum() + x.sum() for x in results) + a.sum()
        return torch.autograd.grad(total, inputs, materialize_grads=True)

    found = gradients(postlude.fuse(function, target="reference")(*inputs))
    for ours, theirs in zip(found, gradients(function(a @ b, *arguments)), strict=True):
        assert relative_error(ours, theirs) < 1e-4
