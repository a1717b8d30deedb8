"""A new size finds the trace that another left, and is right all the same."""

import collections
import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import Target, assert_same, integers
from peers import as_tuple, relative_error

N, K = 48, 32
ROWS = (20, 7, N, 2, 130, K, 21, 700)
CPU = Target("cpu")

FUNCTIONS = {
    "epilogue": lambda x, w, y: (x @ w + y).relu(),
    "mean": lambda x, w, y: (x @ w).sum() / len(x),
    "scaled by size": lambda x, w, y: (x @ w) * x.numel() ** -0.5 * (2 * x.shape[-2] + 1),
    "heads": lambda x, w, y: (x @ w).view(*x.shape[:-1], -1, 8).transpose(-2, -3).amax(-1),
    "flattened": lambda x, w, y: (x.reshape(-1, K) @ w).reshape(y.shape) * y,
    "positions": lambda x, w, y: (
        (x @ w) * (torch.arange(x.shape[-2], device=x.device)[:, None] >= torch.arange(N, device=x.device))
    ),
    "chain": lambda x, w, y: (x @ w).sign() @ w.T + x,
    "deep": lambda x, w, y: x.mT @ y,
    "loss": lambda x, w, y: F.cross_entropy((x @ w).flatten(0, -2) / 8, y.flatten(0, -2).argmax(-1)),
}


def inputs_at(target, *rows, requires_grad=False):
    made = [integers(*shape, dtype=target.dtype, bound=1) for shape in ((*rows, K), (K, N), (*rows, N))]
    return [x.requires_grad_(requires_grad) for x in target.put(*made)]


def assert_close(found, expected):
    for ours, theirs in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours.cpu(), theirs.cpu()) <= 4 * torch.finfo(ours.dtype).eps


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_new_m_or_batch_is_not_traced(target, name, traces):
    function = FUNCTIONS[name]
    fused = target.jit(function)
    for batch, m in zip((3, 2, 2, 5, 3), ROWS, strict=False):
        inputs = inputs_at(target, batch, m)
        assert_close(fused(*inputs), function(*(x.double() for x in inputs)))
    assert len(traces) == 1


@pytest.mark.parametrize("name", ["epilogue", "mean", "chain", "loss"])
def test_nor_is_its_backward_pass(target, name, traces):
    function = FUNCTIONS[name]
    fused, counts = target.jit(function), []
    for m in (20, 7, 130, 21):
        inputs = inputs_at(target, m, requires_grad=True)
        wide = [x.detach().double().requires_grad_() for x in inputs]
        found = torch.autograd.grad(fused(*inputs).sum(), inputs, materialize_grads=True)
        assert_close(found, torch.autograd.grad(function(*wide).sum(), wide, materialize_grads=True))
        counts.append(len(traces))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("framework", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda z: z.sum(0) / len(z), 1),
        (lambda z: z[1:] - z[:1], 2),  # two rows leave an extent of one
        (lambda z: z * 2 if len(z) < K else z, 2),
        (lambda z: z * 2 if z.shape[0] % 2 else z, 2),
        (lambda z: z * 2 if z.shape[0] == z.shape[1] else z, 2),
        (lambda z: z * math.sqrt(len(z)), len(ROWS)),
        (lambda z: z * {7: 3}.get(len(z), 1), len(ROWS)),
    ],
)
def test_each_branch_on_a_size_is_traced_once(framework, function, count, traces):
    fused = postlude.fuse(function, target="reference")
    for m in ROWS * 2:
        a, b, _ = map(framework, inputs_at(CPU, m))
        assert_close(torch.as_tensor(fused(a, b)), torch.as_tensor(function(a @ b)))
    assert len(traces) == count


def test_text_is_traced_once(traces):
    fused = postlude.fuse("sum(accum.reshape(accum.shape[0], 2, -1)[:, 0], 0) * accum.shape[0]")
    for m in ROWS:
        a, b, _ = inputs_at(CPU, m)
        assert_same(fused(a, b), (a @ b)[:, : N // 2].sum(0) * m)
    assert len(traces) == 1


def test_an_m_that_happens_to_be_n_at_first_is_not_taken_for_it():
    fused = postlude.fuse(lambda z, row, column: z * row + column[:, None])
    for m in (N, 20, K, N + 1, 1, 0, N):
        a, b, _ = inputs_at(CPU, m)
        row, column = integers(N), integers(m)
        assert_same(fused(a, b, row, column), (a @ b) * row + column[:, None])
    with pytest.raises(postlude.ArgumentError):
        fused(a[:5], b, row, column[:6])


def test_a_weight_gradients_k_varies(target, traces):
    fused = target.fuse(lambda z: z * 2)
    for m in (24, 40, 8, 136):
        x, _, dy = inputs_at(target, m)
        assert_same(fused(dy.T, x), dy.T @ x * 2)
    assert len(traces) == 1


def test_any_other_extent_or_stride_is_a_symbol_once_it_has_changed(traces):
    fused = postlude.fuse(torch.relu)
    for n, pitch in ((8, 40), (16, 48), (24, 64), (40, 72), (9, 33)):
        a, b = integers(5, pitch)[:, :K], integers(K, n)
        assert_same(fused(a, b), (a @ b).relu())
    assert len(traces) == 2


def test_results_that_are_given_or_written_in_place_follow_the_size(target, traces):
    def add_to(x, w, y):
        y += x @ w

    into, in_place, counts = target.jit(FUNCTIONS["epilogue"]), target.jit(add_to), []
    for m in (20, 7, 130):
        x, w, y = inputs_at(target, m)
        out, total = torch.empty_like(y), x @ w + y
        into(x, w, y, out=out)
        in_place(x, w, y)
        assert_same(out, total.relu())
        assert_same(y, total)
        counts.append(len(traces))
    assert len(set(counts)) == 1
    with pytest.raises(postlude.ArgumentError, match="shape"):
        into(x, w, y, out=out[1:])


def test_a_size_that_the_function_keeps_is_the_number_that_it_was():
    seen = []

    def function(z):
        seen.append(len(z))
        return z * seen[0] + len(z)

    fused = postlude.fuse(function, target="reference")
    for m in (5, 9, 12):
        a, b, _ = inputs_at(CPU, m)
        assert_same(fused(a, b), a @ b * 5 + m)
    assert seen == [5, 9, 12]


@pytest.mark.parametrize("framework", [torch.as_tensor, np.asarray])
def test_what_a_function_stores_is_a_plain_number_and_follows_each_call(framework):
    class Keeper(torch.nn.Module if framework is torch.as_tensor else object):
        def __call__(self, z, scale):
            self.rows, self.shape, self.share, self.scale = len(z), z.shape, 1 / len(z), scale
            self.nested = {"log": [collections.deque([(z.shape[0] + 1,)])]}
            return z * scale

    keeper = Keeper()
    fused = postlude.fuse(keeper.__call__, target="reference")
    for m in (5, 7, 7, 8, 5):
        fused(*map(framework, inputs_at(CPU, m)[:2]), m / 2)
        found = [keeper.rows, keeper.shape, keeper.share, keeper.scale, keeper.nested["log"][0][0]]
        assert json.dumps(found) == json.dumps([m, [m, N], 1 / m, m / 2, [m + 1]])
        assert copy.deepcopy(keeper).rows == m


def test_a_size_kept_where_it_cannot_be_replaced_still_multiplies_a_tensor():
    class Keeper:
        __slots__ = ("rows",)

        def __call__(self, z):
            self.rows = len(z)
            return z

    postlude.fuse(keeper := Keeper(), target="reference")(*inputs_at(CPU, 5)[:2])
    assert (torch.ones(2) * keeper.rows).tolist() == [5, 5]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_formula_that_outgrows_64_bits_is_traced_again(name):
    fused = postlude.fuse(lambda z: z * (12 / (len(z) ** 3 * (len(z) ** 2 - 1))), target=name)
    for m in (8, 7000):
        assert fused(torch.ones(m, 1), torch.ones(1, 1))[0].item() == pytest.approx(12 / (m**5 - m**3), abs=0, rel=1e-6)


@pytest.mark.parametrize(
    "function", [lambda x, n: x * n, lambda x, n: x * (len(x) * 20), lambda x, n: x + (len(x) + n)]
)
def test_numpy_refuses_an_integer_that_the_dtype_cannot_hold(function):
    fused = postlude.jit(function, target="reference")
    np.testing.assert_array_equal(fused(np.ones(5, np.int8), 100), function(np.ones(5, np.int8), 100))
    with pytest.raises(OverflowError):
        fused(np.ones(7, np.int8), 140)


def test_the_report_says_where_a_size_was_needed_as_a_number():
    a, b, _ = inputs_at(CPU, 20)
    assert "each new size is traced" not in str(postlude.fuse(lambda z: z / len(z)).explain(a, b))
    assert "test_sizes.py:" in str(postlude.fuse(lambda z: z / math.sqrt(len(z))).explain(a, b))


def test_a_schedule_is_sought_in_the_plan_that_has_lost_its_needless_symbols():
    def layer(x, w, rows):
        y = x @ w[rows]
        return (y * y.sum(-1, True))[..., 64:]

    fused, inputs = postlude.jit(layer), (integers(2, 64, 64), integers(40, 128), torch.randint(40, (64,)))
    for schedule in fused._request(*inputs).launches()[-1].schedules:
        assert schedule in fused._with_switches(schedule=schedule)._request(*inputs).launches()[-1].schedules
