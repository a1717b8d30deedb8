"""The layouts in which `_scaled_mm` and `F.scaled_mm` take the scales of an fp8 operand."""

import dataclasses
from collections.abc import Sequence

from postlude import _core
from postlude._core import Value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace import composites
from postlude._trace.views import Span, take

_BLOCK = 128
# PyTorch's `ScalingType`, by number.
_RECIPES = ("TensorWise", "RowWise", "BlockWise1x16", "BlockWise1x32", "BlockWise1x128", "BlockWise128x128")


@dataclasses.dataclass(frozen=True)
class Scales:
    """Along each of the operand's dimensions, `values` broadcasts, or has one scale for each `block` elements."""

    values: Value
    block: tuple[int, int] = (1, 1)

    @property
    def has_blocks(self) -> bool:
        return self.block != (1, 1)

    def spread(self, operand: Value) -> Value:
        """A scale for each of the operand's elements. The last block along a dimension may be partial."""
        values = composites.repeat(self.values, self.block, each_element=True)
        for dim, size in enumerate(self.block):
            if size > 1:
                values = take(values, dim, Span(0, operand.shape[dim]))
        return values


def _blocks_in(extent: int, size: int = _BLOCK) -> int:
    return (extent + size - 1) // size


def _check_types(side: str, operand: Value, scale: Value) -> None:
    if len(operand.shape) != 2 or not operand.dtype.startswith("float8"):
        raise ArgumentError(f"{side} must be an fp8 matrix, not {operand.dtype} {tuple(operand.shape)}")
    if scale.dtype != "float32":
        raise UnsupportedError(f"scale_{side} must be float32, not {scale.dtype}; multiply {side} by it plainly")


def _is_single(scale: Value) -> bool:
    return all(extent == 1 for extent in scale.shape)


def _shape_for_lines(side: str, operand: Value) -> list[int]:
    return [operand.shape[0], 1] if side == "a" else [1, operand.shape[1]]


def _has_shape(scale: Value, shape: Sequence[int]) -> bool:
    return len(scale.shape) == len(shape) and scale.shape == list(shape)


def scales_by_shape(side: str, operand: Value, scale: Value) -> Scales:
    """For `_scaled_mm`, whose scales are oriented as their operand is. `side` is "a" or "b"."""
    _check_types(side, operand, scale)
    lines = _shape_for_lines(side, operand)
    if _has_shape(scale, lines):
        return Scales(scale)
    if _is_single(scale):
        return Scales(_core.reshape(scale, []))
    blocks = [(1, _BLOCK) if side == "a" else (_BLOCK, 1), (_BLOCK, _BLOCK)]
    shapes = [tuple(map(_blocks_in, operand.shape, block)) for block in blocks]
    for block, shape in zip(blocks, shapes, strict=True):
        if _has_shape(scale, shape):
            return Scales(scale, block)
    raise ArgumentError(
        f"scale_{side} has shape {tuple(scale.shape)}, which does not fit {side} {tuple(operand.shape)}; it must be "
        f"one number, {tuple(lines)} for each {'row' if side == 'a' else 'column'}, {shapes[0]} for each 128 along K, "
        f"or {shapes[1]} for blocks of 128x128"
    )


def scales_by_recipe(side: str, operand: Value, scales: Sequence[Value], recipes: Sequence[int]) -> Scales:
    """For `F.scaled_mm`, whose scales for blocks are oriented by their recipe, whichever operand they are for."""
    if len(scales) != 1 or len(recipes) != 1:
        raise UnsupportedError(f"{side} must have one scale and one recipe, not {len(scales)} and {len(recipes)}")
    scale, recipe = scales[0], dict(enumerate(_RECIPES)).get(recipes[0], f"recipe {recipes[0]}")
    _check_types(side, operand, scale)
    is_a = side == "a"
    lines, k = operand.shape if is_a else reversed(operand.shape)

    def require(*shape: int) -> None:
        if not _has_shape(scale, shape):
            raise ArgumentError(
                f"scale_{side} has shape {tuple(scale.shape)}, which does not fit {side} {tuple(operand.shape)}; "
                f"for {recipe} it must be {shape}"
            )

    if recipe == "TensorWise":
        if not _is_single(scale):
            require()
        return Scales(_core.reshape(scale, []))
    if recipe == "RowWise":
        shape = _shape_for_lines(side, operand)
        if not _has_shape(scale, [lines]):
            require(*shape)
        return Scales(_core.reshape(scale, shape))
    if recipe == "BlockWise1x128":
        require(lines, _blocks_in(k))
        return Scales(scale, (1, _BLOCK)) if is_a else Scales(_core.permute(scale, [1, 0]), (_BLOCK, 1))
    if recipe == "BlockWise128x128":
        # K comes first, and cuBLAS has its count of blocks padded to a multiple of 4.
        require(_blocks_in(_blocks_in(k), 4) * 4, _blocks_in(lines))
        used = take(scale, 0, Span(0, _blocks_in(k)))
        return Scales(_core.permute(used, [1, 0]) if is_a else used, (_BLOCK, _BLOCK))
    raise UnsupportedError(f"{recipe} is not supported; multiply {side} by its scales plainly")
