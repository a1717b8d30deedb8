"""`b` as a tuple of matrices, and as a matrix for each group of rows."""

import numpy as np
import pytest
import torch

import postlude
import workloads
from helpers import assert_same, integers
from peers import as_tuple
from postlude import grouped, per_group


def gated(accum):
    gate, up = accum.chunk(2, -1)
    return gate.relu() * up


def compare(found, expected):
    for ours, wanted in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert_same(ours, wanted.to(ours.dtype))


def weights(target, *widths, k=72, batch=()):
    return tuple(x.mT for x in target.put(*(integers(*batch, n, k, dtype=target.dtype, bound=1) for n in widths)))


@pytest.mark.parametrize(
    ("function", "widths", "kernels"),
    [
        (gated, (136, 136), 1),
        (lambda accum: accum.chunk(3, -1), (72, 72, 72), 1),
        (lambda accum: tuple(x.unflatten(-1, (-1, 8)).transpose(0, 1) for x in accum.chunk(3, -1)), (64,) * 3, 1),
        (lambda accum: accum.split((136, 24, 24), -1), (136, 24, 24), 1),
        (
            lambda accum: accum + torch.arange(accum.shape[-1], device=accum.device) % 5,
            (1, 0, 40, 17),
            {"cpu": 3, "sm90": 1, "sm80": 3},
        ),
        (gated, (48, 48, 48), 1),
        (lambda accum: accum[:, 1::3], (50, 31), 1),
        (lambda accum: (accum - accum.amax(-1, keepdim=True), accum.sum(0), accum.argmax(-1)), (40, 24), None),
        (lambda accum: accum.flatten()[7:].flip(0), (40, 24), None),
        (lambda accum: accum, (8,) * 16, None),
    ],
)
def test_a_tuple_is_its_matrices_side_by_side(any_target, function, widths, kernels):
    (a,), b = any_target.put(integers(70, 72, dtype=any_target.dtype, bound=1)), weights(any_target, *widths)
    fused = any_target.fuse(function)
    compare(fused(a, b), function(a.float() @ torch.cat(b, -1).float()))
    if kernels and any_target.name != "reference":
        report = fused.explain(a, b)
        expected = kernels[any_target.name] if isinstance(kernels, dict) else kernels
        assert (report.kernels, report.workspace_bytes) == (expected, 0)


@pytest.mark.parametrize("a_shape", [(72,), (3, 1, 5, 72)])
def test_a_tuple_in_batches_and_mixed_layouts(target, a_shape):
    (a,), (gate, up) = target.put(integers(*a_shape, dtype=target.dtype, bound=1)), weights(target, 40, 40, batch=(2,))
    for b in (gate, up), (gate, up.contiguous()), (gate, gate):
        compare(target.fuse(gated)(a, b), gated(a.float() @ torch.cat(b, -1).float()))


def test_a_tuple_beside_arguments_constants_and_out():
    a, *b, c = (np.arange(12.0).reshape(shape) % 5 for shape in ((4, 3), (3, 4), (3, 4), (4, 3)))
    expected = (a @ np.hstack(b))[:, 3:6] * 2.5 + c * [1, 2, 3]
    postlude.fuse(lambda accum, c, by: accum[:, 3:6] * by + c * np.array([1, 2, 3]))(a, tuple(b), c, by=2.5, out=c)
    np.testing.assert_array_equal(c, expected)


def test_a_tuple_under_autocast_has_gradients():
    a, *b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 5), (4, 5)))
    fused = postlude.fuse(workloads.swiglu)
    assert torch.autograd.gradcheck(lambda a, *b: fused(a, b), (a, *b))
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(a.float(), (b[0].float(), b[1].float())).dtype == torch.bfloat16


def groups_of_rows(ends, m):
    """Rows that are in no group get the number of groups."""
    return torch.searchsorted(ends.cummax(0).values, torch.arange(m, device=ends.device), right=True)


def grouped_product(a, b, ends):
    groups = groups_of_rows(ends, len(a))
    product = torch.zeros(len(a), b.shape[-1], device=a.device)
    for g in range(len(b)):
        product[groups == g] = a[groups == g].float() @ b[g].float()
    return product


def experts(accum, bias, scale, residual):
    hidden = gated(accum + bias) * scale + residual
    return hidden, hidden.float().amax(-1)


@pytest.mark.parametrize(
    ("m", "ends"),
    [
        (700, [0, 1, 1, 130, 131, 400, 700, 700]),
        (700, [-5, 300, 200, 310, 2**31 - 1, 4, 9, 800]),
        (700, [3, 20, 20, 21, 22, 23, 24, 100]),
        (700, [0] * 8),
        (9, [0, 2, 2, 3, 7, 7, 8, 9]),
        (1, [0, 1]),
        (200, [150]),
        (0, [0, 0]),
    ],
)
def test_groups_may_be_empty_ragged_or_out_of_order(any_target, m, ends):
    t, count = any_target, len(ends)
    shapes = (m, 72), (count, 272), (count, 1), (m, 136)
    a, bias, scale, residual = t.put(*(integers(*shape, dtype=t.dtype, bound=1) for shape in shapes))
    (b,), (ends,) = weights(t, 272, batch=(count,)), t.put(torch.tensor(ends, dtype=torch.int32))
    groups = groups_of_rows(ends, m)
    a[groups == count] = torch.nan
    groups = groups.clamp(max=count - 1)
    expected = experts(grouped_product(a, b, ends), bias[groups], scale[groups], residual)
    arguments = per_group(bias), per_group(scale), residual
    for form in b, b.chunk(2, -1):
        compare(t.fuse(experts)(a, grouped(form, ends), *arguments), expected)
        if m > 0 and t.name != "reference":
            assert t.fuse(lambda *x: experts(*x)[0]).explain(a, grouped(form, ends), *arguments).kernels == 1


def test_groups_start_anywhere_in_a_transposed_a(any_target):
    t = any_target
    a, ends = t.put(integers(72, 200, dtype=t.dtype, bound=1), torch.tensor([3, 70, 197], dtype=torch.int32))
    (b,) = weights(t, 64, batch=(3,))
    compare((t.fuse(torch.relu)(a.T, grouped(b, ends)),), (grouped_product(a.T, b, ends).relu(),))


@pytest.mark.parametrize(
    "function",
    [
        lambda accum, x: (accum.sum(0), x.sum(0)),
        lambda accum, x: (accum + x)[10:50],
        lambda accum, x: accum + x.flip(0),
        lambda accum, x: accum.view(3, 100, -1) + x[:100],
        lambda accum, x: (accum + x[:100].repeat(3, 1)).flatten()[1::7],
        lambda accum, x: (accum - (accum * x).amax(-1, keepdim=True)).T,
    ],
)
def test_any_epilogue_can_follow_a_grouped_product(target, function):
    a, x = target.put(*(integers(*shape, dtype=target.dtype, bound=1) for shape in ((300, 72), (3, 304))))
    (b,), (ends,) = weights(target, 304, batch=(3,)), target.put(torch.tensor([70, 0, 71, 0, 290, 0]).int()[::2])
    expected = function(grouped_product(a, b, ends), x[groups_of_rows(ends, 300).clamp(max=2)].float())
    compare(target.fuse(function)(a, grouped(b.contiguous(), ends), per_group(x)), expected)


@pytest.mark.parametrize(
    "schedule",
    ["128x256c-1x2/64", "128x256c/32", "256x128c/64", "192x128c/64", "128x128p-1x2/64", "128x192p/32"],
)
def test_a_group_may_end_in_any_slab_of_a_tile(hopper, schedule):
    ends = torch.tensor([1, 64, 65, 128, 129, 191, 192, 193, 255, 257, 0, 320]).repeat(8).cumsum(0).int()
    m, count = int(ends[-1]) + 70, len(ends)
    a, x, ends = hopper.put(*(integers(m, n, dtype=hopper.dtype, bound=1) for n in (584, 320)), ends)
    (b,) = weights(hopper, 640, k=584, batch=(count,))
    fused = hopper.fuse(lambda accum, x: gated(accum) + x)._with_switches(schedule=schedule)
    assert schedule in str(fused.explain(a, grouped(b, ends), x))
    compare((fused(a, grouped(b, ends), x),), (gated(grouped_product(a, b, ends)) + x,))


@pytest.mark.parametrize("schedule", ["128x256c-1x2/64", "128x128p-1x2/64", "64x128p/64", "64x64s/32"])
@pytest.mark.parametrize("routed", [0, 300, 30000])
def test_every_launch_draws_each_tile_once(hopper, schedule, routed):
    """Most tiles may be past the last end. Blocks race to exit, so one launch would show little."""
    a, total = hopper.put(integers(40000, 64, dtype=hopper.dtype, bound=1), torch.zeros(40000, 512))
    (b,), (ends,) = weights(hopper, 512, k=64, batch=(8,)), hopper.put(torch.linspace(0, routed, 8).int())
    fused = hopper.fuse(lambda accum, total: total + accum + 1)._with_switches(schedule=schedule)
    assert schedule in str(fused.explain(a, grouped(b, ends), total))
    for _ in range(2000):
        fused(a, grouped(b, ends), total, out=total)
    compare((total,), (2000 * (grouped_product(a, b, ends) + 1),))


def test_new_ends_need_no_new_kernel_or_capture(gpu):
    (a,), (b,) = gpu.put(integers(3000, 200, dtype=gpu.dtype, bound=1)), weights(gpu, 528, k=200, batch=(64,))
    ends, graph = torch.zeros(64, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gpu.fuse(gated)(a, grouped(b, ends))
    for _ in range(4):
        ends.copy_(torch.randint(3100, (64,)).sort().values)
        graph.replay()
        compare(found, gated(grouped_product(a, b, ends)))


A, B, ENDS = torch.ones(4, 3), torch.ones(2, 3, 5), torch.tensor([1, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("b", "argument", "message"),
    [
        ((), 1, "empty tuple"),
        ((B[0], B[0].double()), 1, r"b\[1\] is float64"),
        ((B[0], B), 1, "only in their last dimension"),
        ((B[0], B[0, :, 0]), 1, "only in their last dimension"),
        ((B[0], B[0].numpy()), 1, r"b\[1\] must be one too"),
        (grouped(B[0], ENDS), 1, r"b as \(G, K, N\)"),
        (grouped(B[:0], ENDS[:0]), 1, "at least one group"),
        (grouped(B, ENDS.long()), 1, "ends must be int32"),
        (grouped(B, ENDS[:1]), 1, "each of b's 2 groups"),
        (grouped(B, [1, 4]), 1, "ends must be one too"),
        (grouped(B, ENDS), per_group(torch.ones(3, 5)), "counts the 2 groups"),
        (B, per_group(torch.ones(2, 5)), "needs b to be grouped"),
    ],
)
def test_bad_matrices_are_refused(b, argument, message):
    with pytest.raises(postlude.ArgumentError, match=message):
        postlude.fuse(lambda accum, x: accum + x)(A, b, argument)


def test_other_refusals():
    fused, (gate, up) = postlude.fuse(lambda accum: accum[:, :3]), torch.ones(2, 3, 3)
    with pytest.raises(postlude.UnsupportedError, match="limit of 16"):
        fused(A, (gate,) * 17)
    with pytest.raises(postlude.ArgumentError, match=r"overlaps b\[1\]"):
        fused(A[:3], (gate, up), out=up)
