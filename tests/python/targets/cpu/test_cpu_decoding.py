"""Each CPU mainloop that decodes, with each way of loading fields, on weights whose sums are exact."""

import dataclasses
import shutil
from collections.abc import Callable

import pytest
import torch

import postlude
import processors
from helpers import assert_same, integers, random_bytes
from postlude import formats
from targets.cpu import test_neon
from targets.cpu.test_cpu_mainloops import at_the_end_of_memory, under_each_blocking

F32, F16, BF16, U8, I8 = torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def words(*shape):
    return random_bytes(*shape, dtype=torch.int32)


def scales(*shape, dtype=F32):
    return torch.randint(-1, 2, shape).float().exp2().to(dtype)


def fields(x, width):
    shifts = torch.arange(0, 8 * x.itemsize, width, dtype=x.dtype)
    return ((x[..., None] >> shifts) & (2**width - 1)).flatten(-2)


def in_groups(x, factors):
    return factors.repeat_interleave(x.shape[-1] // factors.shape[-1], -1)


def gguf(n, k, size):
    return [torch.cat([scales(n, k // 32, 1, dtype=F16).view(U8), random_bytes(n, k // 32, size)], -1).flatten(1)]


def bytes_then_scale(dtype, size):
    """Blocks of `size` signed bytes, each followed by its scale."""

    def draw(n, k):
        return [torch.cat([random_bytes(n, k // size, size), scales(n, k // size, 1, dtype=dtype).view(U8)], -1)]

    return draw, lambda x: (x[..., :size].view(I8) * x[..., size:].view(dtype).float()).flatten(-2)


def two_bits_with_a_bias(packed, scale, bias):
    values = fields(packed.T, 2).float()
    return values * in_groups(values, scale) + in_groups(values, bias)


def signed_with_a_fractional_offset(packed, offset, scale):
    values = torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2).float()
    return (values - in_groups(values, offset)) * scale


def table_with_nested_scales(packed, table, codes, scale_table):
    values = table[fields(packed, 4).int()]
    return values * in_groups(values, scale_table[codes.int()])


@dataclasses.dataclass(frozen=True)
class Layout:
    """`n` and `k` are as ragged as it allows, and `along` is what the report says of a linear layer over it."""

    n: int
    k: int
    draw: Callable
    decode: Callable
    along: str = "along K"

    def tensors(self):
        return [at_the_end_of_memory(x) for x in self.draw(self.n, self.k)]


INLINE = "along K with inline scales"
LAYOUTS = {
    "int4": Layout(77, 384, lambda n, k: [words(n, k // 8), scales(n, 3)], formats.int4),
    "int4 by channel": Layout(41, 4312, lambda n, k: [words(n, k // 8), scales(n, 1)], formats.int4),
    "int4 in groups of 24": Layout(
        35, 216, lambda n, k: [words(n, k // 8), scales(n, 9), words((n + 7) // 8, 9)], formats.int4
    ),
    "int8": Layout(83, 301, lambda n, k: [random_bytes(n, k, dtype=I8), scales(n, 1)], formats.int8),
    "gptq": Layout(
        88, 192, lambda n, k: [words(k // 8, n), scales(3, n), words(3, n // 8)], formats.gptq, "along the columns"
    ),
    "awq": Layout(
        2136, 57, lambda n, k: [words(k, n // 8), scales(3, n), words(3, n // 8)], formats.awq, "along the columns"
    ),
    "mxfp4": Layout(
        37,
        608,
        lambda n, k: [random_bytes(n, k // 2), torch.randint(126, 129, (n, k // 32), dtype=U8)],
        lambda *tensors: formats.mxfp4(*tensors, dtype=F32),
    ),
    "nvfp4": Layout(
        21,
        304,
        lambda n, k: [random_bytes(n, k // 2), scales(n, k // 16, dtype=E4M3)],
        lambda *tensors: formats.nvfp4(*tensors, dtype=F32),
    ),
    "q4_0": Layout(19, 608, lambda n, k: gguf(n, k, 16), lambda blocks: formats.q4_0(blocks, dtype=F32), INLINE),
    "q8_0": Layout(19, 608, lambda n, k: gguf(n, k, 32), lambda blocks: formats.q8_0(blocks, dtype=F32), INLINE),
    "inline bf16": Layout(19, 4160, *bytes_then_scale(BF16, 64), INLINE),
    "inline f32": Layout(19, 304, *bytes_then_scale(F32, 16), INLINE),
    "block fp8": Layout(
        150,
        300,
        lambda n, k: [integers(n, k).to(E4M3), scales(2, 3)],
        lambda *tensors: formats.block_fp8(*tensors, dtype=F32),
    ),
    "two bits": Layout(
        45,
        96,
        lambda n, k: [words(k // 16, n), scales(n, 3), integers(n, 3)],
        two_bits_with_a_bias,
        "along the columns",
    ),
    "signed": Layout(
        29,
        192,
        lambda n, k: [random_bytes(n, k // 2, dtype=I8), integers(n, 3) / 2, scales(n, 1)],
        signed_with_a_fractional_offset,
    ),
    "table": Layout(
        27,
        1088,
        lambda n, k: [random_bytes(n, k // 2), integers(16), random_bytes(n, k // 64), scales(256)],
        table_with_nested_scales,
    ),
    "from an odd nibble": Layout(
        23, 203, lambda n, k: [random_bytes(n, k // 2 + 1), scales(n, 1)], lambda x, scale: fields(x, 4)[:, 1:] * scale
    ),
    "scattered": Layout(
        23,
        75,
        lambda n, k: [random_bytes(n, 9 * k - 8, dtype=I8), scales(n, 1)],
        lambda x, scale: x[:, ::9] * scale,
        "one at a time",
    ),
}


def product_with(layout, transposed):
    def function(x, *tensors):
        weight = layout.decode(*tensors).to(x.dtype)
        return (x @ (weight if transposed else weight.T)).float()

    return function


def exactly(function, x, *tensors):
    return function(x.double(), *tensors)


def assert_decodes(fused, *inputs, saying="decoding"):
    report = fused.explain(*inputs)
    assert report.kernels == 1 and "decoding" in str(report) and saying in str(report), str(report)


# The processor, the layout, whether the weight is transposed, the dtype and the numbers of rows.
CASES = [
    ("avx2", "int4", False, F32, (1, 7, 6, 5, 40)),
    ("avx2", "int4", True, F32, (1, 7, 40)),
    ("avx2", "int4 by channel", False, F32, (3,)),
    ("avx2", "int4 in groups of 24", False, F32, (3,)),
    ("avx2", "int8", False, F16, (3,)),
    ("avx2", "gptq", False, F32, (1, 40)),
    ("avx2", "awq", True, F32, (3,)),
    ("avx2", "mxfp4", False, F32, (1,)),
    ("avx2", "q4_0", False, F32, (1,)),
    ("avx2", "inline bf16", False, F32, (3,)),
    ("avx2", "block fp8", True, F32, (3,)),
    ("avx2", "table", False, F32, (3,)),
    ("avx2", "scattered", False, F32, (3, 40)),
    ("avx512", "int4", False, BF16, (1, 40)),
    ("avx512", "int4 in groups of 24", False, F32, (1,)),
    ("avx512", "awq", False, F32, (3, 40)),
    ("avx512", "gptq", True, F32, (3,)),
    ("avx512", "nvfp4", False, F32, (3,)),
    ("avx512", "q4_0", False, F32, (7, 6, 5)),
    ("avx512", "q8_0", True, F32, (3,)),
    ("avx512", "inline f32", False, BF16, (1,)),
    ("avx512", "block fp8", False, F32, (1,)),
    ("avx512", "two bits", False, F32, (3,)),
    ("avx512", "signed", False, F32, (3,)),
    ("avx512", "from an odd nibble", False, F32, (1,)),
    ("amx", "int8", False, BF16, (40,)),
    ("amx", "awq", False, BF16, (40,)),
    ("sse2", "table", True, F32, (3,)),
    ("sse2", "int8", False, F32, (1,)),
    ("clang", "q8_0", False, F32, (1,)),
    ("clang", "mxfp4", False, F32, (3,)),
    ("clang", "awq", False, F16, (40,)),
]


@pytest.mark.parametrize(("processor", "name", "transposed", "dtype", "rows"), CASES, ids=str)
def test_products_are_exact_and_stay_in_bounds(monkeypatch, processor, name, transposed, dtype, rows):
    processors.use(monkeypatch, processor)
    layout = LAYOUTS[name]
    function, tensors = product_with(layout, transposed), layout.tensors()
    fused = postlude.jit(function)
    for m in rows:
        x = at_the_end_of_memory(integers(m, layout.n if transposed else layout.k, dtype=dtype))
        mainloop = "register tiles" if m == 40 else "tiles of"
        assert_decodes(fused, x, *tensors, saying=mainloop)
        assert transposed or layout.along in str(fused.explain(x, *tensors))
        for found in under_each_blocking(fused, x, *tensors, count=2):
            assert_same(found, exactly(function, x, *tensors))


@pytest.mark.parametrize(("processor", "dtype"), [("avx2", E4M3), ("avx512", E5M2)])
def test_every_fp8_value(monkeypatch, processor, dtype):
    processors.use(monkeypatch, processor)
    # Each column holds one code, at its own place along K, among zeros.
    weight = torch.arange(256, dtype=U8).diag().view(dtype)
    fused = postlude.jit(lambda x, weight, scale: x @ (weight.float() * scale).T)
    inputs = torch.ones(1, 256), weight, scales(256, 1)
    assert_decodes(fused, *inputs)
    assert_same(fused(*inputs), (weight.float() * inputs[2]).diag()[None])


def scaled_by_exp2(x, packed, exponents):
    """As MXFP4 is usually spelled. Its fields of 2 stand for 1."""
    values = fields(packed, 4) / 2
    return x @ (values * in_groups(values, (exponents - 127.0).exp2())).T


@pytest.mark.parametrize("function", [product_with(LAYOUTS["mxfp4"], False), scaled_by_exp2], ids=["bits", "exp2"])
def test_every_power_of_two_as_a_scale(function):
    exponents = torch.arange(256, dtype=U8)[:, None].expand(-1, 2).contiguous()
    ones = torch.full((256, 32), 0x22, dtype=U8)
    fused = postlude.jit(function)
    x = torch.full((1, 64), 1 / 64)
    assert_decodes(fused, x, ones, exponents)
    assert_same(fused(x, ones, exponents), (exponents[:, 0] - 127.0).exp2()[None])


def test_every_float16_as_an_inline_scale():
    scale = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(F16)
    blocks = torch.cat([scale[:, None].view(U8), torch.ones(2**16, 32, dtype=U8)], -1).repeat(1, 2)
    fused, x = postlude.jit(product_with(LAYOUTS["q8_0"], False)), torch.full((1, 64), 1 / 64)
    assert_decodes(fused, x, blocks, saying=INLINE)
    assert_same(fused(x, blocks), scale.float()[None])


@pytest.mark.parametrize(
    ("scale_of", "is_inline"),
    [
        (lambda x, other: x[:, :, 1:, :2].view(F16), True),
        (lambda x, other: other[:, :, :-1, :2].view(F16), False),
        (lambda x, other: x[:, :, :-1, :2].flip(-1).view(F16), False),
        (lambda x, other: x[:, :, :-1, :2].view(F16).flip(2), False),
        (lambda x, other: x[:, :1, :-1, :2].view(F16), False),
        (lambda x, other: x[:1, :, :-1, :2].view(F16), False),
        (lambda x, other: (x[:, :, :-1, :2] & 0xF0).view(F16), False),
        (lambda x, other: x[:, :, :-1, :2].view(F16).abs(), False),
    ],
    ids=["next block", "other tensor", "swapped bytes", "reversed", "first row", "first matrix", "masked", "computed"],
)
def test_only_a_scale_that_moves_with_its_fields_is_inline(scale_of, is_inline):
    def function(x, blocks, other):
        return x @ (blocks[:, :, :-1, 2:].view(I8).float() * scale_of(blocks, other)).flatten(-2).mT

    blocks = gguf(2 * 5, 128, 32)[0].view(2, 5, 4, 34)
    inputs = integers(2, 1, 96), blocks, blocks.flip(1)
    assert_decodes(postlude.jit(function), *inputs)
    assert (INLINE in str(postlude.jit(function).explain(*inputs))) == is_inline
    if is_inline:
        assert_same(postlude.jit(function)(*inputs), function(*inputs))


def halves(y):
    low, high = y.chunk(2, -1)
    return low * high


def neighbours(y):
    return y[:, ::2] - y[:, 1::2]


def groups(y):
    return y[:, 3:63].unflatten(-1, (3, 20)).amax(-1)


@pytest.mark.parametrize(
    ("epilogue", "name", "rows"),
    [(halves, "awq", 3), (neighbours, "gptq", 3), (neighbours, "awq", 40), (groups, "gptq", 3), (groups, "int4", 40)],
)
def test_columns_that_start_anywhere_and_skip(epilogue, name, rows):
    layout = LAYOUTS[name]
    linear = product_with(layout, False)
    inputs = integers(rows, layout.k, bound=1), *layout.tensors()
    fused = postlude.jit(lambda *inputs: epilogue(linear(*inputs)))
    assert_decodes(fused, *inputs)
    for found in under_each_blocking(fused, *inputs):
        assert_same(found, epilogue(exactly(linear, *inputs)))


@pytest.mark.parametrize(("name", "rows"), [("int4", 3), ("awq", 3), ("int4", 40)])
def test_slices_of_k(name, rows):
    if torch.get_num_threads() < 2:
        pytest.skip("needs two threads")
    layout = dataclasses.replace(LAYOUTS[name], n=24, k=3 * 2944)
    function, inputs = product_with(layout, False), (integers(rows, layout.k), *layout.tensors())
    fused = postlude.jit(function)
    sliced = next(name for name in fused._request(*inputs).launches()[0].schedules if not name.endswith("/1"))
    fused = fused._with_switches(schedule=sliced)
    assert_decodes(fused, *inputs, saying="slices of K")
    assert_same(fused(*inputs), exactly(function, *inputs))


@pytest.mark.parametrize("rows", [3, 40])
def test_matrices_that_share_their_fields_and_differ_in_their_scales(rows):
    def function(x, packed, scale):
        return x @ ((fields(packed, 4) - 8) * scale).mT

    inputs = integers(3, rows, 64), words(20, 8), scales(3, 20, 1)
    fused = postlude.jit(function)
    assert_decodes(fused, *inputs)
    assert_same(fused(*inputs), function(*inputs))


@pytest.mark.parametrize("rows", [9, 200])
def test_groups_of_rows(rows):
    def function(x, ends, packed, scale):
        return x @ postlude.grouped(formats.int4(packed, scale).mT, ends)

    ends = torch.tensor([1, 1, rows - 2, rows - 1], dtype=torch.int32)
    inputs = integers(rows, 128), ends, words(4, 21, 16), scales(4, 21, 2)
    fused = postlude.jit(function)
    assert_decodes(fused, *inputs)
    assert_same(fused(*inputs), postlude.jit(function, target="reference")(*inputs))


def siblings(first, second):
    """A layer over two weights, and their tensors."""
    gate, up = LAYOUTS[first], LAYOUTS[second]
    tensors = gate.draw(88, 192), up.draw(88, 192)
    count = len(tensors[0])

    def function(x, *tensors):
        return product_with(gate, False)(x, *tensors[:count]) - product_with(up, False)(x, *tensors[count:])

    return function, [*tensors[0], *tensors[1]]


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [("int4", "int4", 3), ("gptq", "int4", 7), ("int4", "q4_0", 1), ("int8", "awq", 40)],
)
def test_siblings_have_their_own_weights(first, second, rows):
    function, tensors = siblings(first, second)
    fused, x = postlude.jit(function), integers(rows, 192)
    assert_decodes(fused, x, *tensors)
    for found in under_each_blocking(fused, x, *tensors):
        assert_same(found, exactly(function, x, *tensors))


def test_only_the_weight_of_two_scaled_operands_is_decoded():
    def function(x, x_scales, *weight):
        return formats.block_fp8(x, x_scales, block=(1, 128), dtype=F32) @ LAYOUTS["block fp8"].decode(*weight).T

    inputs = integers(5, 300).to(E4M3), scales(5, 3), *LAYOUTS["block fp8"].tensors()
    fused = postlude.jit(function)
    report = fused.explain(*inputs)
    assert "decoding" in str(report) and report.workspace_bytes < 150 * 300
    assert_same(fused(*inputs), function(*inputs))


def test_a_float64_product_stores_its_weight():
    function, inputs = product_with(LAYOUTS["int8"], False), (integers(3, 301).double(), *LAYOUTS["int8"].tensors())
    fused = postlude.jit(function)
    assert "float64 product" in str(fused.explain(*inputs))
    assert_same(fused(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("compiler", "first", "second"),
    [
        ("g++", "int4", "awq"),
        pytest.param(test_neon.GCC, "table", "q8_0", marks=test_neon.pytestmark),
        pytest.param(test_neon.CLANG, "awq", "nvfp4", marks=test_neon.pytestmark),
    ],
)
def test_exports_and_neon(monkeypatch, tmp_path, compiler, first, second):
    if not shutil.which(compiler.split()[0]):
        pytest.skip("needs that compiler")
    function, tensors = siblings(first, second)
    run = test_neon.exported(monkeypatch, tmp_path, postlude.jit)
    for m in (40, 1, 7):
        x = integers(m, 192)
        expected = exactly(function, x, *tensors)
        assert_same(run(function, [x, *tensors], [expected], compiler)[0], expected)
    assert "decode_by_fields" in (tmp_path / "exported.cpp").read_text()
