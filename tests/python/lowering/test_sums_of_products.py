"""Products that are added up share one accumulator. Small integers make every sum exact."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

from exports import Export
from helpers import Target, assert_same
from lowering.test_gathered_rows import small


def check(target, function, *inputs, fused=None):
    """Returns the report."""
    fused, placed = fused or target.jit(function), target.put(*inputs)
    found = fused(*placed)
    assert_same(found, function(*(x.double() for x in inputs)).to(found.dtype))
    return str(fused.explain(*placed))


def products_in(report):
    return len(re.findall(r"kernel \d+: product", report))


def lora_inputs(dtype, m=70, n=136, k=72, rank=8):
    return [small(*shape, dtype=dtype) for shape in ((m, k), (n, k), (rank, k), (n, rank), (n,))]


def lora(x, w, down, up, bias):
    return F.linear(x, w, bias) + F.linear(F.linear(x, down), up) * 2


ADAPTERS = {
    "peft": lora,
    "batched": lambda x, w, down, up, bias: lora(x.view(2, 35, 72), w, down, up, bias).relu(),
    "adapter first": lambda x, w, down, up, bias: 0.5 * (x @ down.T @ up.T + bias) + x @ w.T,
    "subtracted": lambda x, w, down, up, bias: bias - x @ down.T @ up.T * bias[0] + x @ w.T,
    "addmm": lambda x, w, down, up, bias: torch.addmm(x @ w.T, x @ down.T, up.T, alpha=-2),
    "halves": lambda *inputs: torch.sub(*lora(*inputs).chunk(2, -1)),
    "another order": lambda x, w, down, up, bias: x @ w.T + x @ down.T @ up.view(8, 136),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_stores_only_its_own_rows(target, name):
    report = check(target, ADAPTERS[name], *lora_inputs(target.dtype))
    assert products_in(report) == 2 and not re.search(r"stored: .*70, 136\)", report), report


def input_gradient(dq, dk, dv, q, k, v):
    return dk @ k + dq @ q + dv @ v


@pytest.mark.parametrize("layout", ["NK", "KN"])
def test_sizes_that_change(target, layout):
    fused = target.jit(input_gradient)
    for m, n, ks in ((531, 520, (1032, 200, 264)), (3, 136, (200, 72, 8)), (131, 35, (77, 77, 5))):
        lefts = [small(m, k, dtype=target.dtype) for k in ks]
        rights = [small(n, k, dtype=target.dtype).T if layout == "NK" else small(k, n, dtype=target.dtype) for k in ks]
        for _ in range(2):  # what a thread packed for the last call is stale
            rights[1].neg_()
            assert products_in(check(target, input_gradient, *lefts, *rights, fused=fused)) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_deep_products_of_transposed_operands(target, dtype):
    def gradient(g, x, h, y):
        return g.T @ x + h.T @ y

    inputs = [small(rows, 24, dtype=dtype) for rows in (9000, 9000, 300, 300)]
    assert products_in(check(target, gradient, *inputs)) == 1


def test_two_sums_of_the_same_rows_are_siblings(target):
    def cell(x, h, wi, ui, wg, ug):
        return (x @ wi.T + h @ ui.T).clamp(0, 1) * (x @ wg.T + h @ ug.T)

    shapes = (40, 72), (40, 48), *[(48, 72), (48, 48)] * 2
    assert products_in(check(target, cell, *(small(*shape, dtype=target.dtype) for shape in shapes))) == 1


def test_a_written_concatenation_is_not_stored(target):
    def function(x, h, w, u):
        return torch.cat([h, x], -1) @ torch.cat([u, w], -1).T

    shapes = (40, 72), (40, 48), (56, 72), (56, 48)
    inputs = [small(*shape, dtype=target.dtype) for shape in shapes]
    check(target, function, *inputs)
    assert "stored" not in check(target, lambda x, h, w, u: torch.cat([h, x], -1) @ torch.cat([u.T, w.T]), *inputs)


APART = {
    "orders differ": (lambda x, y, w, v: x @ w + y @ v.T, "their operands lie differently"),
    "columns alternate": (lambda x, y, w, v: (z := x @ w + y @ v)[:, ::2] * z[:, 1::2], "added to another"),
}


@pytest.mark.parametrize("name", APART)
def test_the_report_names_a_product_that_is_stored(target, name):
    function, words = APART[name]
    assert words in check(target, function, *(small(rows, 64, dtype=target.dtype) for rows in (40, 40, 64, 64)))


def test_a_factor_never_overflows_float16(target):
    x, w, down, up, bias = lora_inputs(torch.float16)
    x[0], down[0] = 1, 512
    up[:, 0] = 2.0**-10
    check(target, lora, x, w, down * (torch.arange(8) == 0)[:, None], up, bias * 0)


def test_a_result_may_overwrite_an_addend(target):
    def function(x, y, w, v):
        return x @ w + y @ v

    inputs = [small(*shape, dtype=target.dtype) for shape in ((300, 600), (300, 520), (600, 520), (520, 520))]
    expected, placed = function(*(x.double() for x in inputs)), target.put(*inputs)
    target.jit(lambda x, y, w, v: y.copy_(function(x, y, w, v)))(*placed)
    assert_same(placed[1], expected.to(target.dtype))


def test_a_sum_that_stays_apart_is_written_to_a_cache(target):
    def write(cache, slots, x, y, w, v):
        cache[slots] = (x @ w + y @ v.T) + x @ v
        return cache

    slots, inputs = torch.randperm(50)[:40], [small(rows, 64, dtype=target.dtype) for rows in (50, 40, 40, 64, 64)]
    found = target.jit(write)(*target.put(inputs[0].clone(), slots, *inputs[1:]))
    assert_same(found, write(inputs[0], slots, *inputs[1:]))


def test_gradients(target):
    inputs = lora_inputs(torch.float32)
    seed = small(70, 136, dtype=torch.float32)
    plain, placed = ([x.clone().requires_grad_() for x in each] for each in (inputs, target.put(*inputs)))
    found = torch.autograd.grad(target.jit(lora)(*placed), placed, *target.put(seed))
    for x, y in zip(found, torch.autograd.grad(lora(*plain), plain, seed), strict=True):
        assert_same(x, y)


def test_a_native_export_at_any_m():
    export = Export(Target("cpu").jit(lora).explain(*lora_inputs(torch.float32)))
    for m in (1, 5, 70, 700):
        inputs, found = lora_inputs(torch.float32, m), torch.empty(m, 136)
        export(*inputs, found)
        assert_same(found, lora(*inputs))


def test_each_schedule_of_a_gpu(gpu):
    inputs = [small(*shape, dtype=gpu.dtype) for k in (1032, 72, 200) for shape in ((300, k), (264, k))]

    def function(*inputs):
        return sum(a @ b.T for a, b in zip(inputs[::2], inputs[1::2], strict=True))

    fused = gpu.jit(function)
    (launch,) = fused._request(*gpu.put(*inputs)).launches()
    kinds = {re.sub(r"\d+x\d+(?=[a-z])|(?<=split|pread)\d+|/\d+", "", name): name for name in launch.schedules[::-1]}
    for name in kinds.values():
        check(gpu, function, *inputs, fused=fused._with_switches(schedule=name))


def random_sum(rng, depth):
    """The text of an expression over (12, 16) activations and (16, 16) weights."""
    if depth == 0:
        x, w = f"x[{rng.randrange(3)}]", f"w[{rng.randrange(4)}]"
        return rng.choice(
            [f"{x} @ {w}", f"{x} @ {w}.T", f"({x} @ w[0]).sign() @ {w}", f"F.linear({x}, {w}, w[1, 0])", x]
        )
    left, right = (random_sum(rng, rng.randrange(depth)) for _ in range(2))
    form = rng.choice(["{} + {}", "{} - {}", "{} + ({}) * 2", "({}) * w[2, 0, 0] - ({})", "({} + {}) * -2"])
    return f"({form.format(left, right)}){rng.choice(['', '', '.flatten().view(12, 16)', '.relu()'])}"


@pytest.mark.parametrize("seed", range(2))
def test_random_sums(target, seed):
    rng = random.Random(seed)
    function = eval(f"lambda x, w: {random_sum(rng, 4)} + {random_sum(rng, 2)}")
    check(target, function, small(3, 12, 16, dtype=torch.float32), small(4, 16, 16, dtype=torch.float32))
