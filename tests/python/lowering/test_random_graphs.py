"""`pytest tests/python/lowering/test_random_graphs.py --graphs 0:2000` runs more, and `--graphs 17:18` replays one."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import postlude
import processors
from peers import relative_error
from postlude._torch.autograd.gradients import CHUNK_SIZES
from random_calls import assert_symbols_cost_nothing, compare, results_of_pytorch, run, seeds
from random_graphs import RandomGraph
from random_inputs import plain_argument, plain_product


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc.config))


@pytest.fixture
def graph(seed):
    print(graph := RandomGraph(seed))
    return graph


def test_the_reference_agrees_with_pytorch(graph):
    compare(graph, run(graph, postlude.fuse(graph.function, target="reference"), "cpu"), results_of_pytorch(graph))


@pytest.fixture
def threads(seed):
    """The CPU's plans depend on how many there are."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count := [1, 2, 3, 16][seed % 4])
    yield count
    torch.set_num_threads(usual)


def test_each_target_agrees_with_the_reference(target, graph, threads, monkeypatch):
    rng = random.Random(f"{target.name} {graph.seed}")
    if target.name == "cpu" and rng.random() < 0.25:
        processors.use(monkeypatch, processor := rng.choice(["sse2", "avx2", "avx2", "avx512", "amx"]))
        print("processor:", processor)
    print("threads:", threads, options := {"precise": graph.rounded, "tf32": rng.random() < 0.5})
    found = run(graph, target.fuse(graph.function, **options), target.device, rng)
    compare(graph, found, run(graph, postlude.fuse(graph.function, target="reference"), "cpu"))


@pytest.mark.parametrize("reduced", [False, True], ids=["kept", "in chunks"])
def test_gradients_agree_with_pytorch(graph, reduced, monkeypatch):
    monkeypatch.setattr(CHUNK_SIZES, "smallest", 1)

    def differentiable(x):
        return x.double().requires_grad_() if x.is_floating_point() or x.dtype == torch.int8 else x

    a, b, *arguments = inputs = tree_map_only(torch.Tensor, differentiable, graph.inputs)
    leaves = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]

    def function(*values):
        results = graph.function(*values)[: len(graph.expected) - graph.rounded]
        return [(x * x).sum() if reduced else x for x in results]

    def gradients(results):
        total = sum((x * (torch.arange(x.numel()).view(x.shape) % 3)).sum() + x.sum() for x in results) + a.sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    found = gradients(postlude.fuse(function, target="reference")(*inputs))
    expected = gradients(function(plain_product(a, b), *(plain_argument(a, b, x) for x in arguments)))
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("name", ["cpu", "sm90"])
def test_symbols_cost_no_fusion(graph, name):
    assert_symbols_cost_nothing(lambda: postlude.fuse(graph.function, target=name).explain(*graph.inputs))
