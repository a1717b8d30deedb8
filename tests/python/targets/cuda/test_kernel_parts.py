"""One small, ragged case for each part of the GPU's kernels. This is the file to run under compute-sanitizer.

The expected values are computed on the CPU, so the only kernels that run are Postlude's.
"""

import dataclasses
import functools
import re
from collections.abc import Callable

import pytest
import torch

import postlude
from helpers import Target, assert_same, integers, random_bytes, stable_top_k
from layers import awq_residual
from lowering.test_decoding import block_scaled, powers_of_two, widened
from peers import as_tuple
from postlude import formats

HALF = torch.bfloat16
ENDS = torch.tensor([0, 5, 70, 70, 331], dtype=torch.int32)  # of 340 rows, so the last nine have no group


def halves(*shapes):
    return [integers(*shape, dtype=HALF) for shape in shapes]


def product(x, w):
    return (x @ w.T).float()


def staged(m, n, k, dtype=HALF, transposed=False):
    """Has a row vector, a staged argument, a staged result, and reductions along both axes."""

    def function(x, w, bias, residual):
        y = x @ w.T + bias + residual
        return y, y.float().sum(0), y.amax(1)

    x, w = (integers(k, lines, dtype=dtype).T if transposed else integers(lines, k, dtype=dtype) for lines in (m, n))
    return function, x, w, integers(n, dtype=dtype), integers(m, n, dtype=dtype)


def int8():
    return lambda x, w: torch._int_mm(x, w.T), *(integers(lines, 1168, dtype=torch.int8) for lines in (70, 136))


def scaled_by_blocks():
    x, w = (integers(lines, 1168, dtype=torch.float8_e4m3fn) for lines in (70, 136))
    return block_scaled, x, powers_of_two(70, 10, dtype=torch.float32), w, powers_of_two(2, 10, dtype=torch.float32)


def two_accumulators():
    return lambda x, w, y, v: torch.maximum(x @ w.T, y @ v.T), *halves((70, 328), (136, 328), (70, 200), (136, 200))


def wide_rows(m):
    def function(x, w):
        return product(x, w) - product(x, w).amax(1, keepdim=True)

    return function, *halves((m, 264), (520, 264))


def operand_reduction():
    return lambda grad, x: (product(grad.T, x.T), grad.float().sum(0)), *halves((1096, 136), (1096, 200))


def ranges():
    def function(x, w, residual):
        q, k, v = (x @ w.T).split([136, 72, 72], 1)
        return q + residual, k.relu(), v.amax(1)

    return function, *halves((70, 72), (280, 72), (70, 136))


def gathered_rows():
    return (
        lambda x, index, w: product(x[index], w),
        *halves((50, 1096)),
        torch.randint(50, (150,)),
        *halves((136, 1096)),
    )


def experts(n=136, k=328, ends=ENDS):
    def function(x, index, w, ends):
        return (x[index] @ postlude.grouped(w.mT, ends)).float()

    return function, *halves((50, k)), torch.randint(50, (int(ends[-1]) + 9,)), *halves((len(ends), n, k)), ends


def large_experts():
    """Its tiles are so many that each block goes round the queue that announces them."""
    return experts(32776, 72, ends=ENDS[1:2].clone())


def groups_of_k():
    def function(grad, x, index, ends):
        if grad.dtype == HALF:
            return torch._grouped_mm(grad.T, x[index], offs=ends).float()
        # PyTorch's own takes no float64.
        spans = map(slice, [0, *ends.tolist()], ends.tolist())
        return torch.stack([grad[span].T @ x[index][span] for span in spans])

    return function, *halves((340, 136), (50, 200)), torch.randint(50, (340,)), ENDS


def int4_weight(n, k):
    return random_bytes(n, k // 8, dtype=torch.int32), powers_of_two(n, k // 128, dtype=HALF)


def int4(m, k=2176):
    return lambda x, *weight: product(x, formats.int4(*weight)), *halves((m, k)), *int4_weight(136, k)


def int4_experts():
    def function(x, index, ends, *weight):
        return (x[index] @ postlude.grouped(formats.int4(*weight).unflatten(0, (len(ends), -1)).mT, ends)).float()

    return function, *halves((50, 384)), torch.randint(50, (340,)), ENDS, *int4_weight(len(ENDS) * 136, 384)


def awq():
    packed, zeros = (random_bytes(lines, 36, dtype=torch.int32) for lines in (640, 5))
    return awq_residual, *halves((40, 640)), packed, zeros, powers_of_two(5, 288, dtype=HALF), *halves((40, 288))


def table(m):
    def function(x, packed, peaks, values):
        return product(x, formats.nf4(packed, peaks, values, (136, 640), dtype=x.dtype))

    peaks = powers_of_two(136 * 10, dtype=torch.float32)
    return function, *halves((m, 640)), random_bytes(136 * 320), peaks, torch.randperm(16).float() - 8


def prologue_of_a():
    return lambda x, w: product(x - x.amax(1, keepdim=True), w), *halves((5, 1096), (264, 1096))


def prologue_of_epilogue():
    return lambda x, w: product(x, w) * x.amax(1, keepdim=True), *halves((5, 1096), (264, 1096))


def top_k(n, k):
    def function(x, w):
        y = product(x, w)
        return stable_top_k(y, k) if x.dtype == torch.float64 else tuple(y.topk(k))

    return function, *halves((21, 72), (n, 72))


def rows():
    return lambda x, w: product(x - x.amax(1, keepdim=True), w), *halves((37, 1096), (24, 1096))


def loops():
    return lambda x, y: (x.T + 1, y.float().sum(0), y.float().sum()), *halves((37, 45), (1100, 21))


def scatter(points):
    def function(x, index):
        return x.new_zeros(300, 8).index_add(0, index, x)

    return function, integers(points, 8), torch.randint(300, (points,))


def assignment():
    def function(x, index):
        return x.new_zeros(4500, 3).index_copy(0, index, x)

    return function, integers(4400, 3), torch.randperm(4500)[:4400]


@dataclasses.dataclass(frozen=True)
class Case:
    target: str
    name: str
    make: Callable  # gives the function, and then its inputs
    schedule: str = ""
    shows: str = ""  # a pattern in the source, since a kernel may have a part's header and not use the part
    disabled: tuple = ()
    tf32: bool = False

    def fused(self, function):
        fused = postlude.jit(function, target=self.target, tf32=self.tf32)
        return fused._with_switches(schedule=self.schedule, disabled_intrinsics=list(self.disabled))

    def checked_source(self, function, *inputs):
        launches = self.fused(function)._request(*inputs).launches()
        source = "".join(launch.source for launch in launches)
        assert any(self.schedule in launch.description for launch in launches), self
        assert re.search(self.shows, source), self
        return source


sm90, sm80 = (functools.partial(Case, target) for target in ("sm90", "sm80"))
GATHERS = "kGatherWarps = [1-9]"
DYNAMIC = "kDynamicScheduler = true"
WRITES_A = "kPrologueWritesA = true"

# K is mostly long enough to go round the ring of stages. Shapes of a thousand rows give a block several tiles.
CASES = [
    sm90("cooperative", lambda: staged(136, 264, 1096, transposed=True), "128x128c/64"),
    sm90("three-warpgroups", lambda: staged(200, 264, 712), "192x64c-1x2/32"),
    sm90("ping-pong", lambda: staged(1100, 520, 72), "64x32p/16"),
    sm90("ping-pong-multicast", lambda: staged(1100, 520, 72), "64x32p-2x1/32"),
    sm90("few-rows", lambda: staged(9, 264, 2120), "16x32s/32"),
    sm90("swapped", lambda: staged(150, 264, 712), "144x128c-2x1-swapped/32"),
    sm90("split-in-cluster", lambda: staged(129, 264, 1096), "128x64c-split3/32"),
    sm90("split-last-wave", lambda: staged(1100, 264, 264), "128x16c-2x1-split2/16"),
    sm90("split-swapped", lambda: staged(9, 264, 1096), "16x64s-swapped-split4/32"),
    sm90("split-in-memory", lambda: staged(129, 264, 1096), "128x64c-spread3/32"),
    sm90("tf32", lambda: staged(70, 264, 328, torch.float32), shows="tf32.tf32 ", tf32=True),
    sm90("int8", int8, shows="s8.s8 "),
    sm90("fp8-blocks", scaled_by_blocks, "128x128c/32", "kScalesRows = true"),
    sm90("widened-float32", lambda: staged(70, 120, 200, torch.float32), shows="kWidens = true"),
    sm90("two-accumulators", two_accumulators, "128x64c/32", "kAccumulators = 2"),
    sm90("across-blocks", lambda: wide_rows(136), "64x128p/32", "publish_partial<V"),
    sm90("operand-reduction", operand_reduction, "128x64c/32", "kReducesOperand = true"),
    sm90("ranges", ranges, "64x96p/32", "struct Range2"),
    sm90("gather", gathered_rows, "128x64c-2x1/32", GATHERS),
    sm90("experts", experts, "64x64p-2x1/32", GATHERS),
    sm90("experts-swapped", experts, "16x64s-swapped/64", GATHERS),
    sm90("dynamic", large_experts, "64x64p/64", DYNAMIC),
    sm90("dynamic-multicast", large_experts, "128x64c-2x1/64", DYNAMIC),
    sm90("groups-of-k", groups_of_k, "64x32p/32", "GatheredAlongK<index_of_b>"),
    sm90("decode-mma-sync", lambda: int4(5), "8x64s-w4k256b2/32", "kMultipliesSync = true"),
    sm90("decode-wgmma", awq, "32x64s-w4k128b2/32", "kMultipliesSync = false"),
    sm90("decode-split", lambda: int4(5), "8x64s-w4k256b2-spread2/32", "kDecodes = true"),
    sm90("decode-table", lambda: table(40), "32x64s-w4k128b2-split2/32", "kLooksUp = true"),
    sm90("decode-experts", int4_experts, "32x64s-w4k128b2/32", "kDecodes = true"),
    sm90("prologue-of-a", prologue_of_a, "16x16s-split2/16", WRITES_A),
    sm90("prologue-without-waiting", prologue_of_a, "64x64p-1x2/32", WRITES_A, disabled=("prologue.wait",)),
    sm90("prologue-of-epilogue", prologue_of_epilogue, "16x64s-swapped/32", "kHasPrologue = true"),
    sm90("top-k-in-tile", lambda: top_k(72, 3), shows=r"list_rows<Descending"),
    sm90("top-k-of-tiles", lambda: top_k(520, 40), shows=r"store_first_in_tile<Descending"),
    sm90("top-k-table", lambda: top_k(2056, 5), shows=r"offer_to_tables<Descending"),
    sm90("rows", rows, shows=r"run_rows<false>\(p, blockIdx"),
    sm90("loops", loops, shows=r"team\.reduce"),
    sm90("sort-in-block", lambda: scatter(700), shows=r"Sort\{"),
    sm90("sort-in-grid", lambda: scatter(4500), shows=r"Sort\{"),
    sm90("last-writers", assignment, shows=r"find_last_writers\(p"),
    sm80("mma-sync", lambda: staged(136, 264, 328, transposed=True), "128x128w/32"),
    sm80("two-tiles", lambda: staged(300, 264, 328), "256x2x64w/32"),
    sm80("plain-loads", lambda: staged(70, 263, 328), shows=r"copy_elements<\d", disabled=("cp.async",)),
    sm80("fma", lambda: staged(70, 264, 201, torch.float32), shows="kWidens = false"),
    sm80("float64", lambda: staged(70, 136, 101, torch.float64), shows="Operand = f64"),
    sm80("tf32", lambda: staged(70, 264, 200, torch.float32), shows="kTf32 = true", tf32=True),
    sm80("int8", int8, shows="Operand = i8"),
    sm80("two-accumulators", two_accumulators, shows="kAccumulators = 2"),
    sm80("operand-reduction", operand_reduction, shows="kReducesOperand = true"),
    sm80("ranges", ranges, shows="struct Range2"),
    sm80("experts", experts, shows=GATHERS),
    sm80("groups-of-k", groups_of_k, shows="GatheredAlongK<index_of_b>"),
    sm80("decode", awq, shows="kDecodes = true"),
    sm80("decode-table", lambda: table(5), shows="kLooksUp = true"),
    sm80("decode-experts", int4_experts, shows="kDecodes = true"),
    sm80("prologue-of-a", prologue_of_a, shows=WRITES_A),
    sm80("top-k-table", lambda: top_k(2056, 5), shows=r"offer_to_tables<Descending"),
]


def cases_of(target):
    return pytest.mark.parametrize("case", [pytest.param(x, id=x.name) for x in CASES if x.target == target])


def check(case):
    function, *inputs = case.make()
    placed = Target(case.target).put(*inputs)
    case.checked_source(function, *placed)
    results = as_tuple(case.fused(function)(*placed))
    for found, expected in zip(results, as_tuple(function(*widened(inputs))), strict=True):
        assert_same(found.cpu(), expected.to(found.dtype))


@cases_of("sm90")
@pytest.mark.usefixtures("hopper")
def test_a_part_of_hoppers_kernels(case):
    check(case)


@cases_of("sm80")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_part_of_every_gpus_kernels(case):
    check(case)


def test_the_cases_have_every_kernel_header(pytestconfig):
    sources = [case.checked_source(*case.make()) for case in CASES]
    folder = pytestconfig.rootpath / "src/targets/cuda/kernel"
    # A source has the text of its headers in place of their directives.
    texts = {path: re.split(r"(?m)^#(?:include|pragma once).*\n", path.read_text())[-1] for path in folder.rglob("*.*")}
    missing = [path.name for path, text in texts.items() if not any(text in source for source in sources)]
    # The runtime adds that kernel to any plan whose blocks share a counter or a buffer, such as the dynamic cases'.
    assert missing == ["fill.cuh"]
