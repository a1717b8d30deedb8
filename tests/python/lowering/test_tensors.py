"""Any shape, view and dtype."""

import math

import pytest
import torch

import postlude
from helpers import assert_same, integers, plain_product

OPERANDS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.int8,
]
OTHERS = [
    *OPERANDS,
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]


def by_columns(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize("dtype", OPERANDS)
@pytest.mark.parametrize("layout", ["rr", "rc", "cr", "cc"])
@pytest.mark.parametrize("shape", [(272, 400, 336), (131, 77, 45)])
def test_operand_dtypes_and_layouts(target, dtype, layout, shape):
    a, b = target.operands(*shape, exact=True, dtype=dtype)
    a, b = (x.contiguous() if order == "r" else by_columns(x) for x, order in zip((a, b), layout, strict=True))
    assert_same(target.run(lambda accum: accum, a, b, strict=True), plain_product(a, b))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 300, 70), (300, 1, 70), (3, 1030, 2100), (1100, 38, 4500), (3000, 2200, 200)]
)
def test_shapes(target, shape):
    m, n, k = shape
    arguments = integers(m, n, dtype=target.dtype), integers(n, dtype=target.dtype), integers(m, 1, dtype=target.dtype)
    a, b = target.operands(m, n, k, exact=True)
    found = target.run(lambda accum, x, y, z: accum + x + y * z, a, b, *arguments)
    assert_same(found, (a.float() @ b.float() + arguments[0] + arguments[1] * arguments[2]).to(target.dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float8_e4m3fn, torch.int8])
def test_parts_and_reductions_for_every_kind_of_operand(target, dtype):
    def function(accum):
        gated = torch.mul(*accum.chunk(2, -1))
        return gated - gated.amax(1, keepdim=True), gated.sum(0)

    target.check(function, *target.operands(70, 120, 48, exact=True, dtype=dtype), strict=True)


def test_long_int8_sums_are_exact(target):
    a, b = torch.full((9, 5000), -128, dtype=torch.int8), torch.full((5000, 9), 127, dtype=torch.int8)
    a[:, 0] = 1
    assert_same(target.run(lambda accum: accum, a, b), plain_product(a, b))


def test_fp8_sums_are_promoted(target):
    a, b = (torch.rand(shape).to(torch.float8_e4m3fn) for shape in ((64, 16384), (64, 16384)))
    exact = a.double() @ b.T.double()
    assert ((target.run(lambda accum: accum, a, b.T) - exact) / exact).abs().max() < 1e-3  # 14 bits alone lose 1e-2


def test_float32_is_true_unless_tf32_is_asked_for(gpu):
    a, b = gpu.operands(130, 140, 256, dtype=torch.float32)
    errors = [
        (gpu.run(lambda x: x, a, b, tf32=tf32) - a.double() @ b.double()).norm() / (a @ b).norm()
        for tf32 in (False, True)
    ]
    assert errors[0] < 1e-6 < errors[1] < 4e-4


@pytest.mark.parametrize("dtype", OTHERS)
@pytest.mark.parametrize("n", [144, 75])
def test_argument_and_result_dtypes(target, dtype, n):
    def function(accum, tile, row, column):
        total = accum.abs() + tile.float() + row.float() + column.float()
        return total.to(dtype), total

    a, b = target.operands(70, n, 8, exact=True)
    arguments = [integers(*shape).abs().to(dtype) for shape in ((70, n), (n,), (70, 1))]
    for found, expected in zip(target.run(function, a, b, *arguments), function(a @ b, *arguments), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_small_float_converts_exactly(any_target, dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    values = codes.float()
    finite = values[values.isfinite()].double().sort().values
    middles = ((finite[1:] + finite[:-1]) / 2).float()
    probes = torch.cat([values, middles, middles.nextafter(middles * 2), middles.nextafter(middles * 0)])
    codes = codes.repeat(4)[: len(probes)]

    def function(accum, codes, probes):
        return torch.where(accum == 0, codes.float(), 0), torch.where(accum == 0, probes, 0).to(dtype)

    zeros = torch.zeros(8, dtype=any_target.dtype), torch.zeros(8, len(probes), dtype=any_target.dtype)
    widened, narrowed = any_target.run(function, *zeros, codes, probes)
    assert_same(widened, codes.float())
    assert_same(narrowed, probes.to(dtype))


def test_casts_to_integers_saturate(any_target):
    dtypes = torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 2.9, -2.9])
    found = any_target.run(
        lambda accum, x: tuple((accum + x).to(d) for d in dtypes), torch.zeros(1), torch.zeros(1, 7), x
    )
    for result, dtype in zip(found, dtypes, strict=True):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        assert result.tolist() == [0, high, low, high, low, 2, max(low, -2)]


def test_broadcast_operands_and_many_batch_dimensions(target):
    a = integers(2, 1, 3, 1, 2, 1, 16, dtype=target.dtype).expand(2, 1, 3, 1, 2, 5, 16)
    b = integers(2, 2, 3, 2, 2, 16, 8, dtype=target.dtype).permute(4, 3, 2, 1, 0, 5, 6)
    assert_same(target.run(lambda accum: accum + 1, a, b), a @ b + 1)


def test_twenty_tile_arguments_and_eight_results(target):
    def function(accum, *tiles):
        return tuple(accum * (i + 1) + sum(tiles[i::8]) - tiles[19 - i] for i in range(8))

    target.check(
        function,
        *target.operands(300, 400, 16, exact=True),
        *(integers(300, 400, dtype=target.dtype) for _ in range(20)),
        strict=True,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda accum, c: accum + c,
        lambda accum, c: accum + c.T,
        lambda accum, c: accum + c[0] + c[:, :1],
        lambda accum, c: (accum + c).T,
        lambda accum, c: accum - (accum * c).amax(1, keepdim=True) + c,
        lambda accum, c: accum + accum.T + c.flip(0),
    ],
)
def test_an_output_that_is_an_argument(target, function):
    a, b = target.operands(600, 600, 8, exact=True)
    c = integers(600, 600, dtype=target.dtype)
    expected = function(a @ b, c)
    a, b, c = target.put(a, b, c)
    assert_same(target.fuse(function)(a, b, c, out=c), expected)


def test_disjoint_slices_of_one_buffer(target):
    a, b = target.put(*target.operands(20, 16, 8, exact=True))
    fused = target.fuse(lambda accum, c: accum + c)
    for split in (lambda x: x.chunk(2, 1), lambda x: (x[:, ::2], x[:, 1::2])):
        c, out = split(integers(20, 32, dtype=target.dtype).to(target.device))
        assert_same(fused(a, b, c, out=out), a @ b + c)


def test_other_overlaps_are_refused_and_nothing_is_written():
    a, b, memory = integers(4, 4), integers(4, 4), torch.ones(5, 4)
    fused = postlude.fuse(lambda accum, c: (accum + c, accum))
    other = torch.ones(4, 4)
    for c, out in [
        (memory[:4], (memory[1:], other)),
        (memory[:4], (memory[:4].T, other)),
        (other, (memory[:4], memory[:4])),
        (other, (memory[:1].expand(4, 4), other)),
        (other, (memory[:4], b)),
    ]:
        with pytest.raises(postlude.ArgumentError, match=r"overlaps|one place"):
            fused(a, b, c, out=out)
    assert (memory == 1).all()
