"""Seeded random functions of several products, each at several sizes. `--graphs` chooses the seeds."""

import random

import pytest
import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode

import postlude
from helpers import assert_same
from postlude._torch.autograd.gradients import CHUNK_SIZES
from random_calls import assert_symbols_cost_nothing, seeds, steered
from random_inputs import BF16, F16, F32, F64, Placement
from random_layers import RandomLayer


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc.config, usual=6))


@pytest.fixture
def layer(seed):
    print(layer := RandomLayer(seed))
    return layer


def narrowed(inputs, dtype):
    return [x.detach().to(dtype) if x.dtype == F64 else x for x in inputs]


def place(layer, inputs, device):
    """Each input's placement, memory and view. The layouts are the same at each size, so that traces are used again."""
    rng = random.Random(layer.seed)
    aligned = rng.random() < 0.7
    places = [Placement.draw(rng, x.shape, x.dtype, aligned) for x in inputs]
    return [(where, *where.holding(x, device)) for where, x in zip(places, inputs, strict=True)]


def gradients(results, inputs):
    total = sum((x * (torch.arange(x.numel()).view(x.shape) % 3 - 1).to(x)).sum() for x in results if x.requires_grad)
    return torch.autograd.grad(total + 0 * inputs[0].sum(), inputs, materialize_grads=True, retain_graph=True)


class Noise(TorchDispatchMode):
    """Disturbs each result as rounding would. A softmax's gradient is taken apart, since terms cancel inside it."""

    STEPS = get_decompositions([torch.ops.aten._softmax_backward_data, torch.ops.aten._log_softmax_backward_data])

    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in self.STEPS:
            with self:
                return self.STEPS[func](*args)
        x = func(*args, **kwargs or {})
        is_computed = torch.is_tensor(x) and x.dtype == F64 and not func.is_view and not func._schema.is_mutable
        return x * (1 + self.eps * (torch.rand_like(x) - 0.5)) if is_computed else x


def check_gradients(found, results, leaves, eps):
    """Where terms cancel, rounding them costs more than `eps` of their sum. Disturbing the oracle shows how much."""
    for index, (ours, theirs) in enumerate(zip(found, gradients(results, leaves), strict=True)):
        error = (ours.cpu().double() - theirs).norm()
        if not error <= 4 * eps * theirs.norm():
            with Noise(eps):
                disturbed = [gradients(results, leaves)[index] for _ in range(4)]
            assert error <= 4 * max((x - theirs).norm() for x in disturbed), f"gradient {index}"


def check_call(layer, fused, target, rows, dtype, trained=(), rng=None):
    """`trained` names the arguments that need gradients. With `rng`, the plan may be steered."""
    plain, expected = layer.example(rows, trained)
    placed = dict(zip(layer.arguments, place(layer, narrowed(plain.values(), dtype), target.device), strict=True))
    inputs = {name: view.detach().requires_grad_(name in trained) for name, (_, _, view) in placed.items()}
    kept = [(memory, memory.clone()) for name, (_, memory, _) in placed.items() if name not in layer.written]
    fused = steered(fused, rng, inputs.values(), None) if rng else fused
    found = [*fused(*inputs.values()), *(inputs[name] for name in layer.written)]
    results = [*expected.results, *expected.written]
    for index, (ours, theirs) in enumerate(zip(found, results, strict=True)):
        if index in layer.rounded:
            torch.testing.assert_close(ours.cpu().double(), theirs, rtol=2e-5, atol=2e-5)
        else:
            assert_same(ours, theirs.to(ours.dtype))
    assert all(torch.equal(*pair) for pair in kept), "an input was written"
    for where, memory, _ in map(placed.get, layer.written):
        assert where.is_poison_elsewhere(memory), "something outside an argument was written"
    if trained:
        ours, theirs = ([values[name] for name in trained] for values in (inputs, plain))
        eps = max(torch.finfo(dtype).eps, 2e-5 if layer.rounded else 0)
        check_gradients(gradients(found, ours), results, theirs, eps)


def test_each_target_agrees_with_pytorch(any_target, layer, monkeypatch, record_property, pytestconfig):
    monkeypatch.setattr(CHUNK_SIZES, "smallest", 1024)
    rng, trained = random.Random(f"calls {layer.seed}"), []
    if rng.random() < 0.4:
        inputs = zip(layer.arguments, layer.inputs(1), strict=True)
        real = [name for name, x in inputs if x.dtype == F64 and name not in layer.written]
        trained = rng.choice([real, rng.sample(real, rng.randint(1, len(real)))])
    # Gradients grow with each product, and could overflow float16.
    dtype = rng.choice([any_target.dtype] * 3 + [BF16, F32, BF16 if trained else F16])
    sizes = layer.sizes(pytestconfig.getoption("sizes"))
    print(f"{dtype}, rows {sizes}, gradients of {trained}")
    called_with = {"changing sizes": len(sizes) > 1, "gradients": trained}
    record_property("features", sorted({*layer.features, *filter(called_with.get, called_with)}))
    fused = any_target.jit(layer.function(dtype), precise=bool(layer.rounded))
    if len(sizes) > 1 or not trained:
        check_call(layer, fused, any_target, sizes.pop(0), dtype, rng=None if any_target.name == "reference" else rng)
    for rows in sizes:
        check_call(layer, fused, any_target, rows, dtype, trained)


@pytest.mark.parametrize("name", ["cpu", "sm90", "sm80"])
def test_symbols_cost_no_fusion(layer, name):
    inputs = narrowed(layer.inputs(layer.rng.choice([5, 24, 70, 257])), BF16)
    assert_symbols_cost_nothing(lambda: postlude.jit(layer.function(BF16), target=name).explain(*inputs))
