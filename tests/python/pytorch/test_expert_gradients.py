"""A mixture of experts, forwards and backwards, in each of its usual spellings."""

import re
import weakref

import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import relative_error
from postlude._torch.program import Program

# One expert has no rows, and one has several tiles.
COUNTS, CHOSEN, WIDTH, INNER = [150, 0, 33, 1, 72], 4, 128, 64


def by_groups(a, b, ends):
    if hasattr(a, "traced"):
        return a @ postlude.grouped(b, ends)
    return torch.cat([rows @ matrix for rows, matrix in zip(a.split(COUNTS), b, strict=True)])


def halves(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def interleaved(h):
    gate, up = h[:, ::2], h[:, 1::2]
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def gathered(y, order, inverse, weights):
    return (y[inverse].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def added(y, order, inverse, weights):
    return y.new_zeros(len(weights), WIDTH).index_add(0, order // CHOSEN, y * weights.flatten()[order, None])


def copied(y, order, inverse, weights):
    rows = y * weights.flatten()[order, None].to(torch.promote_types(y.dtype, torch.float32))
    return torch.empty_like(rows).index_copy_(0, order, rows).view(*weights.shape, -1).sum(1).to(y.dtype)


def layer_with(combine, has_biases):
    def layer(x, weights, gate_up, down, first_bias, second_bias, order, inverse, experts, ends):
        h = by_groups(x[order // CHOSEN], gate_up.mT, ends)
        if not has_biases:
            return combine(by_groups(halves(h), down.mT, ends), order, inverse, weights)
        y = by_groups(interleaved(h + first_bias[experts]), down.mT, ends) + second_bias[experts]
        return combine(y, order, inverse, weights)

    return layer


def make_inputs(dtype):
    counts, rows, groups = torch.tensor(COUNTS), sum(COUNTS), len(COUNTS)
    floats = [
        torch.randn(rows // CHOSEN, WIDTH),
        torch.rand(rows // CHOSEN, CHOSEN),
        torch.randn(groups, 2 * INNER, WIDTH) / WIDTH**0.5,
        torch.randn(groups, WIDTH, INNER) / INNER**0.5,
        torch.randn(groups, 2 * INNER),
        torch.randn(groups, WIDTH),
    ]
    order = torch.randperm(rows)
    routing = [order, order.argsort(), torch.arange(groups).repeat_interleave(counts), counts.cumsum(0).int()]
    return [x.to(dtype) for x in floats], routing


def with_gradients(function, floats, routing, seed):
    floats = [x.detach().requires_grad_() for x in floats]
    y = function(*floats, *routing)
    return [y.detach(), *(x for x in torch.autograd.grad(y, floats, seed.to(y), allow_unused=True) if x is not None)]


@pytest.fixture
def rounds(monkeypatch):
    """Gets the kernels of each derived graph as it runs, with how many of the earlier results are still alive."""
    found, results, run = [], [], Program.__call__

    def spy(self, values, device, numbers=(), out=None):
        report = self._fused.explain(*(values[node].detach() for node in self._inputs))
        alive = [tuple(x().shape) for x in results if x() is not None]
        found.append((re.findall(r"^kernel \d+: (\w+)", str(report), re.MULTILINE), alive))
        outputs = run(self, values, device, numbers, out)
        results.extend(weakref.ref(x) for x in outputs)
        return outputs

    monkeypatch.setattr(Program, "__call__", spy)
    return found


@pytest.mark.parametrize(
    ("combine", "has_biases"), [(gathered, False), (gathered, True), (added, False), (copied, True)]
)
def test_gradients_are_as_accurate_as_plain_code(target, combine, has_biases):
    layer = layer_with(combine, has_biases)
    floats, routing = make_inputs(target.dtype)
    seed = torch.randn(floats[0].shape).to(target.dtype)
    found = with_gradients(target.jit(layer, strict=True), target.put(*floats), target.put(*routing), seed)
    plain = with_gradients(layer, floats, routing, seed)
    exact = with_gradients(layer, [x.double() for x in floats], routing, seed)
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert relative_error(ours.cpu(), truth) <= 2 * relative_error(theirs, truth) + 1e-6
    for gradient in found[3:]:
        assert gradient.is_contiguous()
        assert not gradient[COUNTS.index(0)].any()


@pytest.mark.parametrize(
    ("combine", "on_gpu", "on_cpu"),  # where one loop is a prologue
    [
        (gathered, "sort loop product sort product loop loop", "sort product sort product loop loop"),
        (added, "sort product loop sort product loop", "sort product product sort loop"),
    ],
)
def test_the_backward_pass_makes_no_needless_pass_and_frees_as_it_goes(target, rounds, combine, on_gpu, on_cpu):
    floats, routing = make_inputs(target.dtype)
    with_gradients(target.jit(layer_with(combine, False)), target.put(*floats), target.put(*routing), floats[0])
    _, first, down, (last, alive) = rounds
    kernels = (on_cpu if target.name == "cpu" else on_gpu).split()
    assert (first[0], down[0], last) == (kernels, ["product"], ["product"])
    assert [shape for shape in alive if shape[0] == sum(COUNTS)] == [(sum(COUNTS), 2 * INNER)]


def test_a_product_that_is_grouped_along_k_has_gradients(target):
    def gradients(function, *inputs):
        a, b = (x.requires_grad_() for x in inputs[:2])
        return torch.autograd.grad(function(a, b, inputs[2]), (a, b), inputs[3])

    def plain(a, b, ends):
        return torch.stack([x @ y for x, y in zip(a.split(COUNTS, 1), b.split(COUNTS), strict=True)])

    rows, ends = sum(COUNTS), torch.tensor(COUNTS).cumsum(0).int()
    a, b, seed = (integers(*shape, dtype=target.dtype, bound=1) for shape in ((24, rows), (rows, 40), (5, 24, 40)))
    fused = target.jit("def f(a, b, ends):\n    return grouped_matmul(a, b, ends)")
    for found, expected in zip(
        gradients(fused, *target.put(a, b, ends, seed)), gradients(plain, a, b, ends, seed), strict=True
    ):
        assert_same(found, expected)
    placed = target.put(a, b, ends)
    assert_same(torch.func.vjp(lambda a: fused(a, *placed[1:]), placed[0])[0], plain(a, b, ends))


@pytest.mark.parametrize("gathers", [False, True])
def test_a_weights_gradient_reads_a_kept_value_that_is_a_view(gathers):
    def layer(multiply, x, w, order, experts, ends):
        rows = (x @ w).relu().flatten(0, 1)
        return multiply(rows[order] if gathers else rows, experts, ends)

    x, w, experts = (torch.randint(-2, 3, shape).float() for shape in ((2, 5, 8), (8, 16), (2, 16, 8)))
    inputs = x, w, torch.randperm(10), experts.requires_grad_(), torch.tensor([4, 10], dtype=torch.int32)
    found = postlude.jit(lambda *inputs: layer(torch._grouped_mm, *inputs))(*inputs)
    expected = layer(lambda a, b, ends: torch.cat([a[:4] @ b[0], a[4:] @ b[1]]), *inputs)
    assert torch.equal(*(torch.autograd.grad(y.sum(), experts)[0] for y in (found, expected)))
