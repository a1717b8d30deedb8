"""Gathered rows, groups of K, and experts' weights as they are stored, under each kind of schedule."""

import re

import pytest
import torch

import postlude
from helpers import assert_same, integers, random_bytes
from postlude import formats

HALF = torch.bfloat16
# Groups that are empty, that end in each half of a tile, and that have several tiles. The last 30 rows have none.
ENDS = torch.tensor([0, 5, 5, 70, 198, 199, 199, 199, 640, 900], dtype=torch.int32)
ROWS, GROUPS = 930, len(ENDS)


def spans(ends=ENDS):
    return zip([0, *ends.tolist()], ends.tolist(), strict=False)


def by_groups(a, b, ends=ENDS):
    pieces = [a[first:end].double() @ matrix.double() for (first, end), matrix in zip(spans(ends), b, strict=True)]
    return torch.cat([*pieces, torch.zeros(len(a) - ends[-1], b.shape[-1])]).float()


def by_groups_of_k(a, b):
    return torch.stack([a[:, first:end].double() @ b[first:end].double() for first, end in spans()]).float()


def run(target, function, pattern, *inputs):
    """Takes the likeliest schedule whose name has the pattern, and requires that nothing is copied first."""
    inputs, fused = target.put(*inputs), target.jit(function)
    (launch,) = fused._request(*inputs).launches()
    schedule = next(name for name in launch.schedules if re.search(pattern, name))
    return fused._with_switches(schedule=schedule)(*inputs)


def on(name, *patterns):
    return [(name, pattern) for pattern in patterns]


SM80 = on("sm80", r"^64x\d+w", r"^256x2x", r"^128x\d+w")
GROUPED = SM80 + on("sm90", r"^128x\d+p/", r"^64x\d+p/", r"^128x\d+c/", r"^256x\d+c/", r"^192x\d+c/", r"^64x\d+s/")
SWAPPED = on("sm90", r"^16x\d+s-swapped", r"^48x\d+s-swapped", r"^144x\d+c-swapped/")


@pytest.fixture
def pattern(gpu, request):
    name, found = request.param
    if name != gpu.name:
        pytest.skip("the other GPU's schedule")
    return found


def schedules(*cases):
    return pytest.mark.parametrize("pattern", cases, indirect=True, ids="-".join)


@pytest.mark.parametrize("schedule", ["128x192p-2x1/64", "128x256c-2x1/64", "64x256p-2x1/64"])
def test_a_cluster_takes_successive_tiles_of_a_group(hopper, schedule):
    """Groups have odd and even numbers of tiles down and across, and one has more than a band of them."""
    ends = torch.tensor([100, 100, 350, 710, 1222, 3400, 3405], dtype=torch.int32)
    x, index, w = integers(90, 72, dtype=HALF), torch.randint(90, (3500,)), integers(7, 1288, 72, dtype=HALF)
    for n in (1288, 1280):
        found = run(
            hopper,
            lambda x, index, w, ends: torch._grouped_mm(x[index], w.mT, offs=ends),
            schedule,
            x,
            index,
            w[:, :n],
            ends,
        )
        assert_same(found, by_groups(x[index], w[:, :n].mT, ends).to(HALF))


@pytest.mark.parametrize("pattern", [r"^128x\d+p/", r"^128x\d+p-2x1/", r"c-2x1/", r"^64x\d+s/"])
def test_large_experts_take_their_tiles_from_a_counter(hopper, pattern):
    ends = torch.tensor([700, 700, 2100], dtype=torch.int32)
    x, index, w = integers(90, 1032, dtype=HALF), torch.randint(90, (2150,)), integers(3, 2056, 1032, dtype=HALF)
    found = run(hopper, lambda x, i, w, ends: torch._grouped_mm(x[i], w.mT, offs=ends), pattern, x, index, w, ends)
    assert_same(found, by_groups(x[index], w.mT, ends).to(HALF))


@schedules(*GROUPED, *SWAPPED)
def test_experts_gather_their_rows(gpu, pattern):
    def layer(x, order, w, ends):
        return torch._grouped_mm(x[order // 3], w.mT, offs=ends).float()

    x, order, w = integers(310, 328, dtype=HALF), torch.randperm(ROWS), integers(GROUPS, 1608, 328, dtype=HALF)
    assert_same(run(gpu, layer, pattern, x, order, w, ENDS), by_groups(x[order // 3], w.mT))


@schedules(*SM80, *on("sm90", r"p-2x1/", r"c-2x1/", r"c-split3", r"c-spread4", r"c-2x1-split2", r"c-2x1-swapped/"))
def test_an_ordinary_product_gathers_masked_rows(gpu, pattern):
    def layer(x, index, mask, w):
        return (x[index].masked_fill(mask[:, None], 0) @ w).float()

    x, index, w = integers(50, 1000, dtype=HALF), torch.randint(-50, 50, (300,)), integers(1000, 264, dtype=HALF)
    x[7], mask = torch.nan, index % 50 == 7
    assert_same(run(gpu, layer, pattern, x, index, mask, w), layer(x.float(), index, mask, w.float()))


@pytest.mark.parametrize("gathered", ["", "a", "b", "ab"])
@schedules(*SM80[:2], *on("sm90", r"^128x\d+p/", r"^64x64p/", r"^128x256c/", r"^192x\d+c/", r"p-\dx\d/"))
def test_groups_of_k_take_nothing_from_their_neighbours(gpu, pattern, gathered):
    def gradient(left, right, index, ends):
        a, b = (x[index] if name in gathered else x for name, x in (("a", left), ("b", right)))
        return torch._grouped_mm(a.T, b, offs=ends).float()

    if gathered == "ab" and "-" in pattern:
        pytest.skip("a gathered operand is not multicast")
    left, right, index = integers(ROWS, 776, dtype=HALF), integers(ROWS, 1032, dtype=HALF), torch.randperm(ROWS)
    for name, x in (("a", left), ("b", right)):
        x[index[[198, 900]] if name in gathered else [198, 900]] = torch.nan
    expected = by_groups_of_k((left[index] if "a" in gathered else left).T, right[index] if "b" in gathered else right)
    assert_same(run(gpu, gradient, pattern, left, right, index, ENDS), expected)


@schedules(SM80[0], *on("sm90", r"c/", r"c-split3", r"c-spread4"))
def test_an_ordinary_product_gathers_along_k(gpu, pattern):
    def gradient(g, x, index):
        return (g.T @ x[index]).float()

    g, x, index = integers(2001, 136, dtype=HALF), integers(90, 200, dtype=HALF), torch.randint(90, (2001,))
    assert_same(run(gpu, gradient, pattern, g, x, index), gradient(g.float(), x.float(), index))


@schedules(*SM80, *on("sm90", r"^128x\d+p/", r"^128x256c-1x2/", r"^64x64s/"), SWAPPED[0])
def test_gate_and_up_may_alternate_in_a_row_major_weight(gpu, pattern):
    def activate(y, bias):
        y = y.float() + bias
        return y[:, ::2].relu() * 2 - y[:, 1::2]

    def layer(x, w, ends, bias):
        return activate(torch._grouped_mm(x, w, offs=ends), bias)

    x, w, bias = integers(ROWS, 136, dtype=HALF), integers(GROUPS, 136, 1208, dtype=HALF), integers(1208)
    assert_same(run(gpu, layer, pattern, x, w, ENDS, bias), activate(by_groups(x, w), bias))


@schedules(*on("sm80", r"^16x", r"^64x"), *on("sm90", r"^16x\d+s", r"^16x\d+c", r"^32x\d+s", r"^128x\d+c"))
def test_quantised_experts_are_decoded_beside_gathered_rows(gpu, pattern):
    def layer(x, index, packed, scales, ends):
        weights = formats.int4(packed.flatten(0, 1), scales.flatten(0, 1)).unflatten(0, (GROUPS, -1))
        return torch._grouped_mm(x[index], weights.mT, offs=ends).float()

    x, index = integers(40, 384, dtype=HALF), torch.randint(40, (ROWS,))
    packed, scales = (
        random_bytes(GROUPS, 264, 48, dtype=torch.int32),
        2 ** integers(GROUPS, 264, 3, dtype=HALF, bound=1),
    )
    weights = formats.int4(packed.flatten(0, 1), scales.flatten(0, 1)).unflatten(0, (GROUPS, -1))
    assert_same(run(gpu, layer, pattern, x, index, packed, scales, ENDS), by_groups(x[index], weights.mT))


@schedules(SM80[0], SWAPPED[0], GROUPED[-1])
def test_a_tile_finds_its_group_among_hundreds(gpu, pattern):
    counts = torch.randint(4, (300,)) * (torch.rand(300) < 0.3)
    counts[40:140] = 0
    ends = counts.cumsum(0).int()
    x, w = integers(int(ends[-1]) + 20, 72, dtype=HALF), integers(300, 72, 136, dtype=HALF)
    falling = torch.where(counts == 0, -5, ends).int()
    found = run(gpu, lambda x, w, ends: torch._grouped_mm(x, w, offs=ends).float(), pattern, x, w, falling)
    assert_same(found, by_groups(x, w, ends))


@pytest.mark.parametrize("gathers", [False, True])
def test_experts_scaled_by_blocks_use_the_fp8_cores(hopper, gathers):
    def scaled(codes, scales):
        return (codes.float().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2).bfloat16()

    def operands(x, x_scales, w, w_scales, index):
        tokens = scaled(x[index], x_scales[index]) if gathers else scaled(x, x_scales)
        return tokens, scaled(w, w_scales.repeat_interleave(128, 1)).mT

    def layer(ends, *stored):
        tokens, weights = operands(*stored)
        return (tokens @ postlude.grouped(weights, ends)).float()

    x, w = (integers(*shape, bound=2).to(torch.float8_e4m3fn) for shape in ((ROWS, 384), (GROUPS, 256, 384)))
    stored = x, 2 ** integers(ROWS, 3, bound=1), w, 2 ** integers(GROUPS, 2, 3, bound=1), torch.randperm(ROWS)
    fused, inputs = hopper.jit(layer), hopper.put(ENDS, *stored)
    report = fused.explain(*inputs)
    assert (gathers or report.kernels == 1) and "e4m3.e4m3" in report.source
    assert_same(fused(*inputs), by_groups(*operands(*stored)))


def test_a_graph_replays_with_new_routing(gpu):
    def layer(x, tokens, w, ends):
        y = torch._grouped_mm(x[tokens], w.mT, offs=ends).float()
        return torch.zeros(len(x), y.shape[1], device=y.device).index_add(0, tokens, y)

    x, w = integers(60, 72, dtype=HALF, bound=1), integers(GROUPS, 136, 72, dtype=HALF, bound=1)
    fused, inputs = gpu.jit(layer), gpu.put(x, torch.randint(60, (ROWS,)), w, ENDS)
    fused(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = fused(*inputs)
    for ends in (ENDS // 7, torch.full_like(ENDS, ROWS), torch.zeros_like(ENDS)):
        tokens = torch.randint(60, (ROWS,))
        inputs[1].copy_(tokens)
        inputs[3].copy_(ends)
        graph.replay()
        assert_same(found, torch.zeros(60, 136).index_add(0, tokens, by_groups(x[tokens], w.mT, ends)))
