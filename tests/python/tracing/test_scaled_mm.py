"""`_scaled_mm` and `F.scaled_mm`. PyTorch runs their block scales only on Hopper, so most truths are our own."""

import pytest
import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import check_accuracy, relative_error
from postlude import formats

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The extents of a block along an operand's lines and along K. None is all of them.
BLOCKS = {"TensorWise": (None, None), "RowWise": (1, None), "BlockWise1x128": (1, 128), "BlockWise128x128": (128, 128)}
BLOCK_PAIRS = [
    ("BlockWise1x128", "BlockWise128x128"),
    ("BlockWise1x128", "BlockWise1x128"),
    ("BlockWise128x128", "BlockWise1x128"),
]
PAIRS = [("TensorWise", "TensorWise"), ("RowWise", "RowWise"), *BLOCK_PAIRS]
needs_recipes = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="needs PyTorch 2.10")


def operand(lines, k, recipe, dtype=E4M3, exact=True):
    """(lines, K) values, their scales, and the two multiplied. If `exact`, sums of those are exact in any order."""
    values = (integers(lines, k, bound=2) if exact else torch.randn(lines, k)).to(dtype)
    rows, columns = (torch.arange(n) // (size or n) for n, size in zip((lines, k), BLOCKS[recipe], strict=True))
    shape = int(rows[-1]) + 1, int(columns[-1]) + 1
    scales = 2 ** integers(*shape, bound=2) if exact else torch.rand(shape) + 0.5
    return values, scales, values.double() * scales[rows][:, columns]


def by_shape(*recipes):
    def multiply(x, x_scales, weight, scales, bias=None, dtype=torch.float32):
        x_scales, scales = (
            each.T.contiguous().T if recipe == "BlockWise1x128" else each
            for each, recipe in zip((x_scales, scales), recipes, strict=True)
        )
        return torch._scaled_mm(x, weight.T, x_scales, scales.T, bias, out_dtype=dtype)

    return multiply


def by_recipe(first, second):
    def laid_out(scales, recipe):
        if recipe == "BlockWise128x128":
            return F.pad(scales, (0, -scales.shape[1] % 4), value=torch.nan).T
        return scales.T.contiguous().T if recipe == "BlockWise1x128" else scales

    def multiply(x, x_scales, weight, scales, bias=None, dtype=torch.float32):
        scales = scales.T if second == "RowWise" else laid_out(scales, second)
        a, b = getattr(F.ScalingType, first), getattr(F.ScalingType, second)
        return F.scaled_mm(x, weight.T, laid_out(x_scales, first), a, scales, b, bias=bias, output_dtype=dtype)

    return multiply


each_spelling = pytest.mark.parametrize("spelling", [by_shape, pytest.param(by_recipe, marks=needs_recipes)])


@each_spelling
@pytest.mark.parametrize("recipes", PAIRS, ids="-".join)
def test_each_pair_of_recipes_with_partial_blocks(target, spelling, recipes):
    (*a, left), (*b, right), bias = operand(131, 272, recipes[0]), operand(144, 272, recipes[1]), integers(144)
    assert_same(target.jit(spelling(*recipes))(*target.put(*a, *b, bias)), (left @ right.T + bias).float())


@each_spelling
@pytest.mark.parametrize("recipes", BLOCK_PAIRS, ids="-".join)
def test_shapes_at_which_layouts_coincide(spelling, recipes):
    multiply = postlude.jit(spelling(*recipes), target="reference")
    for m, n, k in [(1, 16, 16), (1, 144, 256), (2, 2, 256), (130, 144, 128), (3, 1, 384), (130, 512, 512)]:
        (*a, left), (*b, right) = operand(m, k, recipes[0]), operand(n, k, recipes[1])
        assert_same(multiply(*a, *b), (left @ right.T).float())


@each_spelling
def test_a_new_count_of_rows_is_not_traced(spelling, traces):
    multiply, (*b, right) = (
        postlude.jit(spelling(*BLOCK_PAIRS[0]), target="reference"),
        operand(16, 384, "BlockWise128x128"),
    )
    for m in (5, 7, 130):
        *a, left = operand(m, 384, "BlockWise1x128")
        assert_same(multiply(*a, *b), (left @ right.T).float())
    assert len(traces) == 1


@each_spelling
def test_block_scales_are_as_accurate_as_their_plain_spelling(target, spelling):
    (*a, left), (*b, right) = (operand(n, 400, x, exact=False) for n, x in zip((70, 144), BLOCK_PAIRS[0], strict=True))
    found = target.jit(spelling(*BLOCK_PAIRS[0]))(*target.put(*a, *b), dtype=torch.bfloat16)
    check_accuracy(found.cpu(), F.linear(formats.block_fp8(*a, block=(1, 128)), formats.block_fp8(*b)), left @ right.T)


@each_spelling
@pytest.mark.parametrize("dtypes", [(E5M2, E4M3), (E4M3, E5M2)], ids=str)
@pytest.mark.parametrize("recipes", [PAIRS[1], BLOCK_PAIRS[0]], ids="-".join)
def test_the_two_fp8_formats_together(target, spelling, dtypes, recipes):
    """Every finite value of one format is multiplied by a 1 of the other, so each must arrive exactly."""
    every = [torch.arange(256).byte().view(dtype).float().nan_to_num(0, 0, 0) for dtype in dtypes]
    x = torch.block_diag(every[0].view(16, 16), torch.eye(16)).to(dtypes[0])
    weight = torch.block_diag(torch.eye(16), every[1].view(16, 16)).to(dtypes[1])
    x_scales, scales = torch.full((32, 1), 2.0), torch.ones(32 if recipes[1] == "RowWise" else 1, 1)
    if recipes[1] != "RowWise":  # a second block of K, since one would be taken for scales of whole rows
        x, weight = (F.pad(each.float(), (0, 112)).to(each.dtype) for each in (x, weight))
        x_scales, scales = x_scales.repeat(1, 2), scales.repeat(1, 2)
    found = target.jit(spelling(*recipes))(*target.put(x, x_scales, weight, scales))
    assert_same(found, 2 * x.float() @ weight.float().T)


@each_spelling
@pytest.mark.parametrize("recipes", PAIRS, ids="-".join)
def test_pytorch_reads_the_layouts_alike(hopper, spelling, recipes):
    (*a, _), (*b, _) = operand(256, 512, recipes[0]), operand(384, 512, recipes[1])
    multiply, inputs = spelling(*recipes), hopper.put(*a, *b)
    found, expected = hopper.jit(multiply)(*inputs, dtype=torch.bfloat16), multiply(*inputs, dtype=torch.bfloat16)
    assert relative_error(found, expected) < 2**-8


@each_spelling
@pytest.mark.parametrize("recipes", PAIRS, ids="-".join)
def test_pytorch_takes_these_layouts(spelling, recipes):
    """Its meta function checks them, and needs no GPU."""
    (*a, _), (*b, _) = operand(256, 512, recipes[0]), operand(384, 512, recipes[1])
    assert spelling(*recipes)(*(x.to("meta") for x in (*a, *b))).shape == (256, 384)


@each_spelling
@pytest.mark.parametrize(("side", "shape"), [("a", (5, 2)), ("a", (4, 3)), ("b", (3, 3)), ("b", (2, 5))])
def test_scales_of_a_wrong_shape_are_named(spelling, side, shape):
    (x, x_scales, _), (weight, scales, _) = operand(5, 384, "BlockWise1x128"), operand(144, 384, "BlockWise128x128")
    inputs = (x, torch.ones(shape), weight, scales) if side == "a" else (x, x_scales, weight, torch.ones(shape))
    wanted = r"\(5, 3\)" if side == "a" else r"\([34], 2\)"
    with pytest.raises(RuntimeError, match=f"scale_{side} has shape .* does not fit {side} .*{wanted}") as raised:
        postlude.jit(spelling(*BLOCK_PAIRS[0]))(*inputs)
    assert isinstance(raised.value, postlude.ArgumentError)


@each_spelling
def test_wrong_dtypes_are_named(spelling):
    multiply, (x, scales, _) = postlude.jit(spelling(*PAIRS[1])), operand(16, 32, "RowWise")
    with pytest.raises(postlude.ArgumentError, match="b must be an fp8 matrix, not bfloat16"):
        multiply(x, scales, x.bfloat16(), scales)
    with pytest.raises(postlude.UnsupportedError, match="scale_a must be float32, not float16"):
        multiply(x, scales.half(), x, scales)


@needs_recipes
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda scale: {"scale_recipe_a": F.ScalingType.BlockWise1x32}, "BlockWise1x32 is not supported"),
        (lambda scale: {"swizzle_b": F.SwizzleType.SWIZZLE_32_4_4}, "swizzled scales are not supported"),
        (lambda scale: {"contraction_dim": (0, 0)}, r"contraction_dim=\(0, 0\) is not supported"),
        (lambda scale: {"scale_b": [scale, scale]}, "b must have one scale and one recipe, not 2 and 1"),
    ],
)
def test_other_recipes_are_refused_by_name(options, message):
    def multiply(x, scale):
        whole = F.ScalingType.TensorWise
        usual = {"scale_a": scale, "scale_recipe_a": whole, "scale_b": scale, "scale_recipe_b": whole}
        return F.scaled_mm(x, x.T, **usual | options(scale))

    with pytest.raises(postlude.UnsupportedError, match=message):
        postlude.jit(multiply)(*operand(16, 16, "TensorWise")[:2])
