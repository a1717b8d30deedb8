"""Splits of K within a cluster or through memory, in a kernel's only wave or its last."""

import pytest
import torch

import postlude
from helpers import assert_same, integers
from targets.cuda.test_gpu import everything


def laid_out(a, b, transposed):
    return a.T.contiguous().T if "a" in transposed else a, b.contiguous() if "b" in transposed else b


def forced(target, function, schedule, *inputs):
    fused = target.fuse(function)._with_switches(schedule=schedule)
    assert f"schedule {schedule}," in str(fused.explain(*inputs))
    return fused


@pytest.mark.parametrize(
    ("schedule", "shape", "transposed"),
    [
        ("16x64s-swapped-split8/32", (3, 264, 4104), ""),
        ("32x128s-swapped-split3/32", (31, 712, 1000), "b"),
        ("16x32s-split5/32", (9, 264, 4104), ""),
        ("64x64s-split7/32", (136, 264, 1000), "ab"),
        ("128x128c-split6/32", (129, 264, 1000), ""),
        ("128x160c-split4/32", (200, 328, 520), "ab"),
        ("192x96c-split3/32", (200, 264, 520), "b"),
        ("256x64c-split8/32", (300, 264, 1000), ""),
        # Swapped tiles, whose heights are not multiples of 64. Some have more strips than warps.
        ("112x128c-swapped/32", (300, 264, 520), ""),
        ("80x64s-swapped/32", (170, 264, 520), "b"),
        ("208x128c-2x1-swapped/32", (430, 264, 520), "b"),
        ("144x256c-1x2-swapped/16", (150, 520, 520), ""),
        ("176x128c-2x1-swapped-split2/32", (430, 264, 520), ""),
        ("144x192c-swapped-split3/16", (150, 520, 520), "b"),
        # K has fewer steps than there are blocks.
        ("128x128c-split8/32", (129, 264, 136), ""),
        ("128x128c-2x1-split2/32", (129, 264, 8), ""),
        # Whole waves come first. The last two have an odd number of tiles along the cluster.
        ("128x128c-split2/32", (2200, 1000, 328), ""),
        ("128x64c-split4/32", (2200, 1000, 328), "b"),
        ("128x128c-2x1-split2/32", (2104, 1000, 328), "ab"),
        ("128x128c-1x2-split2/32", (1800, 1096, 328), ""),
        # Through memory.
        ("128x128c-spread16/32", (129, 264, 4104), ""),
        ("256x64c-spread5/32", (300, 264, 1000), "ab"),
        ("128x128c-2x1-spread11/32", (300, 264, 1000), ""),
        ("128x128c-1x2-spread3/32", (1800, 1096, 328), "b"),
        ("128x128c-spread9/32", (2200, 1000, 1000), ""),
        ("144x192c-swapped-spread7/16", (150, 520, 520), "b"),
        ("176x128c-2x1-swapped-spread3/32", (430, 264, 520), ""),
        ("112x128c-swapped-spread3/32", (2200, 1000, 328), ""),
        # The last wave is too full to split.
        ("128x128c-split2/32", (3500, 1000, 328), ""),
    ],
)
def test_a_split_is_exact_at_ragged_edges(hopper, schedule, shape, transposed):
    (m, n, _), (a, b) = shape, laid_out(*hopper.operands(*shape, exact=True), transposed)
    inputs = hopper.put(a, b, *(integers(*shape, dtype=hopper.dtype) for shape in ((n,), (m, n), (m, 1))))
    expected = everything(inputs[0].float() @ inputs[1].float(), *inputs[2:])
    for found, wanted in zip(forced(hopper, everything, schedule, *inputs)(*inputs), expected, strict=True):
        assert_same(found, wanted.to(found.dtype))


@pytest.mark.parametrize(
    ("schedule", "shape"),
    [
        ("16x64s-split2/32", (7, 4000, 1000)),
        ("128x64c-split2/32", (250, 2000, 520)),
        ("128x128c-split2/32", (2100, 1000, 200)),
        ("128x128c-2x1-split2/32", (2100, 1000, 200)),
        ("128x128c-spread4/32", (250, 2000, 520)),
        ("128x128c-2x1-spread3/32", (2100, 1000, 200)),
    ],
)
def test_a_split_under_a_row_wide_reduction(hopper, schedule, shape):
    def function(accum):
        return accum.float() - accum.float().amax(1, keepdim=True)

    a, b = hopper.put(*hopper.operands(*shape, exact=True))
    assert_same(forced(hopper, function, schedule, a, b)(a, b), function(a.float() @ b.float()))


@pytest.mark.parametrize("schedule", ["64x64s-split8/64", "128x128c-split5/64", "128x128c-spread16/64"])
def test_a_split_repeats_its_bits_on_several_streams_and_in_a_graph(hopper, schedule):
    a, b = hopper.put(*hopper.operands(256, 512, 8192))
    fused = forced(hopper, lambda accum: accum.float(), schedule, a, b)
    first = fused(a, b)
    torch.testing.assert_close(first.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [fused(a, b)]
    for stream in [torch.cuda.Stream() for _ in range(4)] * 20:
        with torch.cuda.stream(stream):
            found.append(fused(a, b))
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(each, first) for each in found)


@pytest.mark.parametrize("rows", [16, 512])
def test_a_weight_that_the_last_kernel_wrote_is_not_read_early(hopper, rows):
    """A kernel prefetches its b while the one before it still runs."""
    x, weight = hopper.put(*hopper.operands(rows, 2048, 2048, exact=True))
    shift = torch.eye(2048, dtype=hopper.dtype, device="cuda").roll(1, 0)
    fused, weights = hopper.fuse("accum"), [weight.contiguous(), torch.empty_like(shift)]
    fused(shift, weights[0], out=weights[1]), fused(x, weights[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [fused(x, fused(shift, weights[i % 2], out=weights[1 - i % 2])) for i in range(20)]
    graph.replay()
    for count, each in enumerate(found, 1):
        assert_same(each, (x.float() @ weight.float().roll(count, 0)).to(hopper.dtype))


@pytest.mark.parametrize("transposed", ["", "ab"])
def test_tf32_runs_on_wgmma_and_is_rounded_to_nearest(hopper, transposed):
    a, b = hopper.put(*laid_out(*hopper.operands(300, 520, 1000, dtype=torch.float32), transposed))
    fused = hopper.fuse("accum", tf32=True)
    assert "wgmma" in str(fused.explain(a, b))
    exact = a.double() @ b.double()
    assert (fused(a, b) - exact).norm() / exact.norm() < 3.2e-4  # truncation gives over twice as much


@pytest.mark.parametrize("k", [5, 1000, 40000])
def test_float32_is_summed_as_float64_and_rounded_once(hopper, k):
    a, b = hopper.put(*hopper.operands(130, 200, k, dtype=torch.float32))
    a[3, 2], a[5, 0], a[7] = torch.inf, torch.nan, a[7] * 1e-40
    found, exact = hopper.fuse("accum")(a, b), a.double() @ b.double()
    torch.testing.assert_close(found, exact.float(), rtol=1.2e-7, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("schedule", ["48x64s-swapped-split4/64", "128x128c-2x1-split2/64", "64x128s/64"])
def test_a_schedules_kernel_does_not_depend_on_rows_or_k(schedule):
    fused = postlude.fuse("accum", target="sm90")._with_switches(schedule=schedule)
    sources = set()
    for m, k in [(2, 64), (64, 4096), (700, 200), (20000, 1024)]:
        a, weight = torch.empty(m, k, dtype=torch.bfloat16), torch.empty(1024, k, dtype=torch.bfloat16)
        (launch,) = fused._request(a, weight.T).launches()
        assert f"schedule {schedule}," in launch.description
        sources.add(launch.source)
    assert len(sources) == 1
