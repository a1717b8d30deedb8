"""Sums and assignments through indices, and the loops that combine gathered rows."""

import numpy as np
import pytest
import torch

import postlude
from helpers import assert_same, integers

BF16 = torch.bfloat16


def agree(target, function, *inputs, **options):
    expected = function(*(x.clone() for x in inputs))
    assert_same(target.jit(function, **options)(*target.put(*inputs)), expected)


def kinds_of_kernels(report):
    return [line.split()[2].rstrip(",") for line in str(report).splitlines() if line.startswith("kernel ")]


def index_add(x, index, rows):
    return x.index_add(0, index, rows)


def combine(y, inverse, weights):
    return (y[inverse].unflatten(0, weights.shape) * weights[..., None]).sum(1)


@pytest.mark.parametrize(("chosen", "width", "dtype"), [(8, 1024, BF16), (3, 72, BF16), (2, 37, torch.float32)])
def test_gathered_rows_are_combined_in_one_kernel(target, chosen, width, dtype):
    inputs = integers(70 * chosen, width, dtype=dtype), torch.randperm(70 * chosen), integers(70, chosen, dtype=dtype)
    agree(target, combine, *inputs)
    assert kinds_of_kernels(target.jit(combine).explain(*target.put(*inputs))) == ["loop"]


# These take one block and several, and one, two and three passes of a GPU's sort.
@pytest.mark.parametrize(
    ("rows", "places", "width"),
    [
        (1, 1, 8),
        (300, 7, 1024),
        (4096, 256, 8),
        (4097, 257, 24),
        (70_001, 65_536, 8),
        (300_000, 70_000, 1),
        (9, 99_999, 3),
    ],
)
def test_index_add(target, rows, places, width):
    agree(target, index_add, integers(places, width), torch.randint(places, (rows,)), integers(rows, width))


@pytest.mark.parametrize("place", [0, 4999])
def test_all_rows_to_one_place(target, place):
    agree(target, index_add, integers(5000, 16), torch.full((20_000,), place), integers(20_000, 16))


def test_no_rows(any_target):
    x, index, rows = integers(5, 8), torch.zeros(0, dtype=torch.int64), integers(0, 8)
    agree(any_target, lambda x, index, rows: x.index_add(0, index, rows).index_copy(0, index, rows) * 2, x, index, rows)


def test_sums_keep_the_order_of_the_rows(target):
    x, index, rows = torch.zeros(3000, 16), torch.randint(3000, (20_000,)), torch.randn(20_000, 16)
    expected = np.zeros((3000, 16), np.float32)
    np.add.at(expected, index.numpy(), rows.numpy())
    assert_same(target.jit(index_add)(*target.put(x, index, rows)), torch.from_numpy(expected))


def assign(x, index, rows):
    x = x * 2
    x[index] = rows
    return x


def invert(x, index, rows):
    inverse = torch.empty_like(index)
    inverse[index % 6] = torch.arange(6, device=x.device)
    return rows[inverse]


# Each takes x as (9, 5), six distinct indices that are also distinct modulo 6, and rows as (6, 5).
SPELLINGS = {
    "alpha": lambda x, index, rows: x.index_add(0, index // 2, rows, alpha=-2),
    "columns": lambda x, index, rows: x.T.index_add(1, (index // 2).int(), rows.T),
    "line": lambda x, index, rows: x[:, 0].index_add(0, index // 3, rows[:, 1]),
    "integers": lambda x, index, rows: (x * 40).to(torch.int8).index_add(0, index // 3, (rows * 40).to(torch.int8)),
    "bools": lambda x, index, rows: (x > 1).index_add(0, index // 3, rows > 1),
    "in place": lambda x, index, rows: (x + 1).index_add_(0, index // 2, rows).relu(),
    "reduced": lambda x, index, rows: x.index_add(0, index // 2, rows).sum(1),
    "elements": lambda x, index, rows: x.scatter_add(1, rows.abs().long(), rows),
    "elements by rows": lambda x, index, rows: x.scatter_add(0, rows.abs().long()[:, :4], rows[:, :4]),
    "negative": lambda x, index, rows: x.index_put((index // 2 - 5,), rows, accumulate=True),
    "two indices": lambda x, index, rows: x.index_put((index // 4, index % 2), rows[:, 0], accumulate=True),
    "index_copy": lambda x, index, rows: x.index_copy(0, index, rows),
    "index_fill": lambda x, index, rows: x.index_fill(1, index // 3, -7),
    "scatter": lambda x, index, rows: x.scatter(0, (index[:, None] + torch.arange(5, device=x.device)) % 9, rows),
    "scatter a number": lambda x, index, rows: x.scatter(1, rows.abs().long(), 8),
    "assign": assign,
    "invert": invert,
}


def small_inputs():
    return integers(9, 5), torch.tensor([7, 0, 8, 3, 5, 4]), integers(6, 5)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(any_target, name):
    agree(any_target, SPELLINGS[name], *small_inputs())


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in ("integers", "bools")])
def test_gradients(name):
    def gradients(function):
        x, index, rows = (x.double().requires_grad_() if x.is_floating_point() else x for x in inputs)
        y = function(x, index, rows)
        first = torch.autograd.grad((y**3).sum(), (x, rows), create_graph=True, materialize_grads=True)
        return first + torch.autograd.grad(sum(g.square().sum() for g in first), (x, rows), materialize_grads=True)

    inputs = small_inputs()
    torch.testing.assert_close(gradients(postlude.jit(SPELLINGS[name], target="reference")), gradients(SPELLINGS[name]))


@pytest.mark.parametrize("rows", [50, 9000])
def test_one_writer_wins_a_whole_row(target, rows):
    index, values = torch.randint(40, (rows,)), torch.arange(1.0, rows + 1)[:, None].repeat(1, 24)
    found = target.jit(assign)(*target.put(torch.zeros(60, 24), index, values)).cpu()
    winners = found[:, 0].long() - 1
    assert_same(found, found[:, :1].expand(-1, 24))
    assert (
        (winners >= 0).nonzero().flatten().tolist() == index[winners[winners >= 0]].tolist() == index.unique().tolist()
    )


def test_arguments_are_written(target):
    def update(x, cache, index, rows):
        x.index_add_(0, index // 2, x[index] + rows)
        cache[index] = rows
        return rows + 1

    x, index, rows = small_inputs()
    found, expected = target.put(x.clone(), x.clone()), [x.clone(), x.clone()]
    target.jit(update)(*found, *target.put(index, rows))
    update(*expected, index, rows)
    assert_same(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("spread", [lambda i: i[:, None].expand(-1, 32), lambda i: i.view(-1, 1).repeat(1, 32), None])
def test_an_index_for_whole_rows_is_sorted_once(target, spread):
    def both(x, index, rows):
        if spread is None:
            return x.scatter_add(0, index, rows) * x.scatter_add(0, index, rows.abs())
        return x.scatter_add(0, spread(index), rows) * x.scatter_add(0, spread(index), rows.abs())

    index = torch.randint(10, (2000,))
    inputs = integers(10, 32), index if spread else index[:, None].expand(-1, 32), integers(2000, 32)
    agree(target, both, *inputs)
    request = target.jit(both)._request(*target.put(*inputs))
    assert [launch.description.split(",")[0] for launch in request.launches()] == ["sort", "loop"]
    assert target.jit(both).explain(*target.put(*inputs)).workspace_bytes < 2000 * 32


def test_indices_from_a_product(target):
    def count(x, centres):
        nearest = (x @ centres.T).argmax(1)
        return torch.zeros_like(centres).index_add(0, nearest, x)

    agree(target, count, integers(200, 24), integers(7, 24))


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("bad", [-1, 9, 2**40])
@pytest.mark.parametrize("spelling", [index_add, SPELLINGS["index_copy"]])
def test_bad_indices_raise(name, bad, spelling):
    x, index, rows = small_inputs()
    index[3] = bad
    with pytest.raises(IndexError, match=f"{bad} is out of bounds"):
        postlude.jit(spelling, target=name)(x, index, rows)


def test_new_sizes(target):
    fused = target.jit(index_add)
    for places, rows in ((40, 320), (50, 400), (33, 100), (700, 5000)):
        inputs = integers(places, 16), torch.randint(places, (rows,)), integers(rows, 16)
        assert_same(fused(*target.put(*inputs)), index_add(*inputs))


def test_numpy_and_text():
    def update(x, index, rows):
        x = x.copy()
        np.add.at(x, index // 2, rows)
        x[index[:2], 1:] = rows[:2, 1:]
        return postlude.ops.index_add(x, 0, index, rows)

    inputs = small_inputs()
    arrays = [x.numpy() for x in inputs]
    np.testing.assert_array_equal(postlude.jit(update)(*arrays), update(*arrays))
    assert_same(postlude.jit("def f(x, i, y):\n    return index_add(x, 0, i, y)")(*inputs), index_add(*inputs))


@pytest.mark.parametrize("widen", [lambda y: y, torch.Tensor.float])
def test_gathered_rows_of_a_product_are_stored_in_its_dtype(target, widen):
    def layer(x, w, inverse, weights):
        return combine(widen(x @ w), inverse, weights)

    inputs = integers(64, 16, dtype=BF16), integers(16, 128, dtype=BF16, bound=1), torch.randperm(64), integers(32, 2)
    agree(target, layer, *inputs, strict=True)
    report = str(target.jit(layer).explain(*target.put(*inputs)))
    assert "bfloat16 (64, 128) from matmul: its rows are gathered or scattered" in report


def test_an_out_dtype_is_not_rounded(target):
    a, b = (torch.empty(64, 64, dtype=BF16, device="meta") for _ in range(2))
    fused = target.jit(lambda a, b, index: torch.mm(a, b, out_dtype=torch.float32)[index])
    assert "float32 (64, 64)" in str(fused.explain(a, b, torch.empty(9, dtype=torch.int64, device="meta")))
