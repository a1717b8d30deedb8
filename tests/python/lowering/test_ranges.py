"""Ranges of one product's columns that have different epilogues, and share a launch."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F

import postlude
from exports import Export
from helpers import Target, assert_same, integers, random_bytes
from peers import check_accuracy
from postlude import formats

CPU = Target("cpu")
SLOTS = 3000


@dataclasses.dataclass(frozen=True)
class Attention:
    """Returns rotated queries, and writes rotated keys and plain values into caches."""

    rows: tuple = (37,)
    heads: int = 6
    kv_heads: int = 2
    width: int = 128
    k: int = 256
    rotated: int = 0  # of each head's columns, if not all
    one_weight: bool = False
    has_bias: bool = False
    normalises: bool = False
    interleaves: bool = False
    format: str = ""

    @property
    def columns(self):
        return [self.heads * self.width, self.kv_heads * self.width, self.kv_heads * self.width]

    def rotate(self, heads, cos, sin):
        if self.rotated:
            whole = dataclasses.replace(self, rotated=0)
            return torch.cat([whole.rotate(heads[..., : self.rotated], cos, sin), heads[..., self.rotated :]], -1)
        x, y = (heads[..., ::2], heads[..., 1::2]) if self.interleaves else heads.chunk(2, -1)
        turned = [x * cos - y * sin, y * cos + x * sin]
        return torch.stack(turned, -1).flatten(-2) if self.interleaves else torch.cat(turned, -1)

    def function(self):
        def layer(x, keys, values, slots, cos, sin, bias, *stored):
            count = 1 if self.one_weight else 3
            each = len(stored) // count
            decode = getattr(formats, self.format) if self.format else lambda weight: weight
            biases = (bias[None] if self.one_weight else bias.split(self.columns)) if self.has_bias else [None] * 3
            ys = [F.linear(x, decode(*stored[i * each : (i + 1) * each]), biases[i]) for i in range(count)]
            ys = ys[0].split(self.columns, -1) if self.one_weight else ys
            query, key, value = (y.unflatten(-1, (-1, self.width)) for y in ys)
            if self.normalises:
                query, key = (F.rms_norm(y, (self.width,), None, 1e-6) for y in (query, key))
            keys[slots], values[slots] = self.rotate(key, cos, sin), value
            return self.rotate(query, cos, sin)

        return layer

    def weight(self, n, dtype):
        def scales(*shape):
            return (2 ** torch.randint(2, shape)).to(dtype)

        if self.format == "int4":
            return random_bytes(n, self.k // 8, dtype=torch.int32), scales(n, self.k // 128)
        if self.format == "awq":
            packed, zeros = (random_bytes(k, n // 8, dtype=torch.int32) for k in (self.k, self.k // 128))
            return packed, scales(self.k // 128, n), zeros
        if self.format == "int8":
            return integers(n, self.k, dtype=torch.int8, bound=100), scales(n, 1)
        return (integers(n, self.k, dtype=dtype, bound=1),)

    def inputs(self, dtype):
        caches = [integers(SLOTS, self.kv_heads, self.width, dtype=dtype) for _ in range(2)]
        slots = torch.randperm(SLOTS)[: math.prod(self.rows)].view(self.rows)
        turns = [integers(self.rows[-1], 1, (self.rotated or self.width) // 2, dtype=dtype) for _ in range(2)]
        widths = [sum(self.columns)] if self.one_weight else self.columns
        stored = [x for n in widths for x in self.weight(n, dtype)]
        bias = integers(sum(self.columns), dtype=dtype)
        return integers(*self.rows, self.k, dtype=dtype, bound=1), *caches, slots, *turns, bias, *stored


def products_of(report):
    return [line for line in str(report).splitlines() if line.startswith("kernel ") and ": product" in line]


def outcome(function, inputs):
    """The result, and the caches."""
    inputs = [x.clone() for x in inputs]
    return tuple(x.cpu() for x in (function(*inputs), *inputs[1:3]))


def check(target, case, schedule=""):
    function, inputs = case.function(), case.inputs(target.dtype)
    fused = target.jit(function, strict=True)._with_switches(schedule=schedule)
    report = fused.explain(*target.put(*inputs))
    assert report.kernels == 1 and f"{schedule}, " in products_of(report)[0], str(report)
    found = outcome(fused, target.put(*inputs))
    exact = outcome(function, [x.double() if x.is_floating_point() else x for x in inputs])
    if case.normalises:
        check_accuracy(found, outcome(function, inputs), exact)
    else:
        for ours, truth in zip(found, exact, strict=True):
            assert_same(ours, truth.to(ours.dtype))


CASES = {
    "three weights": Attention(),
    "one weight, with a bias": Attention(one_weight=True, has_bias=True, rows=(300,), width=64),
    "normalised heads": Attention(normalises=True, has_bias=True),
    "interleaved pairs": Attention(interleaves=True, width=80),
    "one head of keys": Attention(kv_heads=1, rows=(1,)),
    "as many heads of keys": Attention(kv_heads=6, width=64),
    "partly rotated": Attention(rotated=64),
    "sequences": Attention(rows=(3, 50)),
    "int4": Attention(format="int4", rows=(3,)),
    "int4 in one weight": Attention(format="int4", rows=(16,), one_weight=True, normalises=True),
    "int4, interleaved": Attention(format="int4", rows=(1,), interleaves=True),
    "int4, one head of keys": Attention(format="int4", rows=(40,), kv_heads=1),
    "int4, as many heads of keys": Attention(format="int4", rows=(5,), kv_heads=6),
    "int8": Attention(format="int8", rows=(9,), has_bias=True),
    "awq": Attention(format="awq", rows=(4,)),
}


@pytest.mark.parametrize("name", ["normalised heads", "int4"])
def test_attention_inputs_are_one_launch(name):
    check(CPU, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_attention_inputs_are_one_launch_on_a_gpu(gpu, name):
    check(gpu, CASES[name])


@pytest.mark.parametrize("name", ["normalised heads", "sequences", "int4, interleaved", "int4, as many heads of keys"])
def test_attention_inputs_are_planned_as_one_launch_for_hopper(name):
    case = CASES[name]
    report = postlude.jit(case.function(), target="sm90").explain(*case.inputs(torch.bfloat16))
    assert report.kernels == 1 and "ranges of columns" in products_of(report)[0]


@pytest.mark.parametrize(
    ("schedule", "case"),
    [
        # A block goes from one range's tiles to another's, which use its staging slots differently.
        ("128x256c-2x1/32", Attention(rows=(2900,), heads=15, kv_heads=5, has_bias=True)),
        ("64x64p-1x2/16", Attention(rows=(2900,), heads=7, kv_heads=3)),
        ("128x128p/64", Attention(rows=(2900,), heads=16, kv_heads=4, normalises=True)),
        ("128x256c/64", Attention(rows=(300,), heads=5, kv_heads=1)),
        ("128x128c-spread2/32", Attention(rows=(1500,), heads=9, kv_heads=2)),
        ("16x32s-split3/16", Attention(rows=(13,), k=1024)),
        ("16x64s-swapped-split2/32", Attention(rows=(13,), k=1024, has_bias=True)),
        ("16x128s-w4k256b2-split2/32", Attention(rows=(13,), k=1024, format="int4")),
    ],
)
def test_forced_schedules(hopper, schedule, case):
    check(hopper, case, schedule)


def three_epilogues(x, weight, residual):
    gate, up, wide, narrow = F.linear(x, weight).split([72, 72, 400, 48], -1)
    return gate * up, wide + residual, narrow.relu()


def with_reductions(x, weight, residual):
    wide, narrow, summed = F.linear(x, weight).split([400, 48, 144], -1)
    return wide * residual, narrow - narrow.amax(-1, keepdim=True), summed.amax(0)


@pytest.mark.parametrize("function", [three_epilogues, with_reductions])
def test_ranges_of_any_widths_at_any_rows(target, function):
    fused = target.jit(function)
    for m in (70, 33):
        x, weight = target.operands(m, 592, 40, exact=True)
        inputs = x, weight.T, integers(m, 400, dtype=x.dtype)
        assert len(products_of(fused.explain(*target.put(*inputs)))) == 1
        for found, truth in zip(fused(*target.put(*inputs)), function(*(x.double() for x in inputs)), strict=True):
            assert_same(found, truth.to(found.dtype))


EPILOGUES = [
    lambda y, tile: y.relu(),
    lambda y, tile: y + tile,
    lambda y, tile: (y * tile[0]).float(),
    lambda y, tile: y.chunk(2, -1)[0] * y.chunk(2, -1)[1] + tile[:, : y.shape[1] // 2],
    lambda y, tile: y[:, ::2] - y[:, 1::2],
    lambda y, tile: y.unflatten(-1, (-1, 32)) * tile[:, None, :32],
    lambda y, tile: y.unflatten(-1, (-1, 32)).transpose(0, 1).contiguous(),
    lambda y, tile: y.unflatten(-1, (-1, 32)).amax(-1),
    lambda y, tile: y - y.amin(-1, keepdim=True),
    lambda y, tile: y.amax(-1),
    lambda y, tile: y.float().sum(0),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_ranges_and_schedules(gpu, seed):
    draw = random.Random(seed)
    widths = [32 * draw.choice([1, 2, 3, 4, 8, 13]) for _ in range(draw.randint(2, 4))]
    epilogues = draw.sample(EPILOGUES, len(widths))

    def function(x, weight, tile):
        pieces = zip(epilogues, (x @ weight).split(widths, -1), tile.split(widths, -1), strict=True)
        return [epilogue(y, own) for epilogue, y, own in pieces]

    x, weight = gpu.operands(draw.choice([5, 150, 9000]), sum(widths), 136, exact=True)
    inputs = x, draw.choice([weight, weight, weight.contiguous()]), integers(len(x), sum(widths), dtype=x.dtype)
    placed, exact = gpu.put(*inputs), function(*(x.float() for x in inputs))
    schedules = max((launch.schedules for launch in gpu.jit(function)._request(*placed).launches()), key=len)
    for schedule in ("", draw.choice(schedules)):
        for found, truth in zip(gpu.jit(function)._with_switches(schedule=schedule)(*placed), exact, strict=True):
            assert_same(found, truth.to(found.dtype))


def two_ranges(y):
    return y[:, :256].relu(), -y[:, 256:]


def gathered(x, weight, rows):
    return two_ranges(F.linear(x[rows], weight))


def summed(x, weight, rows):
    return two_ranges(F.linear(x, weight) + F.linear(x[:, :16], weight[:, 16:32]))


def scaled_by_blocks(x, weight, x_scales, scales):
    return two_ranges(F.linear(formats.block_fp8(x, x_scales, block=(1, 128)), formats.block_fp8(weight, scales)))


@pytest.mark.parametrize("function", [gathered, summed, scaled_by_blocks])
def test_other_mainloops_have_ranges(gpu, function):
    x, weight = gpu.operands(90, 384, 256, exact=True)
    inputs = x, weight.T, torch.randint(90, (70,))
    if function is scaled_by_blocks:
        scales = (2 ** torch.randint(2, (rows, 2)).to(x.dtype) for rows in (90, 3))
        inputs = *(y.to(torch.float8_e4m3fn) for y in inputs[:2]), *scales
    assert len(products_of(gpu.jit(function).explain(*gpu.put(*inputs)))) == 1
    for found, expected in zip(gpu.jit(function)(*gpu.put(*inputs)), function(*inputs), strict=True):
        assert_same(found, expected)


def test_ranges_are_tuned_together(hopper):
    case = CASES["three weights"]
    inputs = case.inputs(hopper.dtype)
    tuned, untuned = (hopper.jit(case.function(), tune=tune) for tune in (True, False))
    for ours, theirs in zip(*(outcome(fused, hopper.put(*inputs)) for fused in (tuned, untuned)), strict=True):
        assert_same(ours, theirs)
    assert tuned.explain(*hopper.put(*inputs)).kernels == 1


def test_an_export_of_text_writes_its_caches(target):
    fused = target.jit("""
        def project(x, weight, keys, values, slots):
            query, key, value = split(x @ weight, [64, 32, 16], -1)
            return relu(query), index_copy(keys, 0, slots, -key), values.index_copy(0, slots, value)
    """)
    x, weight = target.operands(70, 112, 32, exact=True)
    given = x, weight, *(integers(90, n, dtype=x.dtype) for n in (32, 16)), torch.randperm(90)[:70]
    x, weight, keys, values, slots, query = target.put(*given, torch.empty(70, 64, dtype=x.dtype))
    report = fused.explain(x[:20], weight, keys, values, slots[:20], out=(query[:20], keys, values))
    assert report.kernels == 1 and str(report).count("at its indices") == 2
    y = x @ weight
    expected = y[:, :64].relu(), keys.index_copy(0, slots, -y[:, 64:96]), values.index_copy(0, slots, y[:, 96:])
    Export(report)(x, weight, keys, values, slots, query, keys, values)
    for found, wanted in zip((query, keys, values), expected, strict=True):
        assert_same(found, wanted)


def test_ranges_that_slice_k_count_their_own_arrivals():
    def function(x, weight):
        left, right = F.linear(x, weight).split([3, 2], -1)
        return left.relu(), -right

    inputs = integers(2, 1 << 18, bound=1), integers(5, 1 << 18, bound=1)
    (product,) = products_of(CPU.jit(function).explain(*inputs))
    assert "slices of K" in product and ";" not in product  # both have the same tiles
    for found, expected in zip(CPU.jit(function)(*inputs), function(*inputs), strict=True):
        assert_same(found, expected)


def test_ranges_stay_in_order_if_one_overwrites_what_another_reads(target):
    def function(x, weight, state):
        left, right = F.linear(x, weight).split([64, 32], -1)
        result = left + state.repeat(1, 2)
        state.copy_(right)
        return result

    x, weight = target.operands(70, 96, 40, exact=True)
    state = integers(70, 32, dtype=x.dtype)
    placed = target.put(x, weight.T, state.clone())
    assert_same(target.jit(function)(*placed), function(x, weight.T, state))
    assert_same(placed[2], state)


def test_a_range_in_another_format_has_its_own_launch():
    def function(x, q, q_scales, k, k_scales, v, v_scales):
        weights = formats.int4(q, q_scales), formats.int4(k, k_scales), formats.int8(v, v_scales)
        query, key, value = (F.linear(x, weight) for weight in weights)
        return query.relu(), -key, value

    kinds = ("int4", 512), ("int4", 256), ("int8", 128)
    stored = [x for format, n in kinds for x in Attention(format=format).weight(n, torch.bfloat16)]
    report = postlude.jit(function, target="sm90").explain(integers(4, 256, dtype=torch.bfloat16), *stored)
    assert ["2 ranges" in product for product in products_of(report)] == [True, False]
