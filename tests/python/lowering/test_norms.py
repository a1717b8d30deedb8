"""Norms and pointwise work before a product, and reductions of its operands."""

import re

import pytest
import torch
import torch.nn.functional as F

import layers
import postlude
from exports import Export
from helpers import Target, assert_same, integers, random_bytes
from peers import as_tuple, check_accuracy


def widened(x):
    return x.double() if x.is_floating_point() else x


def check(target, function, *inputs, **switches):
    """Holds the target to the accuracy promise, and returns the report."""
    fused, placed = target.jit(function)._with_switches(**switches), target.put(*inputs)
    found = as_tuple(fused(*placed))
    check_accuracy(found, as_tuple(function(*placed)), as_tuple(function(*map(widened, placed))))
    for again, first in zip(as_tuple(fused(*placed)), found, strict=True):
        assert_same(again, first)
    return fused.explain(*placed)


def planned(function, *shapes, dtype=torch.bfloat16, target="sm90"):
    return postlude.jit(function, target=target).explain(*(torch.empty(x, dtype=dtype, device="meta") for x in shapes))


def weight(target, n, k, dtype=None):
    return target.normal(n, k, dtype=dtype) * k**-0.5


def llama_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


RMS_NORMS = {
    "rms_norm": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    "llama": llama_norm,
    "divided": lambda x, gain: x / (x * x).mean(-1, keepdim=True).sqrt() * (1 + gain),
    "gain first": lambda x, gain: x * gain * (x.square().sum(-1, keepdim=True) + 1).rsqrt(),
    "normalize": lambda x, gain: F.normalize(x, dim=-1) * gain,
}
OPERANDS = RMS_NORMS | {
    "layer_norm": lambda x, gain: F.layer_norm(x, gain.shape, gain, gain.flip(0)),
    "softmax": lambda x, gain: (x * gain).softmax(-1),
    "heads": lambda x, gain: F.rms_norm(x.unflatten(-1, (-1, 8)), (8,), eps=1e-6).flatten(-2) * gain,
    "pointwise": lambda x, gain: F.silu(x) * gain,
}


def before(name):
    return lambda x, gain, w: F.linear(OPERANDS[name](x, gain), w)


def between(name):
    def layer(x, first, gain, second):
        hidden = x + F.linear(x, first)
        return F.linear(OPERANDS[name](hidden, gain), second).relu(), hidden

    return layer


@pytest.mark.parametrize("target", ["sm90", "sm80"])
@pytest.mark.parametrize("name", OPERANDS)
def test_few_rows_take_one_kernel_and_many_two(name, target):
    counts = [planned(before(name), (m, 1024), (1024,), (4096, 1024), target=target).kernels for m in (1, 8, 8192)]
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("name", OPERANDS)
def test_a_new_size_needs_no_new_trace(name, traces):
    fused = postlude.jit(before(name), target="reference")
    for m in (5, 6):
        inputs = torch.randn(m, 16), torch.randn(16), torch.randn(8, 16)
        torch.testing.assert_close(fused(*inputs), before(name)(*inputs))
    assert len(traces) == 1


def test_few_rows_take_one_kernel_on_the_cpu_and_in_its_export():
    cpu = Target("cpu")
    weights = cpu.normal(72), weight(cpu, 40, 72)
    assert check(cpu, before("layer_norm"), cpu.normal(3, 72), *weights).kernels == 1
    export = Export(cpu.jit(before("rms_norm")).explain(cpu.normal(3, 72), *weights))
    for m in (1, 3, 2000):
        x, found = cpu.normal(m, 72), torch.empty(m, 40)
        export(x, *weights, found)
        torch.testing.assert_close(found, before("rms_norm")(x, *weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", RMS_NORMS)
def test_a_norm_between_products_takes_no_kernel(name, dtype):
    assert planned(between(name), (2, 4096, 2048), (2048, 2048), (2048,), (4096, 2048), dtype=dtype).kernels == 2


def test_a_norm_that_no_tile_holds_is_a_split_only_if_it_takes_a_kernel():
    few, many = (
        planned(between("llama"), (m, 1024), (1024, 1024), (1024,), (4096, 1024), target="sm80") for m in (4, 4096)
    )
    assert (few.kernels, many.kernels) == (2, 3)
    assert "split:" not in str(few) and "a prologue finishes" in str(few) and "split:" in str(many)


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize(("m", "k"), [(1, 4096), (13, 1096), (70, 72), (1000, 2880)])
def test_work_before_a_product(gpu, name, m, k):
    check(gpu, before(name), gpu.normal(m, k), gpu.normal(k), weight(gpu, 4104, k))


@pytest.mark.parametrize("name", ["llama", "divided", "layer_norm"])
def test_a_norm_between_products(target, name):
    for m in (3, 700) if target.device == "cuda" else (40,):
        inputs = target.normal(2, m, 600), weight(target, 600, 600), target.normal(600), weight(target, 1096, 600)
        check(target, between(name), *inputs)


def test_float16_near_overflow(target):
    x, gain = (target.normal(9, 600).clamp(-2, 2) * 25000).half(), torch.full((600,), 8.0).half()
    first, second = (weight(target, n, 600, torch.float16) for n in (600, 264))
    check(target, before("rms_norm"), x, gain, second)
    check(target, between("rms_norm"), x, first / 64, gain, second)


@pytest.mark.parametrize(
    ("norm", "x"),
    [
        (lambda x: F.rms_norm(x, (8,)).float(), torch.full((2, 8), 1e60, dtype=torch.float64)),
        (lambda x: F.normalize(x, dim=-1, eps=1e-40), torch.zeros(2, 8)),
    ],
    ids=["rows beyond float32", "a subnormal divisor"],
)
def test_a_factor_at_the_ends_of_the_range(norm, x):
    def layer(x, first, second):
        return norm(x @ first) @ second

    inputs = x, torch.eye(8, dtype=x.dtype), torch.eye(8)
    torch.testing.assert_close(postlude.jit(layer)(*inputs), layer(*inputs))


@pytest.mark.parametrize(("rows", "weights"), [(1e17, 1e23), (1e-17, 1e-28)])
def test_rows_are_normalised_before_they_meet_extreme_weights(target, rows, weights):
    x, first, second = target.normal(9, 600) * rows, weight(target, 600, 600), weight(target, 264, 600) * weights
    check(target, between("divided"), x, first, target.normal(600), second)


def test_a_large_mean(target):
    x, gain = target.normal(9, 600) + (30 if target.device == "cuda" else 3000), target.normal(600)
    check(target, before("layer_norm"), x, gain, weight(target, 264, 600))
    check(target, between("layer_norm"), x, weight(target, 600, 600) / 1024, gain, weight(target, 264, 600))


def test_gradients_through_a_norm_between_products(target):
    inputs = target.normal(40, 520), weight(target, 520, 520), target.normal(520), weight(target, 72, 520)

    def layer(x, first, gain, second):
        return F.linear(llama_norm(F.linear(x, first), gain), second)

    def gradients(function, values):
        leaves = [x.clone().requires_grad_() for x in target.put(*values)]
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    exact = gradients(layer, map(widened, inputs))
    check_accuracy(gradients(target.jit(layer), inputs), gradients(layer, inputs), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_rows_at_odd_lengths_and_offsets(gpu, dtype):
    x, gain = gpu.normal(5, 1004, dtype=dtype)[:, 1:1002], gpu.normal(1001, dtype=dtype)
    assert check(gpu, before("layer_norm"), x, gain, weight(gpu, 2048, 1004, dtype)[:, :1001]).kernels <= 2


@pytest.mark.parametrize("m", [1, 9, 16])
def test_a_prologue_before_a_decoded_weight(gpu, m):
    def layer(x, gain, packed, scales):
        return layers.int4_swiglu(llama_norm(x, gain), packed, scales)

    inputs = gpu.normal(m, 1024), gpu.normal(1024), random_bytes(16384, 128, dtype=torch.int32), gpu.normal(16384, 8)
    assert check(gpu, layer, *inputs).kernels == 1


def test_a_prologue_under_every_schedule_and_without_waiting(gpu):
    inputs = gpu.normal(12, 2048), gpu.normal(2048), weight(gpu, 4096, 2048)
    (launch,) = gpu.jit(before("llama"))._request(*gpu.put(*inputs)).launches()
    kinds = {re.sub(r"^\d+x\d+|\d*/\d+$", "", name): name for name in reversed(launch.schedules)}
    for schedule in kinds.values():
        check(gpu, before("llama"), *inputs, schedule=schedule)
    assert "prologue" in str(check(gpu, before("llama"), *inputs, disabled_intrinsics=["prologue.wait"]))


@pytest.mark.parametrize("disabled", [[], ["prologue.wait"]])
def test_each_call_waits_for_its_own_prologue(gpu, disabled):
    def layer(x, w):
        return (x - x.amax(-1, keepdim=True)) @ w.T

    fused = gpu.jit(layer)._with_switches(disabled_intrinsics=disabled)
    xs, w = gpu.put(integers(200, 16, 1024, dtype=gpu.dtype), integers(4096, 1024, dtype=gpu.dtype, bound=1))
    found = torch.stack([fused(x[: 2 + call % 15], w)[:2] for call, x in enumerate(xs)])
    assert_same(found, layer(xs[:, :2].double(), w.double()).to(gpu.dtype))


def test_a_product_that_overwrites_what_was_normalised(target):
    def layer(x, w):
        x += (x - x.amax(-1, keepdim=True).flip(0)) @ w

    x, w = target.put(integers(6, 264, dtype=target.dtype), integers(264, 264, dtype=target.dtype, bound=1))
    expected = x.double()
    layer(expected, w.double())
    target.jit(layer)(x, w)
    assert_same(x, expected.to(x.dtype))


def test_a_row_of_another_rows_statistics(gpu):
    def layer(x, w):
        return (x - x.amax(-1, keepdim=True).flip(0) + x.amin(-1)) @ w

    x, w = integers(64, 64, dtype=gpu.dtype, bound=9), integers(64, 72, dtype=gpu.dtype, bound=1)
    assert_same(gpu.jit(layer)(*gpu.put(x, w)), layer(x.double(), w.double()).to(gpu.dtype))


OPERAND_REDUCTIONS = {
    "bias": layers.weight_gradient,
    "bias of b": lambda grad, x: (x.T @ grad, grad.sum(0, dtype=torch.float32) / 4),
    "along rows of a": lambda grad, x: (grad.T.contiguous() @ x, (grad * grad).sum(0)),
    "peak": lambda grad, x: ((grad.T @ x).relu(), (x.abs() - 9).amax(0)),
}


@pytest.mark.parametrize("name", OPERAND_REDUCTIONS)
def test_a_reduction_of_an_operand_is_planned_in_the_mainloop(name):
    report = planned(OPERAND_REDUCTIONS[name], (32768, 768), (32768, 1024))
    assert report.kernels == 2 and "reducing an operand" in str(report)


@pytest.mark.parametrize("name", OPERAND_REDUCTIONS)
@pytest.mark.parametrize("k_major", [False, True])
def test_a_reduction_of_an_operand(gpu, name, k_major):
    function = OPERAND_REDUCTIONS[name]
    for k, m, n in ((8200, 328, 776), (72, 2056, 3000)):
        inputs = [integers(k, count, dtype=gpu.dtype) for count in (m, n)]
        inputs = gpu.put(*(x.T.contiguous().T if k_major else x for x in inputs))
        for found, expected in zip(gpu.jit(function)(*inputs), function(*map(widened, inputs)), strict=True):
            assert_same(found, expected.to(found.dtype))


@pytest.mark.parametrize("name", ["bias", "bias of b"])
def test_a_reduction_of_an_operand_under_every_schedule(gpu, name):
    function = OPERAND_REDUCTIONS[name]
    inputs = gpu.put(integers(4100, 328, dtype=gpu.dtype), integers(4100, 328, dtype=gpu.dtype))
    expected = function(*map(widened, inputs))
    schedules = gpu.jit(function)._request(*inputs).launches()[0].schedules
    for schedule in {re.sub(r"^\d+x\d+|\d*/\d+$", "", each): each for each in reversed(schedules)}.values():
        for found, truth in zip(gpu.jit(function)._with_switches(schedule=schedule)(*inputs), expected, strict=True):
            assert_same(found, truth.to(found.dtype))
