"""`topk`. Values are small integers with many ties, so every target must give exactly the stable sort's answer."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers, random_bytes, stable_top_k


def assert_top_k(found, x, *how):
    values, indices = stable_top_k(x, *how)
    assert_same(found[1], indices)
    assert_same(found[0], values.to(found[0].dtype))
    assert torch.equal((found[0].cpu().signbit() & (found[0].cpu() == 0)), values.signbit() & (values == 0))


def awkward(rows, columns, dtype=torch.float32):
    """Rows of ties, special values and long runs, of which tiles must agree on the order."""
    x = integers(rows, columns, dtype=dtype, bound=100)
    specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0], dtype=dtype)
    x[0], x[1], x[2] = 1, -math.inf, math.nan
    x[3], x[4] = specials[torch.randint(6, (columns,))], specials[torch.randint(4, 6, (columns,))]
    x[5], x[6] = torch.arange(columns), -torch.arange(columns)
    x[7], x[7, -2], x[8, ::53] = -math.inf, 3, math.nan
    return x


def picked(k, largest=True):
    """The top-k of any values that a test likes, in a product's epilogue."""
    return lambda a, b, x: torch.where(a @ b > 1e4, 0, x).topk(k, largest=largest)


@pytest.mark.parametrize(("columns", "k", "largest"), [(100, 8, True), (700, 20, False), (5003, 5, True)])
def test_ties_and_special_values_along_a_product(any_target, columns, k, largest):
    x = awkward(37, columns)
    fused = any_target.jit(picked(k, largest), strict=True)
    assert_top_k(fused(*any_target.put(*any_target.operands(37, columns, 16, exact=True), x)), x, k, -1, largest)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("rows", "columns", "k"), [(9, 3, 3), (300, 256, 7), (150, 1000, 64), (200, 9001, 1), (33, 40000, 64)]
)
def test_ties_and_special_values_at_more_shapes(gpu, rows, columns, k, largest):
    x = awkward(rows, columns)
    fused = gpu.jit(picked(k, largest), strict=True)
    assert_top_k(fused(*gpu.put(*gpu.operands(rows, columns, 16, exact=True), x)), x, k, -1, largest)


def test_tiles_of_every_kind(gpu):
    a, b = gpu.operands(200, 3000, 512, exact=True)
    fused = gpu.jit(lambda a, b: (a @ b).float().topk(10))
    names = fused._request(*gpu.put(a, b)).launches()[0].schedules
    for kind in ("c-2x1", "p-1x2", "swapped", "split", "x2x", "256x"):
        for name in [name for name in names if kind in name][:1]:
            assert_top_k(fused._with_switches(schedule=name)(*gpu.put(a, b)), a.float() @ b.float(), 10)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
@pytest.mark.parametrize(("columns", "largest"), [(40, True), (2500, False), (2500, True)])
def test_other_dtypes_at_their_extremes(gpu, dtype, columns, largest):
    if dtype.is_floating_point:
        x = awkward(20, columns, dtype)
    else:
        x = integers(20, columns, dtype=dtype, bound=50)
        x[0], x[1], x[2, ::7] = torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).min
    fused = gpu.jit(picked(6, largest), strict=True)
    assert_top_k(fused(*gpu.put(*gpu.operands(20, columns, 16, exact=True), x)), x, 6, -1, largest)


@pytest.mark.parametrize(("dtype", "dim", "largest"), [(torch.float32, 1, True), (torch.float64, 0, False)])
def test_any_axis_and_any_k_on_the_general_path(target, dtype, dim, largest):
    x = awkward(9, 10000, dtype) if dim else awkward(9, 10000, dtype).T
    for k in (100, 10000):
        assert_top_k(target.jit(torch.topk)(*target.put(x), k, dim, largest), x, k, dim, largest)


def test_nothing_and_everything(any_target):
    x = integers(4, 1, 5, dtype=torch.int8)
    fused = any_target.jit(lambda x: (*x.topk(0), *x.topk(1, 1), *x[0, 0, 0].topk(1)))
    expected = (*x.topk(0), *x.topk(1, 1), *x[0, 0, 0].topk(1))
    for found, wanted in zip(fused(*any_target.put(x)), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("k", [-1, 6])
def test_k_out_of_range_is_pytorchs_error(k):
    with pytest.raises(RuntimeError, match="selected index k out of range"):
        postlude.jit(lambda x: x.topk(k))(torch.ones(2, 5))


def test_sizes_vary(target, traces):
    fused = target.jit(lambda a, b: (a @ b).topk(5))
    for rows in (37, 38, 45):
        a, b = target.operands(rows, 5003, 16, exact=True)
        assert_top_k(fused(*target.put(a, b)), a.float() @ b.float(), 5)
    assert len(traces) == 1
    with pytest.raises(RuntimeError, match="out of range"):
        fused(*target.put(*target.operands(37, 4, 16)))


def route(x, weight):
    chances, chosen = F.linear(x, weight).float().softmax(-1).topk(8)
    return chances / chances.sum(-1, keepdim=True), chosen


def nearest(queries, documents):
    return (queries @ documents.T).topk(10)


def sample(x, head):
    logits, tokens = (F.linear(x, head).float() / 0.7).topk(50)
    return tokens.gather(-1, (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1, keepdim=True))


def beams(x, head):
    return F.linear(x, head).float().log_softmax(-1).topk(4)


@pytest.mark.parametrize(("name", "architecture"), [("cpu", 0), ("sm90", 90), ("sm80", 80)])
@pytest.mark.parametrize(
    ("function", "rows", "columns", "kernels"),
    [(route, 4096, 128, 1), (nearest, 4096, 262144, 2), (sample, 32, 151936, 3), (beams, 32, 151936, 4)],
)
def test_the_product_is_never_stored(name, architecture, function, rows, columns, kernels):
    inputs = [torch.empty(n, 64, dtype=torch.bfloat16, device="meta") for n in (rows, columns)]
    report = postlude.jit(function, target=name, strict=True)._with_switches(architecture=architecture).explain(*inputs)
    assert report.kernels <= kernels
    assert report.workspace_bytes < 0.1 * rows * columns * (1 if function is not beams else 3)


@pytest.mark.parametrize("columns", [128, 1500])
def test_routing(target, columns):
    a, b = target.operands(70, columns, 16, exact=True)
    a[3, 0] = math.nan
    chances, chosen = stable_top_k((a.double() @ b.double()).softmax(-1), 8)
    found = target.jit(route, strict=True)(*target.put(a, b.T))
    assert_same(found[1], chosen)
    torch.testing.assert_close(found[0].cpu(), (chances / chances.sum(-1, keepdim=True)).float(), equal_nan=True)


def test_routing_by_biased_scores_is_one_kernel(target):
    def biased(a, b, bias):
        scores = (a @ b).float()
        chosen = (scores + bias).topk(6).indices
        return scores.gather(1, chosen), chosen

    inputs = *target.operands(70, 200, 16, exact=True), integers(200)
    fused, scores = target.jit(biased, strict=True), inputs[0].float() @ inputs[1].float()
    assert fused.explain(*target.put(*inputs)).kernels == 1
    weights, chosen = fused(*target.put(*inputs))
    assert_same(chosen, stable_top_k(scores + inputs[2], 6)[1])
    assert_same(weights, scores.gather(1, chosen.cpu()))


def test_a_quantised_head_samples_among_its_top_k(target):
    x, packed, scales = integers(4, 128, dtype=target.dtype, bound=1), random_bytes(6000, 128), integers(6000, 1) / 8
    inputs = target.put(x, packed.view(torch.int8) // 32, scales.to(target.dtype))
    fused = target.jit(lambda x, codes, scales: sample(x, codes.to(x.dtype) * scales), strict=True)
    assert "stored" not in str(fused.explain(*inputs))
    allowed = stable_top_k(x.float() @ (inputs[1].cpu() * scales).T, 50)[1]
    assert (allowed == fused(*inputs).cpu()).any(-1).all()


def test_groups_of_columns_and_two_top_ks(target):
    def function(a, b):
        y = (a @ b).float()
        return *y.unflatten(-1, (3, -1)).topk(9), *y.unflatten(-1, (3, -1)).topk(2, largest=False)

    a, b = target.operands(20, 6300, 16, batch=(2,), exact=True)
    found, y = target.jit(function, strict=True)(*target.put(a, b)), (a.float() @ b.float()).unflatten(-1, (3, -1))
    assert_top_k(found[:2], y, 9)
    assert_top_k(found[2:], y, 2, -1, False)


@pytest.mark.parametrize("terms", [lambda y: torch.cat([y, -y], 1), lambda y: y.flip(1)], ids=["parts", "reversed"])
def test_lines_that_are_not_the_columns_in_order(target, terms):
    a, b = target.operands(5, 6, 16, exact=True)
    found = target.jit(lambda a, b: terms((a @ b).float()).topk(4))(*target.put(a, b))
    assert_same(found[1], stable_top_k(terms(a.float() @ b.float()), 4)[1])


@pytest.mark.parametrize(("k", "dim", "reason"), [(65, 1, "at most 64"), (3, 0, "along the product's columns")])
def test_a_stored_product_is_reported(k, dim, reason):
    with pytest.raises(postlude.UnsupportedError, match=reason):
        postlude.jit(lambda a, b: (a @ b).topk(k, dim), strict=True)(torch.ones(70, 8), torch.ones(8, 100))


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("k", [3, 12])
def test_the_gradient_goes_to_the_chosen_places(k, name):
    a, b, seed = integers(9, 8).requires_grad_(), integers(8, 40).requires_grad_(), integers(9, k)
    found = postlude.jit(lambda a, b: (a @ b).topk(k).values, target=name)(a, b)
    expected = stable_top_k(a @ b, k)[0]
    for x, y in zip(*(torch.autograd.grad(z, (a, b), seed) for z in (found, expected)), strict=True):
        assert_same(x, y)


def test_the_gradient_through_a_long_softmax():
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 8), (300, 8)))
    seed = torch.randn(5, 8, dtype=torch.float64)
    found, expected = postlude.jit(route, target="reference")(a, b)[0], route(a, b)[0]
    for x, y in zip(*(torch.autograd.grad(z, (a, b), seed) for z in (found, expected)), strict=True):
        torch.testing.assert_close(x, y, atol=1e-5, rtol=1e-4)


def test_text_and_other_tracers():
    a, b = torch.randn(6, 8), torch.randn(8, 20)
    text = "def f(a, b):\n    values, indices = topk(a @ b, 3, largest=False)\n    return values, indices"
    torch.testing.assert_close(postlude.jit(text, target="reference")(a, b), tuple((a @ b).topk(3, largest=False)))
    plain = torch.fx.experimental.proxy_tensor.make_fx(postlude.jit(nearest))(a, b.T)
    torch.testing.assert_close(tuple(plain(a, b.T)), tuple(nearest(a, b.T)))


def test_numpy_sorting_is_refused():
    with pytest.raises(postlude.UnsupportedError, match="argsort"):
        postlude.jit(lambda x: np.argsort(x)[:, :2])(np.ones((3, 4)))
