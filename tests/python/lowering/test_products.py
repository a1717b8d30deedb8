"""Functions with any number of products, through `jit`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import layer_peers
import layers
import postlude
from helpers import assert_same, integers
from peers import as_tuple, check_accuracy

M, N, K = 70, 136, 72


def widened(inputs):
    return tree_map_only(torch.Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x.cpu(), inputs)


def check_exactly(target, function, *inputs, kernels=None, **options):
    """The inputs are small integers, so that every sum is exact."""
    fused, inputs = target.jit(function, **options), target.put(*inputs)
    for found, expected in zip(as_tuple(fused(*inputs)), as_tuple(function(*widened(inputs))), strict=True):
        assert_same(found, expected.to(found.dtype))
    report = fused.explain(*inputs)
    assert kernels in (None, report.kernels) or target.name == "reference", report
    return report


def signs(target, *shapes):
    return [integers(*shape, dtype=target.dtype, bound=1) for shape in shapes]


def test_a_chain_stores_only_what_the_next_product_reads(any_target):
    report = check_exactly(
        any_target,
        lambda x, w, v: (x @ w).relu() @ v,
        *signs(any_target, (M, K), (K, N), (N, 48)),
        kernels=2,
        strict=True,
    )
    if any_target.name != "reference":
        assert "a later product reads it" in str(report)
        assert report.workspace_bytes <= M * N * any_target.dtype.itemsize + 256


def test_siblings_share_a_launch(any_target):
    def gated(x, gate, up):
        return F.linear(x, gate).relu() * F.linear(x, up).sign()

    check_exactly(any_target, gated, *signs(any_target, (2, M, K), (N, K), (N, K)), kernels=1, strict=True)


def test_an_epilogue_reads_an_earlier_product(any_target):
    def adapted(x, w, down, up):
        return x @ w + x @ down @ up * 2

    check_exactly(any_target, adapted, *signs(any_target, (M, 16), (16, N), (16, 8), (8, N)))


def test_no_product_at_all(any_target):
    check_exactly(any_target, lambda x, y: (x * y + 1, x.sum(0)), *signs(any_target, (M, K), (K,)))


def test_jit_of_an_epilogue_is_fuse(target):
    a, b, bias = target.put(*target.operands(batch=(2,)), target.normal(N))
    fused = target.fuse(lambda x, bias: F.gelu(x + bias)).explain(a, b, bias)
    assert target.jit(lambda a, b, bias: F.gelu(a @ b + bias)).explain(a, b, bias).key == fused.key
    assert target.jit("gelu(a @ b + bias)").explain(a, b, bias).key == fused.key


def test_a_computed_operand_is_stored_and_named(target):
    report = check_exactly(target, lambda x, w, s: x @ (w * s), *signs(target, (M, K), (K, N), (N,)))
    assert report.kernels == (1 if target.name == "cpu" else 2)  # a CPU's prologue may compute either operand
    assert "a product reads it, and it is computed" in str(report)


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (lambda x, w: F.pad(x, (0, 8, 0, 3)) @ w, (M, K), (K + 8, N)),
        (lambda x, w: x @ F.pad(w, (0, 200, 0, 136)), (M, K + 136), (K, N)),
        (lambda x, w: F.pad(x, (0, 0, 0, 300)) @ F.pad(w, (0, 8)).T.T, (2, 1, K), (K, N)),
        (lambda x, w: F.pad(x.T, (0, 8)) @ F.pad(w, (0, 8)).T, (K, 64), (N, K)),
        (lambda x, w: torch.cat([x, torch.zeros_like(x)], 1) @ w, (M, K), (2 * K, N)),
        (lambda x, w: x[::2, 8:] @ w[:, :64], (M, K), (K - 8, N)),
    ],
)
def test_a_padded_or_strided_operand_is_read_where_it_lies(target, function, a, b):
    assert check_exactly(target, function, *signs(target, a, b), kernels=1).workspace_bytes == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.pad(x, (3, 5)) @ w,
        lambda x, w: F.pad(x, (0, 8), value=1) @ w,
        lambda x, w: F.pad(x[:, 1:], (0, 9, 0, 2)) @ w,
        lambda x, w: F.pad(x[:1, :1], (0, K + 7, 0, 5)) @ w,
        lambda x, w: (F.pad(x, (0, 8, 0, 2)) @ w)[1::2],
    ],
)
def test_any_other_padding(target, function):
    check_exactly(target, function, *signs(target, (M, K), (K + 8, N)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float16, torch.float8_e4m3fn, torch.float64])
def test_a_cast_operand(target, dtype):
    x, w = signs(target, (M, K), (N, K))
    report = check_exactly(target, lambda x, w: F.linear(x, w.to(x.dtype)), x, w.abs().to(dtype))
    assert target.name != "cpu" or (report.kernels, report.workspace_bytes) == (1, 0)


def test_a_result_may_overwrite_an_operand(any_target):
    x, w = any_target.put(*signs(any_target, (200, K), (K, K)))
    expected = x.double() @ w.double() + x.double()
    any_target.jit(lambda x, w: x @ w + x)(x, w, out=x)
    assert_same(x, expected.to(x.dtype))


@pytest.mark.parametrize(
    ("source", "view"),
    [
        (torch.int32, torch.float32),
        (torch.int32, torch.uint8),
        (torch.uint8, torch.int64),
        (torch.uint8, torch.float8_e4m3fn),
        (torch.bfloat16, torch.int16),
        (torch.float32, torch.float16),
        (torch.int16, torch.float64),
    ],
)
def test_viewing_as_another_dtype(any_target, source, view):
    x = torch.randint(256, (9, 64), dtype=torch.uint8).view(source)
    assert_same(any_target.jit(lambda x: x.view(view).clone())(*any_target.put(x)), x.view(view))


def test_a_write_through_another_dtype(any_target):
    def negate(x):
        x.view(torch.int32).bitwise_xor_(-(2**31))

    (x,) = any_target.put(torch.arange(6.0))
    any_target.jit(negate)(x)
    assert_same(x, -torch.arange(6.0))


def small_layers(r):
    m, n, k = 9, 256, 256
    order, _, ends = r.routing(m, 4, 2)
    table = r.x(16)
    made = [
        layers.int4_layer("", m, n, k, 0),
        layers.int8_layer("", m, n, k, 0),
        layers.experts_layer("", m, 4, 2, 64, 32, 0),
        layers.lora_layer("", m, n, k, 0),
        layers.block_layer("", m, 64, 96, 0),
    ]
    return {
        **{layer.function: layer.inputs(r) for layer in made},
        layers.awq_residual: (r.x(m, k), r.bits(k, n // 8), r.bits(2, n // 8), r.scales(2, n), r.x(m, n)),
        layers.block_fp8: (r.fp8(m, k), r.scales(m, 2).float(), r.fp8(n, k), r.scales(2, 2).float()),
        layers.dynamic_fp8: (r.x(16, k), r.fp8(n, k), r.scales(1, n).float()),
        layers.mxfp4_experts: (
            *(r.x(m, 64), order // 2, ends),
            *(r.bits(4, 48, 32, dtype=torch.uint8), r.bits(4, 48, 2, dtype=torch.uint8) % 4 + 122, table),
        ),
        layers.distil: (r.x(m, 32), r.weight(300, 32), r.x(m, 48), r.weight(300, 48)),
        layers.weight_gradient: (r.x(200, 24), r.x(200, 40)),
    }


def plain_grouped_mm(a, b, offs):
    return a @ postlude.grouped(b, offs)


def plain_scaled_mm(a, b, scale_a, scale_b, out_dtype):
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


@pytest.mark.parametrize("function", small_layers(layers.Make("cpu", torch.float32)), ids=lambda x: x.__name__)
def test_whole_layers(target, function, monkeypatch):
    inputs = small_layers(layers.Make("cpu", target.dtype))[function]
    found = as_tuple(target.jit(function)(*target.put(*inputs)))
    exact = tuple(torch.empty(x.shape, dtype=torch.float64) for x in found)
    postlude.jit(function, target="reference")(*inputs, out=exact)
    # PyTorch's own CPU kernels take only some dtypes and alignments.
    monkeypatch.setattr(torch, "_grouped_mm", plain_grouped_mm, raising=False)
    monkeypatch.setattr(torch, "_scaled_mm", plain_scaled_mm)
    plain = as_tuple(function(*inputs))
    for ours, theirs in zip(exact, plain, strict=True):
        error = (ours - theirs).norm() / ours.norm()
        is_narrow = 2 in (theirs.dtype.itemsize, target.dtype.itemsize) or function is layers.dynamic_fp8
        assert error < (3e-2 if is_narrow else 1e-5)
    if function in (
        layers.int4_swiglu,
        layers.int8_swiglu,
        layers.awq_residual,
        layers.block_fp8,
        layers.mxfp4_experts,
    ):
        # The reference rounds a quantised operand as eager PyTorch does, and a kernel need not round it at all.
        exact = as_tuple(layer_peers.in_float64(function, inputs))
    check_accuracy(tuple(x.cpu() for x in found), plain, exact)


def test_bad_operands_are_named_with_their_line():
    def function(x, w):
        return (x @ w).relu() @ w

    with pytest.raises(postlude.ArgumentError, match=r"(?s)test_products.py:\d+.*\(4, 6\) by b \(5, 6\).*relu"):
        postlude.jit(function)(torch.ones(4, 5), torch.ones(5, 6))
    with pytest.raises(postlude.ArgumentError, match="a is float32 and b is float64"):
        postlude.jit(function)(torch.ones(4, 5), torch.ones(5, 5).double())
