"""Quantised weights are decoded in the mainloop, whatever their format, spelling, size and epilogue."""

import re

import pytest
import torch
import torch.nn.functional as F

import postlude
from checkpoints import FORMATS
from helpers import assert_same, integers, random_bytes
from layers import nibbles, scale_groups, swiglu
from peers import check_accuracy, relative_error
from postlude import formats

FUSED = [name for name in FORMATS if name != "gptq_g_idx"]


def decoding(target, function, *inputs):
    """The result, from a plan that stores no weight."""
    fused, inputs = target.jit(function), target.put(*inputs)
    report = fused.explain(*inputs)
    assert not re.search("stored: (?!packed )", str(report)), report  # a GPU packs activations that are not aligned
    found = fused(*inputs)
    return tuple(x.cpu() for x in found) if isinstance(found, tuple) else found.cpu()


def widened(tensors):
    return [x.double() if x.is_floating_point() and x.dtype.itemsize > 1 else x for x in tensors]


def check(target, function, *inputs):
    check_accuracy(decoding(target, function, *inputs), function(*inputs), function(*widened(inputs)))


def powers_of_two(*shape, dtype):
    return (2.0 ** torch.randint(-2, 2, shape)).to(dtype)


def check_exactly(target, function, *inputs):
    """For small integers and powers of two, whose sums are exact in any order."""
    found = decoding(target, function, *inputs)
    assert_same(found, function(*widened(inputs)).to(found.dtype))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.bfloat16), (40, torch.float16)], ids=str)
def test_each_format(name, rows, dtype, target):
    layout = FORMATS[name]
    check(target, layout.linear, target.normal(rows, 768, dtype=dtype), *layout.tensors(352, 768, dtype=dtype))


@pytest.mark.parametrize("name", FUSED)
def test_a_sum_does_not_overflow_before_it_is_scaled(name, target):
    x = target.normal(4, 768, dtype=torch.bfloat16) * torch.tensor([1e37, 1e30, 1, 1e-30]).bfloat16()[:, None]
    inputs, layer = (x, *FORMATS[name].tensors(352, 768)), FORMATS[name].linear
    for rows in zip(decoding(target, layer, *inputs), layer(*inputs), layer(*widened(inputs)), strict=True):
        check_accuracy(*rows)


@pytest.mark.parametrize("name", FUSED)
def test_the_activations_gradient_reads_the_same_bytes_transposed(name, target):
    decode = FORMATS[name].decode

    def function(gradient, *tensors):
        return gradient @ decode(512, gradient.dtype, *tensors)

    check(target, function, target.normal(19, 352), *FORMATS[name].tensors(352, 512, dtype=target.dtype))


def test_fine_tuning_stores_no_weight(target):
    layout = FORMATS["nf4"]
    x, *tensors = target.put(target.normal(24, 512), *layout.tensors(256, 512))
    gradient = target.normal(24, 256).to(target.device)
    found, plain, exact = (
        torch.autograd.grad(function(leaf := x.to(dtype).requires_grad_(), *tensors), leaf, gradient.to(dtype))
        for function, dtype in (
            (target.jit(layout.linear, strict=True), x.dtype),
            (layout.linear, x.dtype),
            (layout.linear, torch.float64),
        )
    )
    check_accuracy(found, plain, exact)


def words(packed):
    return packed.view(torch.int32)


def assigned(packed):
    values = packed.new_zeros((len(packed), 2 * packed.shape[1]), dtype=torch.int32)
    for i in range(8):
        values[:, i::8] = (words(packed) >> 4 * i) & 15
    return values


def indexed(packed):
    k = torch.arange(2 * packed.shape[1])
    return (words(packed)[:, k // 8] >> k % 8 * 4) & 15


def in_blocks(packed):
    blocks = packed.unflatten(1, (-1, 16))
    return torch.cat([blocks & 15, blocks >> 4], -1).flatten(1)


def fields(packed, shifts, mask):
    return ((packed[..., None] >> shifts) & mask).flatten(-2)


# Each takes (N, K/2) bytes to (N, K) small integers.
SPELLINGS = {
    "stack": lambda b: torch.stack([b & 15, b >> 4], -1).flatten(1),
    "high first": lambda b: torch.stack([b // 16, b % 16], -1).flatten(1).int() - 8,
    "remainders": lambda b: torch.stack([b % 16, (b - b % 16) // 16], -1).flatten(1),
    "signed": lambda b: torch.stack([b.view(torch.int8) << 4 >> 4, b.view(torch.int8) >> 4], -1).flatten(1),
    "words": lambda b: nibbles(words(b)),
    "long words": lambda b: nibbles(b.view(torch.int64)) - 8,
    "powers": lambda b: (words(b)[..., None].long() // 16 ** torch.arange(8) % 16).flatten(1),
    "any order": lambda b: fields(words(b), 4 * torch.tensor([5, 0, 7, 1, 3, 6, 2, 4]), 15),
    "reordered": lambda b: nibbles(words(b)).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1),
    "assigned": assigned,
    "indexed": indexed,
    "blocks": in_blocks,
    "two bits": lambda b: fields(words(b[:, : b.shape[1] // 2]), torch.arange(0, 32, 2), 3) - 1,
    "two bits, uneven": lambda b: 2 * fields(b[:, : b.shape[1] // 2], torch.tensor([6, 0, 4, 2]), 3) - 3,
    "table": lambda b: torch.tensor([0.0, 1, 2, 3, 4, 6, 8, 12, -0.5, -1, -2, -3, -4, -6, -8, -12])[nibbles(b).long()],
    "table in blocks": lambda b: (in_blocks(b).int() - 8) ** 2,
    "along N": lambda b: nibbles(b.reshape(-1, len(b) // 2)).T,
    "along N in rows": lambda b: nibbles(b.reshape(len(b) // 2, -1, 1)).mT.flatten(0, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_of_the_fields(name, target):
    unpack = SPELLINGS[name]

    def function(x, packed, scales):
        return F.linear(x, scale_groups(unpack(packed).to(x.dtype), scales))

    x, scales = integers(5, 640, dtype=target.dtype), powers_of_two(160, 20, dtype=target.dtype)
    check_exactly(target, function, x, random_bytes(160, 320), scales)


def halves(packed, dim):
    return torch.cat([packed & 15, packed >> 4], dim)


@pytest.mark.parametrize(
    ("unpack", "shape", "kernels"),
    [
        (lambda b: halves(b, 1), (96, 256), 2),
        (lambda b: halves(b, 0), (48, 512), 1),
        (lambda b: torch.cat([(b >> shift) & 3 for shift in (6, 4, 2, 0)]), (24, 512), 1),
        (lambda b: ((b[:, None] >> torch.arange(0, 8, 2)[:, None]) & 3).flatten(1), (96, 128), 2),
    ],
    ids=["halves of K", "halves of N", "quarters of N", "quarters of K"],
)
def test_fields_from_distant_parts_of_the_weight(unpack, shape, kernels, target):
    def function(x, packed, scales):
        return F.linear(x, scale_groups(unpack(packed).to(x.dtype) - 2, scales)).relu()

    inputs = integers(5, 512, dtype=target.dtype), random_bytes(*shape), powers_of_two(96, 8, dtype=target.dtype)
    fused, placed = target.jit(function), target.put(*inputs)
    report = fused.explain(*placed)
    assert report.workspace_bytes <= inputs[0].nbytes  # only `x` is permuted, which a CPU does in a prologue
    assert report.kernels == (1 if target.name == "cpu" else kernels)
    assert_same(fused(*placed), function(*widened(inputs)).to(target.dtype))


@pytest.mark.parametrize(
    "multiply",
    [lambda x, w: (w @ x.T).T, lambda x, w: w @ x[0], lambda x, w: torch.einsum("nk,mk->mn", w, x)],
    ids=["transposed", "vector", "einsum"],
)
def test_the_weight_may_be_on_the_left(multiply, target):
    def function(x, packed, scales):
        return multiply(x, scale_groups(nibbles(packed).to(x.dtype), scales)) + 1

    x, scales = integers(5, 256, dtype=target.dtype), powers_of_two(96, 4, dtype=target.dtype)
    assert_same(
        decoding(target, function, x, packed := random_bytes(96, 128), scales),
        function(x.double(), packed, scales.double()).to(x.dtype),
    )


def by_groups(x):
    return x.repeat_interleave(64, 1)


# Each takes float32 fields, and a scale and a zero point for each 64.
ARITHMETIC = {
    "none": lambda q, s, z: q,
    "one scale": lambda q, s, z: (q - 8) * s[0, 0],
    "a constant": lambda q, s, z: (7.5 - q) * 0.03,
    "channels": lambda q, s, z: q * s[:, :1] - z[:, :1],
    "divided": lambda q, s, z: (q - by_groups(z)) / by_groups(s),
    "bias": lambda q, s, z: (q - 8) * by_groups(s) + by_groups(z),
    "two scales": lambda q, s, z: -by_groups(s) * (q * z[:, :1]),
    "indexed": lambda q, s, z: (q - 8) * s[:, torch.arange(q.shape[1]) // 64],
}


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
def test_any_spelling_of_the_scales(name, wide, target):
    arithmetic = ARITHMETIC[name]

    def function(x, packed, scales, zeros):
        held = torch.promote_types(x.dtype, torch.float32)
        return F.linear(x, arithmetic(nibbles(packed).to(held), scales.to(held), zeros.to(held)).to(x.dtype))

    dtype = torch.float32 if wide else target.dtype
    scales, zeros = (torch.rand(96, 5).to(dtype) + 0.5 for _ in range(2))
    check(target, function, target.normal(9, 320), random_bytes(96, 160), scales, zeros * 6)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("activations", [torch.bfloat16, torch.float16], ids=str)
def test_every_byte_has_its_own_value(dtype, activations, target):
    weight = torch.zeros(256, 32, dtype=torch.uint8)
    weight[:, 5] = torch.arange(256)
    x = torch.ones(1, 32, dtype=activations)
    found = decoding(target, lambda x, weight: F.linear(x, weight.to(x.dtype)), x, weight.view(dtype))
    assert_same(found[0], weight.view(dtype)[:, 5].to(activations))


def rotate(y):
    low, high = y.unflatten(-1, (-1, 128)).chunk(2, -1)
    return torch.cat([low - high, high + low], -1)


def normalise_groups(y):
    groups = y.unflatten(-1, (-1, 32))
    return groups / groups.abs().amax(-1, keepdim=True)


EPILOGUES = {
    "swiglu": lambda y, other: swiglu(y),
    "interleaved": lambda y, other: y[:, ::2] * y[:, 1::2].sigmoid(),
    "thirds": lambda y, other: y[:, :256] * y[:, 256:512] + y[:, 512:],
    "quarters": lambda y, other: y[:, :192] * y[:, 192:384] + y[:, 384:576] * y[:, 576:],
    "residual": lambda y, other: (F.gelu(y + other[0]) + other, y),
    "reductions": lambda y, other: (y.float().sum(0), y.float().logsumexp(1)),
    "heads": lambda y, other: rotate(y),
    "groups": lambda y, other: normalise_groups(y),
    "a narrow softmax": lambda y, other: y[:, 64:264].softmax(-1),
    "a norm": lambda y, other: F.rms_norm(y + other, y.shape[1:]),
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("name", "rows"), [("int4_zeros", 37), ("awq", 6)])
def test_any_epilogue(epilogue, name, rows, target):
    finish, linear = EPILOGUES[epilogue], FORMATS[name].linear

    def function(x, other, *tensors):
        found = finish(linear(x, *tensors), other)
        return tuple(y.to(x.dtype) for y in found) if isinstance(found, tuple) else found

    inputs = target.normal(rows, 384), target.normal(rows, 768), *FORMATS[name].tensors(768, 384, dtype=target.dtype)
    check(target, function, *inputs)


@pytest.mark.parametrize("names", [("int4", "int4"), ("nf4", "nf4"), ("gptq", "int8")], ids="+".join)
def test_sibling_products_have_their_own_weights(names, target):
    gate, up = (FORMATS[name].linear for name in names)
    tensors = [FORMATS[name].tensors(192, 256, dtype=target.dtype, seed=seed) for seed, name in enumerate(names)]
    count = len(tensors[0])

    def function(x, *tensors):
        return F.silu(gate(x, *tensors[:count])) * up(x, *tensors[count:])

    check(target, function, target.normal(7, 256), *tensors[0], *tensors[1])


@pytest.mark.parametrize("name", ["int4", "awq"])
def test_a_batch_of_weights(name, target):
    layout = FORMATS[name]
    each = [layout.tensors(96, 256, dtype=target.dtype, seed=seed) for seed in range(3)]
    stacked = map(torch.stack, zip(*each, strict=True))
    check(target, lambda x, *tensors: x @ layout.decode(256, x.dtype, *tensors).mT, target.normal(3, 20, 256), *stacked)


@pytest.mark.parametrize(
    ("name", "n", "k", "group"),
    [
        ("int4", 17, 72, 24),
        ("int4_zeros", 131, 1056, 96),
        ("int8", 100, 203, 128),
        ("gptq", 40, 304, 16),
        ("awq", 136, 336, 48),
        ("q4_0", 70, 96, 32),
        ("q4_0", 70, 576, 32),
        ("q8_0", 33, 160, 32),
        ("nvfp4_divisor", 50, 272, 16),
        ("block_fp8", 200, 300, 128),
    ],
)
def test_sizes_that_fit_no_tile(name, n, k, group, target):
    layout = FORMATS[name]
    check(target, layout.linear, target.normal(21, k), *layout.tensors(n, k, dtype=target.dtype, group=group))


@pytest.mark.parametrize(("name", "k"), [("q4_0", 576), ("q8_0", 416), ("int4", 296), ("awq", 256)])
@pytest.mark.parametrize("rows", [2, 50])
def test_rows_that_do_not_start_on_16_bytes(name, k, rows, target):
    layout = FORMATS[name]
    tensors = layout.tensors(264, k, dtype=target.dtype, group=k)
    check(target, layout.linear, target.normal(rows, k), *tensors)
    check(target, lambda x, *tensors: x @ layout.decode(k, x.dtype, *tensors), target.normal(rows, 264), *tensors)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_table_may_lie_outside_the_range_of_float16(size, target):
    packed, peaks, table = FORMATS["nf4"].tensors(64, 256)
    check(target, FORMATS["nf4"].linear, target.normal(3, 256, dtype=torch.float16), packed, peaks / size, table * size)


@pytest.mark.parametrize("offset", [1, 2, 4, 16])
def test_a_view_at_any_alignment(offset, target):
    def function(x, packed, scales):
        return F.linear(x, scale_groups(nibbles(packed).to(x.dtype), scales))

    packed = random_bytes(70, 160)[3:, offset : offset + 96]
    scales = powers_of_two(3, 67, dtype=target.dtype).T
    check_exactly(target, function, integers(4, 192, dtype=target.dtype), packed, scales)


def test_a_new_number_of_rows_needs_no_trace(target, traces):
    layout = FORMATS["int4"]
    fused, tensors = target.jit(layout.linear), layout.tensors(64, 256, dtype=target.dtype)
    for rows in (2, 9, 70, 300, 1100):
        inputs = target.normal(rows, 256), *tensors
        check_accuracy(fused(*target.put(*inputs)).cpu(), layout.linear(*inputs), layout.linear(*widened(inputs)))
    assert len(traces) == 1


def test_a_result_may_overwrite_the_scales(target):
    def function(x, packed, scales):
        return F.linear(x, scale_groups(nibbles(packed).to(x.dtype), scales.T))

    dtype = target.dtype
    inputs = integers(16, 2048, dtype=dtype), random_bytes(512, 1024), powers_of_two(16, 512, dtype=dtype)
    expected = function(*widened(inputs)).to(dtype)
    inputs = target.put(*inputs)
    assert_same(target.jit(function)(*inputs, out=inputs[2]), expected)


# Each takes bytes, and zero points of the same dtype for each row.
UNDECODABLE = {
    "its uint8 arithmetic may wrap": lambda b, z: nibbles(b) - z,
    "its fields have 3 bits": lambda b, z: nibbles(b) & 7,
    "it is rounded to float8": lambda b, z: (nibbles(b) * z.float()).to(torch.float8_e4m3fn),
    "more than one field": lambda b, z: nibbles(b).int() * nibbles(b.flip(0)),
    "are not all decoded alike": lambda b, z: torch.stack([b & 15, b & 240], -1).flatten(1),
}


@pytest.mark.parametrize("reason", UNDECODABLE)
def test_what_is_not_decoded_is_stored_and_the_report_says_why(reason, target):
    unpack = UNDECODABLE[reason]

    def function(x, packed, zeros):
        return F.linear(x, unpack(packed, zeros).to(x.dtype))

    inputs = integers(5, 128, dtype=target.dtype), random_bytes(48, 64), random_bytes(48, 1) % 16
    fused = target.jit(function)
    assert reason in str(fused.explain(*target.put(*inputs)))
    assert_same(fused(*target.put(*inputs)), function(*widened(inputs)).to(target.dtype))


@pytest.mark.parametrize("name", ["cpu", "sm80", "sm90"])
def test_groups_that_are_gathered_are_reported(name):
    x, tensors = torch.empty(1, 256, dtype=torch.bfloat16), FORMATS["gptq_g_idx"].tensors(64, 256)
    report = postlude.jit(FORMATS["gptq_g_idx"].linear, target=name).explain(x, *tensors)
    assert "its elements, or their scales, are gathered" in str(report)


def test_an_index_past_a_short_table_is_still_caught():
    fused = postlude.jit(lambda x, packed, table: F.linear(x, table[nibbles(packed).long()]))
    inputs = torch.randn(2, 64), torch.full((32, 32), 0x21, dtype=torch.uint8), torch.randn(3)
    assert fused(*inputs).isfinite().all()
    inputs[1][7, 3] = 0x31
    with pytest.raises(IndexError):
        fused(*inputs)


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return torch.randn(shape).to(dtype)


def block_scaled(x, x_scales, weight, scales, block=(128, 128)):
    dtype = torch.float64 if scales.dtype == torch.float64 else torch.bfloat16
    a = formats.block_fp8(x, x_scales, block=(1, 128), dtype=dtype)
    return F.linear(a, formats.block_fp8(weight, scales, block=block, dtype=dtype))


@pytest.mark.parametrize(("m", "n", "k", "rows"), [(300, 400, 1200, 128), (5, 256, 128, 128), (70, 200, 400, 1)])
def test_fp8_that_is_scaled_by_blocks(m, n, k, rows, target):
    blocks = -(-k // 128)
    inputs = fp8(m, k), torch.rand(m, blocks) + 0.1, fp8(n, k), torch.rand(-(-n // rows), blocks) + 0.1

    def function(*inputs):
        return block_scaled(*inputs, block=(rows, 128))

    run = decoding if target.name == "sm90" else lambda target, f, *x: target.jit(f)(*target.put(*x)).cpu()
    check_accuracy(run(target, function, *inputs), function(*inputs), function(*widened(inputs)))


def quantise(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (groups / scales).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0]


def requantised(*inputs):
    return quantise(swiglu(block_scaled(*inputs)))


def fp8_layer(x, gate_up, gate_up_scales, down, down_scales):
    return block_scaled(*requantised(*quantise(x), gate_up, gate_up_scales), down, down_scales)


def fp8_layer_inputs(rows):
    weights = fp8(1024, 384), torch.rand(8, 3) / 20, fp8(384, 512), torch.rand(3, 4) / 20
    return torch.randn(rows, 384).bfloat16(), *weights


def test_swiglu_requantised_in_groups_is_one_kernel_on_hopper():
    x, *weights = fp8_layer_inputs(300)
    report = postlude.jit(requantised, target="sm90").explain(*quantise(x), *weights[:2])
    assert report.kernels == 1 and report.workspace_bytes == 0 and ".e4m3.e4m3" in report.source


def test_activations_that_a_function_quantises_stay_fp8_on_hopper():
    report = postlude.jit(fp8_layer, target="sm90").explain(*fp8_layer_inputs(300))
    assert report.source.count(".e4m3.e4m3") == 2 and "bfloat16" not in str(report)


@pytest.mark.parametrize("rows", [3, 300])
def test_a_layer_that_requantises(rows, target):
    inputs = fp8_layer_inputs(rows)
    found = target.jit(fp8_layer)(*target.put(*inputs)).cpu()
    expected = postlude.jit(fp8_layer, target="reference")(*inputs)
    assert relative_error(found, expected) <= 1.1 * relative_error(fp8_layer(*inputs), expected)


def test_only_a_product_that_is_rounded_anyway_takes_the_fp8_tensor_cores():
    a, b = fp8(64, 256), fp8(128, 256, dtype=torch.float8_e5m2).T
    one, blocks = torch.ones(()), (torch.ones(64, 2), torch.ones(2, 1))

    def takes_them(function, *scales):
        return ".e4m3.e5m2" in postlude.jit(function, target="sm90").explain(a, b, *scales).source

    assert takes_them(lambda a, b: a.bfloat16() @ b.bfloat16())
    for scales in ((one, one), blocks):
        assert takes_them(lambda *x: torch._scaled_mm(*x, out_dtype=torch.float32), *scales)
    assert not takes_them(lambda a, b: torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32))
    assert not takes_them(lambda a, b: a.half() @ b.half())
