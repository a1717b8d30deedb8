import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers


def rotate_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def rotate_by_negation(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * torch.cat([sin, sin], -1)


def rotate_by_flipping(x, cos, sin):
    pairs = x.unflatten(-1, (-1, 2))
    return (pairs * cos[..., None] + pairs.flip(-1) * torch.stack([-sin, sin], -1)).flatten(-2)


def rotate_in_place(x, cos, sin):
    y = torch.empty_like(x)
    y[..., ::2] = x[..., ::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., 1::2] * cos + x[..., ::2] * sin
    return y


# Of a 96 x 192 accumulator, with the number of kernels that each may take.
LAYOUTS = {
    "transpose": (lambda x: x.T, 1),
    "heads": (lambda x: x.view(4, 24, 3, 64).permute(0, 2, 1, 3), 1),
    "flatten": (lambda x: x.flatten()[None].unsqueeze(-1).squeeze(0), 1),
    "rows": (lambda x: x[5:90:3], 1),
    "columns": (lambda x: x[:, 7:150:2], 1),
    "one element": (lambda x: x[3, 5], 1),
    "flip": (lambda x: x.flip(0, 1), 1),
    "expand": (lambda x: x.expand(3, 96, 192), 1),
    "stack": (lambda x: torch.stack([x, -x], -1), 1),
    "cat": (lambda x: torch.cat([x, x.relu()], 0), 1),
    "halves": (lambda x: torch.mul(*x.chunk(2, -1)), 1),
    "interleaved": (lambda x: x[:, ::2] * x[:, 1::2], 1),
    "quarters": (lambda x: (lambda i, f, g, o: (i * f + g, o - i))(*x.chunk(4, -1)), 1),
    "thirds": (lambda x: (lambda r, z, n: r * z + n)(*x.unflatten(1, (-1, 3)).unbind(-1)), 1),
    "gated and saved": (lambda x: (torch.mul(*x.chunk(2, -1)), x), 1),
    "neighbours": (lambda x: x[:, 1:] - x[:, :-1], 1),
    "segments": (lambda x: tuple(y * (i + 1) for i, y in enumerate(x.split([128, 32, 32], -1))), 1),
    "roll": (lambda x: x.roll(5, 1), 1),
    "pad": (lambda x: F.pad(x, (0, 3), value=2.0), 2),
    "causal mask": (
        lambda x: x.masked_fill(torch.arange(192, device=x.device) > torch.arange(96, device=x.device)[:, None], 9),
        1,
    ),
    "tril": (lambda x: x.tril(2), 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_cost_no_extra_pass(target, layout):
    function, kernels = LAYOUTS[layout]
    operands = target.operands(96, 192, 24, exact=True)
    target.check(function, *operands, strict=True)
    report = target.fuse(function).explain(*target.put(*operands))
    assert (report.kernels, report.workspace_bytes) == (kernels, 0)


@pytest.mark.parametrize("layout", ["halves", "interleaved", "segments", "heads"])
def test_layouts_with_b_stored_by_rows(target, layout):
    a, b = target.operands(96, 192, 24, exact=True)
    target.check(LAYOUTS[layout][0], a, b.contiguous(), strict=True)


def test_layouts_of_arguments(target):
    def function(accum, x, y, z):
        twisted = z.T.reshape(8, 15).T.reshape(10, 12)
        return accum + x.T + torch.cat([y[::2], y[:5]])[:12] + twisted + y[:4].repeat(3)

    inputs = (
        *target.operands(10, 12, 8, exact=True),
        *(integers(*s, dtype=target.dtype) for s in ((12, 10), (16,), (20, 6))),
    )
    target.check(function, *inputs, strict=True)


@pytest.mark.parametrize(
    "rotate", [rotate_halves, rotate_pairs, rotate_by_negation, rotate_by_flipping, rotate_in_place]
)
@pytest.mark.parametrize("head", [64, 80])
def test_rope(target, rotate, head):
    def function(accum, cos, sin):
        return rotate(accum.unflatten(-1, (-1, head)), cos, sin).flatten(-2)

    inputs = *target.operands(70, 5 * head), target.normal(70, 1, head // 2), target.normal(70, 1, head // 2)
    target.check(function, *inputs, strict=True)
    assert target.fuse(function).explain(*target.put(*inputs)).kernels == 1


@pytest.mark.parametrize("rotate", [rotate_halves, rotate_pairs])
@pytest.mark.parametrize("joined", [False, True])
def test_qkv_with_head_norms_and_rope_from_a_table(target, rotate, joined):
    def function(accum, q_weight, k_weight, table, positions):
        q, k, v = (x.unflatten(-1, (-1, 128)) for x in accum.split([512, 256, 256], -1))
        cos, sin = table[positions][:, None].chunk(2, -1)
        q, k = (rotate(F.rms_norm(x, (128,), w, 1e-6), cos, sin) for x, w in ((q, q_weight), (k, k_weight)))
        return torch.cat([q, k, v], 1).flatten(1) if joined else (q, k, v)

    arguments = target.normal(128), target.normal(128), target.normal(300, 128), torch.randint(-300, 300, (70,))
    target.check(function, *target.operands(70, 1024), *arguments, strict=True)


def test_gathers(target):
    def function(accum, table, rows, columns, labels):
        every_row = torch.arange(len(accum), device=accum.device)
        looked_up = (
            table[rows[:, None], columns] + table.gather(0, rows[:, None].expand(70, 136)) + F.embedding(rows, table)
        )
        return accum + looked_up + table[0][accum.abs().long()] + table[[1], :], accum[every_row, labels]

    indices = torch.randint(9, (70,)), torch.randint(136, (136,), dtype=torch.int32), torch.randint(136, (70,))
    target.check(function, *target.operands(exact=True), integers(9, 136, dtype=target.dtype), *indices, strict=True)


SPLITS = {
    "its own transpose": (lambda x: x + x.T, "two different layouts"),
    "rows apart": (lambda x: x[1:] - x[:-1], "several rows"),
    "many parts": (lambda x: sum(x.chunk(6, -1)), "at most 4"),
    "shuffled columns": (lambda x: x[:, torch.arange(36, device=x.device) * 5 % 36], "strides cannot express"),
    "column softmax": (lambda x: x - x.amax(0), "across rows"),
    "outer product": (lambda x: (x[:, :, None] * x[:, None, :]).amax(1), "whole row"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_what_cannot_fuse_still_runs_and_says_why(target, name):
    function, reason = SPLITS[name]
    operands = target.operands(36, 36, 8, exact=True)
    assert_same(target.run(function, *operands), function(operands[0].float() @ operands[1].float()).to(target.dtype))
    assert reason in str(target.fuse(function).explain(*target.put(*operands)))
    with pytest.raises(postlude.UnsupportedError, match=reason):
        target.run(function, *operands, strict=True)


def test_repeated_shifts_stay_linear_in_size(target):
    def function(accum):
        for _ in range(40):
            accum = torch.maximum(accum[:, 1:], accum[:, :-1])
        return accum

    target.check(function, *target.operands(9, 64, 8, exact=True))
