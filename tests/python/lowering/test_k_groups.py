"""Products that are grouped along K, as an expert's weight gradient is. Small integers make every sum exact."""

import itertools

import pytest
import torch

from helpers import assert_same, integers

F32, F16, BF16, I8, E4M3 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.float8_e4m3fn


def ends_of(*sizes):
    return torch.tensor(sizes).cumsum(0).int()


def by_groups(a, b, ends):
    """The product in float64, with the ends clamped."""
    cuts = [0, *ends.clamp(0, len(b)).cummax(0).values.tolist()]
    return torch.stack([a[:, i:j].double() @ b[i:j].double() for i, j in itertools.pairwise(cuts)])


def product(a, b, ends):
    return torch._grouped_mm(a, b, offs=ends)


def operands(m, n, k, dtype, layouts="cr"):
    """Each is dense along its rows (`r`) or its columns (`c`). A weight gradient's are `cr`."""
    a, b = integers(m, k, dtype=dtype, bound=1), integers(k, n, dtype=dtype, bound=1)
    return [x if layout == "r" else x.T.contiguous().T for x, layout in zip((a, b), layouts, strict=True)]


def check(fused, target, expected, *inputs):
    found = fused(*target.put(*inputs))
    assert_same(found, expected.to(found.dtype))


@pytest.mark.parametrize("layouts", ["cr", "rc", "rr", "cc"])
def test_each_layout_and_size(any_target, layouts):
    fused = any_target.jit(product)
    for m, n, sizes in ((72, 136, (64, 0, 129, 7, 56)), (264, 280, (1, 300, 0, 0, 19)), (53, 35, (3, 70, 1, 0, 9))):
        a, b = operands(m, n, sum(sizes), any_target.dtype, layouts)
        check(fused, any_target, by_groups(a, b, ends_of(*sizes)), a, b, ends_of(*sizes))


@pytest.mark.parametrize("dtype", [F32, F16, BF16, I8, E4M3], ids=str)
def test_each_dtype(target, dtype):
    (a, b), ends = operands(80, 144, 208, dtype), ends_of(67, 0, 1, 130)
    check(target.jit(product), target, by_groups(a, b, ends), a, b, ends)


@pytest.mark.parametrize(("m", "layouts"), [(3, "rc"), (3, "cr"), (40, "cr")])
def test_few_long_groups(target, m, layouts):
    fused, (a, b) = target.jit(product), operands(m, 24, 9000, target.dtype, layouts)
    for ends in (ends_of(4000, 5000), ends_of(1, 8999), ends_of(0, 17)):
        check(fused, target, by_groups(a, b, ends), a, b, ends)


def test_any_ends(any_target):
    fused, (a, b) = any_target.jit(product), operands(72, 136, 400, any_target.dtype)
    lonely = torch.zeros(300).index_fill(0, torch.tensor([5, 299]), 200).cumsum(0).tolist()
    for ends in ([400] * 4, [0, 0, 0, 400], [0] * 4, [90, 20, -7, 130], [30, 2**31 - 1, 50, 401], [-(2**31), 9, 9, 8]):
        ends = torch.tensor(ends, dtype=torch.int32)
        check(fused, any_target, by_groups(a, b, ends), a, b, ends)
    for ends in (torch.tensor(lonely).int(), ends_of(77), ends_of(9, 50, 3, 100, 8, 8)[::2]):
        check(fused, any_target, by_groups(a, b, ends), a, b, ends)
    check(fused, any_target, torch.zeros(4, 72, 136), a[:, :0], b[:0], ends_of(0, 0, 0, 0))


@pytest.mark.parametrize("layouts", ["cr", "rc"])
def test_a_group_sees_no_other_rows(any_target, layouts):
    (a, b), ends = operands(72, 136, 256, any_target.dtype, layouts), ends_of(37, 0, 11, 75, 30)
    a[:, 37:48], b[37:48], a[:, 153:], b[153:] = torch.nan, torch.inf, torch.inf, torch.nan
    expected = by_groups(a, b, ends)
    assert expected[[0, 1, 3, 4]].isfinite().all()
    check(any_target.jit(product), any_target, expected, a, b, ends)


EPILOGUES = {
    "accumulated": lambda y, old: old + 2 * y,
    "transposed": lambda y, old: y.mT.contiguous(),
    "halves": lambda y, old: y[..., :68] - y[..., 68:].relu(),
    "interleaved": lambda y, old: y[..., ::2] - y[..., 1::2].relu(),
    "one group": lambda y, old: y[2],
    "slices": lambda y, old: y[1::2, 3:60:2, 8:],
    "two groups at once": lambda y, old: y[:2] - y[2:],
    "flattened": lambda y, old: y.flatten(0, 1) + 1,
    "summed over groups": lambda y, old: y.sum(0),
    "peaks": lambda y, old: y.amax((1, 2)),
    "rows used again": lambda y, old: y - y.amax(-1, keepdim=True),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(target, name):
    (a, b), ends = operands(72, 136, 200, target.dtype), ends_of(70, 0, 99, 20)
    old = integers(4, 72, 136, dtype=target.dtype)
    fused = target.jit(lambda a, b, ends, old: EPILOGUES[name](product(a, b, ends), old))
    check(fused, target, EPILOGUES[name](by_groups(a, b, ends), old), a, b, ends, old)


def test_a_weight_gradient_is_one_kernel_with_no_copy(target):
    report = target.jit(product).explain(*target.put(*operands(256, 384, 1000, target.dtype), ends_of(300, 0, 700)))
    assert report.kernels == 1
    assert report.workspace_bytes < 1024
