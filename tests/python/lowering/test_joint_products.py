"""Different products that meet in an element are one kernel's accumulators. Small integers make every sum exact."""

import re

import pytest
import torch
import torch.nn.functional as F

import layers
import postlude
from exports import Export
from helpers import Target, assert_same
from lowering.test_gathered_rows import small
from lowering.test_softmax_sums import WIDE, special_rows
from lowering.test_sums_of_products import check, products_in
from peers import check_accuracy


def two_layers(dtype, m=70, n=136, ks=(72, 200), batch=()):
    return [small(*shape, dtype=dtype) for k in ks for shape in ((*batch, m, k), (n, k))]


def greater(x, w, y, v):
    return torch.maximum(F.linear(x, w), F.linear(y, v) * 2)


def halves(x, w, y, v):
    (a, b), (c, d) = (x @ w.T).chunk(2, -1), (y @ v.T).chunk(2, -1)
    return a.maximum(d) - b.minimum(c)


JOINED = {
    "pointwise": greater,
    "reduced": lambda x, w, y, v: ((x @ w.T).float() - (y @ v.T).float()).square().sum(-1),
    "used again": lambda *inputs: (z := greater(*(x[:64] for x in inputs))) - z.amax(-1, keepdim=True),
    "batched": lambda x, w, y, v: greater(x.view(2, 35, 72), w, y.view(2, 35, 200), v),
    "one b for each batch": lambda x, w, y, v: (x.view(2, 35, 72) @ w.view(2, 68, 72).mT).maximum(
        y.view(2, 35, 200) @ v.view(2, 68, 200).mT
    ),
    "other rows": lambda x, w, y, v: (x @ w.T)[1:].maximum((y @ v.T)[:-1]),
    "halves": halves,
    "with a sum": lambda x, w, y, v: (x @ w.T + y[:, :8] @ v[:, :8].T).maximum(y @ v.T + x[:, :16] @ w[:, :16].T),
    "added and used again": lambda x, w, y, v: ((z := x @ w.T) + y @ v.T * w[:, 0]).maximum(z),
    "three": lambda x, w, y, v: greater(x, w, y, v).minimum(y[:, 8:] @ v[:, :-8].T),
}


ON_THE_CPU = ["halves", "with a sum"]


@pytest.mark.parametrize("name", JOINED)
def test_neither_is_stored(target, name):
    if target.name == "cpu" and name not in ON_THE_CPU:
        pytest.skip("takes long to compile, and adds little on this target")
    report = check(target, JOINED[name], *two_layers(target.dtype))
    assert products_in(report) == 1 and "stored" not in report, report


def test_sizes_that_change(target):
    fused = target.jit(greater)
    for m, n, ks in ((531, 520, (200, 1032)), (131, 35, (77, 5)), (2, 3, (9000, 200))):
        x, w, y, v = two_layers(target.dtype, m, n, ks)
        w, v = (each.T.contiguous().T if m == 531 else each for each in (w, v))
        for _ in range(2):  # what a thread packed for the last call is stale
            w.neg_(), v.neg_()
            assert products_in(check(target, greater, x, w, y, v, fused=fused)) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int8], ids=str)
def test_other_dtypes(gpu, dtype):
    inputs = two_layers(dtype, ks=(80, 208))
    fused = gpu.jit("maximum(x @ w, y @ v)")
    x, w, y, v = gpu.put(*inputs)
    found = fused(x=x, w=w.T, y=y, v=v.T)
    x, w, y, v = (each.double() for each in inputs)
    assert_same(found, (x @ w.T).maximum(y @ v.T).to(found.dtype))


@pytest.mark.parametrize("share", range(3))
@pytest.mark.parametrize("m", [20, 300])
def test_each_schedule_of_a_gpu(gpu, m, share):
    inputs = two_layers(gpu.dtype, m, 264, (328, 1032))
    fused = gpu.jit(greater)
    (launch,) = fused._request(*gpu.put(*inputs)).launches()
    kinds = {re.sub(r"\d+x\d+(?=[a-z])|(?<=split|pread)\d+|/\d+", "", name): name for name in launch.schedules[::-1]}
    for name in list(kinds.values())[share::3]:
        check(gpu, greater, *inputs, fused=fused._with_switches(schedule=name))


def test_a_sibling_that_meets_nothing_has_a_kernel_of_its_own(gpu):
    def function(x, w, y, v):
        return torch.cat([greater(x, w, y, v), x @ w[:40].T], -1)

    report = check(gpu, function, *two_layers(gpu.dtype))
    assert products_in(report) == 2 and "stored" not in report, report


APART = {
    "computed from the other": lambda x, w, y, v: (z := x @ w).maximum(z.relu() @ v),
    "different dtypes": lambda x, w, y, v: (x @ w).maximum(y.half() @ v.half()),
    "gathered": lambda x, w, y, v: (x[y[:, 0].long()] @ w).maximum(y @ v),
    "padded": lambda x, w, y, v: (x @ F.pad(w[:, :56], (0, 8))).maximum(y @ v),
    "quantised": lambda x, w, y, v: (x @ (w.to(torch.float8_e4m3fn).to(x.dtype) * 2)).maximum(y @ v),
    "lie differently": lambda x, w, y, v: (x @ w).maximum(y @ v.T),
    "two different layouts": lambda x, w, y, v: (x @ w).maximum((y @ v).T),
    "more columns of one": lambda x, w, y, v: (x @ w).maximum(y @ v) + x @ v,
}


@pytest.mark.parametrize("words", APART)
def test_the_report_says_why_one_is_stored(words):
    inputs = [small(64, 64, dtype=torch.bfloat16) for _ in range(4)]
    assert re.search(f"meets another: .*{words}", str(Target("sm90").jit(APART[words]).explain(*inputs)))


def test_products_stay_apart_where_storing_is_faster():
    report = str(Target("sm90").jit(greater).explain(*two_layers(torch.float32, 256, 256, (1024, 1024))))
    assert products_in(report) == 2 and "storing one is faster" in report


def test_products_that_are_separated_again(gpu):
    check(gpu, APART["two different layouts"], *(small(64, 64, dtype=gpu.dtype) for _ in range(4)))


def test_a_result_may_overwrite_an_operand(gpu):
    inputs = two_layers(gpu.dtype, 300, 520, (600, 520))
    expected, placed = greater(*(x.double() for x in inputs)), gpu.put(*inputs)
    gpu.jit(lambda x, w, y, v: y.copy_(greater(x, w, y, v)))(*placed)
    assert_same(placed[2], expected.to(gpu.dtype))


def test_a_native_export_at_any_m():
    export = Export(Target("cpu").jit(greater).explain(*two_layers(torch.float32)))
    for m in (1, 70, 700):
        inputs, found = two_layers(torch.float32, m), torch.empty(m, 136)
        export(*inputs, found)
        assert_same(found, greater(*inputs))


def divergence(s, t):
    return (t.softmax(-1) * (t.log_softmax(-1) - s.log_softmax(-1))).sum(-1)


def masked_divergence(s, t):
    return (t.softmax(-1) * (t.log_softmax(-1) - s.log_softmax(-1))).masked_fill(t.isneginf(), 0).sum(-1)


# Of a student's logits and a teacher's.
LOSSES = {
    "divergence": divergence,
    "masked_divergence": masked_divergence,
    "kl_div": lambda s, t: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="none").sum(-1),
    "kl_div_of_logs": lambda s, t: F.kl_div(s.log_softmax(-1), t.log_softmax(-1), reduction="sum", log_target=True),
    "temperature": lambda s, t: 4 * divergence(s / 2, t / 2),
    "symmetric": lambda s, t: divergence(s, t) + divergence(t, s),
    "soft_labels": lambda s, t: F.cross_entropy(s, t.softmax(-1), reduction="none"),
    "weighted": lambda s, t: (t.softmax(-1) * s.log_softmax(-1) * torch.arange(s.shape[-1], device=s.device)).sum(-1),
}


@pytest.mark.parametrize(("name", "order"), [*((name, 1) for name in LOSSES), ("masked_divergence", -1)])
def test_each_loss(name, order):
    """The reference target runs the rewritten graph only where a gradient is wanted."""

    def function(x, w, y, v, *biases):
        logits = [x @ w.T + biases[0], y @ v.T + biases[1]]
        return LOSSES[name](*logits[::order])

    large = [torch.empty(shape, dtype=torch.bfloat16) for k in (64, 128) for shape in ((256, k), (WIDE, k))]
    report = str(Target("sm80").jit(function).explain(*large, *[torch.empty(WIDE)] * 2))
    assert products_in(report) == 1 and "stored" not in report, report

    fused = postlude.jit(function, target="reference")
    inputs = [torch.randn(x).double().requires_grad_() for x in ((12, 3), (9, 3), (12, 4), (9, 4), 9, 9)]
    found, expected = (torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (fused, function))
    torch.testing.assert_close(found, expected)
    bias = special_rows(9)[0].double()
    for biases in (bias, bias), (bias, inputs[5]), (inputs[4], bias):
        torch.testing.assert_close(fused(*inputs[:4], *biases), function(*inputs[:4], *biases), equal_nan=True)


def losses(x, w, y, v, student_bias, teacher_bias):
    s, t = (x @ w.T).float() + student_bias, (y @ v.T).float() + teacher_bias
    return divergence(s, t), masked_divergence(s, t)


def heads(target, m, n):
    return [x.contiguous() for k in (32, 48) for a, b in [target.operands(m, n, k)] for x in (a, b.T)]


def test_values_of_a_divergence(target):
    fused, inputs = target.jit(losses, strict=True), heads(target, 12, WIDE)
    noise = torch.randn(12, WIDE)
    masked = noise.clone()
    masked[:, 1000:] = torch.finfo(torch.float32).min
    for biases in (noise, noise), (noise + 3000, noise - 3000), (masked.roll(100, 1).maximum(masked), masked):
        found = [x.cpu() for x in fused(*target.put(*inputs, *biases))]
        exact = [
            f(*(a.double() @ b.double().T + c for a, b, c in zip(inputs[::2], inputs[1::2], biases, strict=True)))
            for f in (divergence, masked_divergence)
        ]
        check_accuracy(found, losses(*inputs, *biases), exact)

    inputs, bias = two_layers(target.dtype, 12, WIDE, (32, 48)), special_rows(WIDE)[0]
    for biases in (bias, bias), (noise, bias):
        found = [x.cpu() for x in fused(*target.put(*inputs, *biases))]
        torch.testing.assert_close(found, list(losses(*inputs, *biases)), equal_nan=True, rtol=1e-4, atol=1e-3)


def test_the_gradient_of_a_divergence_holds_nothing_like_its_logits(target):
    def gradients(function, *inputs):
        return torch.autograd.grad(function(*inputs).sum(), inputs[:2])

    def leaves(inputs):
        return [x.detach().requires_grad_(i < 2) for i, x in enumerate(inputs)]

    m, n = 512, 33_001
    inputs = target.put(*heads(target, m, n))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(profile_memory=True, acc_events=True, activities=activities) as profile:
        found = gradients(target.jit(layers.distil), *leaves(inputs))
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest < m * n * target.dtype.itemsize / 2
    exact = gradients(lambda x, w, y, v: divergence(x @ w.T, y @ v.T), *leaves(x.double() for x in inputs))
    check_accuracy(found, gradients(layers.distil, *leaves(inputs)), exact)
