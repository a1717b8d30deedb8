"""Quantised weights as plain PyTorch: from the tensors that a checkpoint stores, to the (N, K) weight.

Each function rounds once, to `dtype`, and all but NF4's also take a stack of weights, as experts have. The compiler
knows none of them by name, so any other spelling of the same arithmetic compiles alike.
"""

# PyTorch is imported inside the functions, since importing Postlude imports no framework. No function makes a tensor
# from a list, since a CUDA graph cannot capture that copy from the host.

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch import dtype as DType

__all__ = [
    "awq",
    "block_fp8",
    "gptq",
    "int4",
    "int8",
    "mxfp4",
    "nf4",
    "nf4_peaks",
    "nvfp4",
    "q4_0",
    "q6_k_as_int8",
    "q8_0",
]


def __dir__() -> list[str]:
    return __all__


def int4(packed: Tensor, scales: Tensor, zeros: Tensor | None = None, *, dtype: DType | None = None) -> Tensor:
    """compressed-tensors' four-bit integers, in the scales' dtype by default.

    Args:
        packed: `weight_packed`, int32 (N, K/8).
        scales: `weight_scale`, (N, groups), or one for the tensor.
        zeros: `weight_zero_point`, int32 (N/8 rounded up, groups), if the weight is asymmetric.
    """
    return _scale_packed(packed, 4, scales, zeros, dtype)


def int8(weight: Tensor, scales: Tensor, zeros: Tensor | None = None, *, dtype: DType | None = None) -> Tensor:
    """Eight-bit integers, in the scales' dtype by default.

    Args:
        weight: int8 or uint8 (N, K); or int32 (N, K/4), as compressed-tensors packs it for 16-bit activations.
        scales: (N, groups); (N, 1) or (N,) for each channel; or one for the tensor.
        zeros: Integers of the scales' shape, if the weight is asymmetric. They are packed along N if it is packed.
    """
    if weight.dtype.itemsize == 4 and not weight.is_floating_point():
        return _scale_packed(weight, 8, scales, zeros, dtype)
    return _scale_groups(weight, scales, zeros, dtype)


def gptq(
    packed: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None = None, *, dtype: DType | None = None
) -> Tensor:
    """GPTQ's four-bit integers, in the scales' dtype by default.

    Args:
        packed: `qweight`, int32 (K/8, N).
        scales: (groups, N).
        zeros: `qzeros`, int32 (groups, N/8).
        g_idx: The group of each k. Leave it out if the groups are equal and in order, as they are without `desc_act`.
    """
    values = _fields(packed.mT).flatten(-2)
    # Zero points are stored less one, in four bits, so 0 is stored as 15.
    points = ((_fields(zeros).flatten(-2) + 1) & 15).expand(scales.shape)
    if g_idx is not None:
        g_idx = g_idx.expand(values.shape[-1])
        scales, points = scales.index_select(-2, g_idx), points.index_select(-2, g_idx)
    return _scale_groups(values, scales.mT, points.mT, dtype)


def awq(packed: Tensor, scales: Tensor, zeros: Tensor, *, dtype: DType | None = None) -> Tensor:
    """AWQ's four-bit integers, in its GEMM layout, and in the scales' dtype by default.

    Args:
        packed: `qweight`, int32 (K, N/8).
        scales: (groups, N).
        zeros: `qzeros`, int32 (groups, N/8).
    """

    def unpacked(words: Tensor) -> Tensor:
        # A word's low half holds columns 0, 2, 4 and 6, and its high half the odd ones.
        return _cut(_fields(words), 2, 4).mT.flatten(-3).mT

    return _scale_groups(unpacked(packed), scales.mT, unpacked(zeros), dtype)


def mxfp4(blocks: Tensor, exponents: Tensor, *, dtype: DType | None = None) -> Tensor:
    """Four-bit floats with a power of two for each 32, in bfloat16 by default.

    Args:
        blocks: uint8 (N, K/32, 16), as gpt-oss has them, or (N, K/2).
        exponents: uint8 (N, K/32), biased by 127.
    """
    import torch

    packed = blocks.flatten(-2) if blocks.ndim > exponents.ndim else blocks
    # The scale is built from its bits, since a GPU's exp2 is not exact for the exponent 0, which is a subnormal number.
    scales = (exponents.view(torch.uint8).to(torch.int16) << 7).clamp(min=64).view(torch.bfloat16)
    return _scale_e2m1(packed, scales.to(_wide(dtype)), 32, dtype)


def nvfp4(
    packed: Tensor,
    scales: Tensor,
    *,
    multiplier: Tensor | float | None = None,
    divisor: Tensor | float | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """Four-bit floats with an fp8 scale for each 16 and a float32 one for the tensor, in bfloat16 by default.

    Args:
        packed: uint8 (N, K/2).
        scales: e4m3 (N, K/16).
        multiplier: The tensor's scale, as ModelOpt (`weight_scale_2`) and torchao (`per_tensor_scale`) store it.
        divisor: The tensor's scale, as compressed-tensors stores it (`weight_global_scale`).
    """
    scales = scales.to(_wide(dtype))
    if multiplier is not None:
        scales = scales * _for_each_weight(multiplier, scales)
    if divisor is not None:
        scales = scales / _for_each_weight(divisor, scales)
    return _scale_e2m1(packed, scales, 16, dtype)


def nf4(
    packed: Tensor, peaks: Tensor, table: Tensor, shape: Sequence[int], *, block: int = 64, dtype: DType | None = None
) -> Tensor:
    """bitsandbytes' four-bit indices into a table, in bfloat16 by default. Its FP4 differs only in the table.

    Args:
        packed: `weight`, with two indices to a byte, over the flattened weight.
        peaks: `absmax`, float32, one for each `block` of the flattened weight. If it is uint8, see `nf4_peaks`.
        table: `quant_map`, float32 (16,).
        shape: (N, K).
    """
    import torch

    if not peaks.is_floating_point():
        raise TypeError("these peaks are quantised themselves; decode them with formats.nf4_peaks")
    count = math.prod(list(shape))
    indices = _fields(packed.flatten().view(torch.uint8)).flip(-1).flatten()  # the high nibble comes first
    # The bytes may be padded to a whole element of a wider dtype, which is how sharded training stores them.
    values = table[_trimmed(indices, count, 2 * packed.dtype.itemsize).int()]
    return _rounded(_scale_blocks(values.to(_wide(dtype)), peaks, (block,)), dtype).view(*shape)


def nf4_peaks(codes: Tensor, peaks: Tensor, table: Tensor, offset: Tensor | float, *, block: int = 256) -> Tensor:
    """The float32 peaks for `nf4`, from a checkpoint with double quantisation.

    Args:
        codes: `absmax`, uint8.
        peaks: `nested_absmax`, float32, one for each `block` of codes.
        table: `nested_quant_map`, float32 (256,).
        offset: `nested_offset`.
    """
    return _scale_blocks(table[codes.int()], peaks, (block,)) + offset


def q4_0(blocks: Tensor, *, dtype: DType | None = None) -> Tensor:
    """GGUF's Q4_0, from uint8 (N, K/32 * 18), in bfloat16 by default."""
    scales, packed = _gguf_blocks(blocks, 16)
    values = _fields(packed).mT.flatten(-2)  # byte j holds weights j and j + 16
    return _rounded((values.to(_wide(dtype)) - 8) * scales, dtype).flatten(-2)


def q8_0(blocks: Tensor, *, dtype: DType | None = None) -> Tensor:
    """GGUF's Q8_0, from uint8 (N, K/32 * 34), in bfloat16 by default."""
    import torch

    scales, values = _gguf_blocks(blocks, 32)
    return _rounded(values.view(torch.int8).to(_wide(dtype)) * scales, dtype).flatten(-2)


def q6_k_as_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 weight (N, K) and float32 scales (N, K/16) for `int8` that equal GGUF's Q6_K, uint8 (N, K/256 * 210).

    Call it once, on loading. A product cannot decode Q6_K as it is stored, since each weight's bits lie in two bytes.
    """
    import torch

    low, high, scales, factor = _cut(blocks, -1, 210).split([128, 64, 16, 2], -1)
    # In each half of a block, field f of byte j is for weight j + f * (that half's count of bytes).
    low, high = _fields(_cut(low, 2, 64)).mT.flatten(-4), _fields(_cut(high, 2, 32), 2).mT.flatten(-4)
    scales = scales.view(torch.int8).float() * factor.view(torch.float16).float()
    return (low | high << 4).view(torch.int8) - 32, scales.flatten(-2)


def block_fp8(
    values: Tensor, scales: Tensor, *, block: Sequence[int] = (128, 128), dtype: DType | None = None
) -> Tensor:
    """DeepSeek's fp8, in bfloat16 by default. The last block along each dimension may be partial.

    Args:
        values: fp8 (N, K), or activations (M, K).
        scales: `weight_scale_inv`, which multiplies despite its name; one for each block.
        block: A block's extents in the last dimensions. Activations have (1, 128).
    """
    return _rounded(_scale_blocks(values.to(_wide(dtype)), scales, block), dtype)


def _wide(dtype: DType | None) -> DType:
    """The dtype to compute in, before rounding to `dtype`."""
    import torch

    return torch.float64 if dtype == torch.float64 else torch.float32


def _rounded(x: Tensor, dtype: DType | None) -> Tensor:
    return x.bfloat16() if dtype is None else x.to(dtype)


def _cut(x: Tensor, count: int, size: int) -> Tensor:
    """Cuts the last dimension into `count` pieces of `size`, either of which may be -1."""
    pieces: Tensor = x.unflatten(-1, (count, size))
    return pieces


def _fields(words: Tensor, bits: int = 4) -> Tensor:
    """Adds a last dimension of each word's fields, the lowest first."""
    import torch

    if isinstance(words, torch.Tensor) and words.is_floating_point():  # a proxy from torch.fx has no dtype
        raise TypeError(f"packed weights and zero points are integers, not {words.dtype}; check the arguments' order")
    shifts = torch.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype, device=words.device)
    return (words[..., None] >> shifts) & ((1 << bits) - 1)


def _trimmed(x: Tensor, count: int, multiple: int) -> Tensor:
    """The first `count` of the last dimension, which must be that count rounded up to `multiple`."""
    return x.expand(*x.shape[:-1], (count + multiple - 1) // multiple * multiple)[..., :count]


def _for_each_weight(scale: Tensor | float, scales: Tensor) -> Tensor | float:
    """Lines up one scale, or one for each weight of a stack, with the scales of the weights' groups."""
    if isinstance(scale, int | float):
        return scale
    return scale.reshape((*scale.shape, 1, 1) if scale.numel() > 1 else ()).expand(*scales.shape[:-2], 1, 1)


def _scale_packed(packed: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, dtype: DType | None) -> Tensor:
    """compressed-tensors stores weights and zero points alike with half of their range added."""
    values = _fields(packed, bits).flatten(-2)
    if zeros is None:
        return _scale_groups(values, scales, 2 ** (bits - 1), dtype)
    points = _trimmed(_fields(zeros.mT, bits).flatten(-2), packed.shape[-2], 8 * zeros.dtype.itemsize // bits)
    return _scale_groups(values, scales, points.mT, dtype)


def _scale_groups(values: Tensor, scales: Tensor, zeros: Tensor | int | None, dtype: DType | None) -> Tensor:
    """`(values - zeros) * scales`, where the scales' last dimension cuts the values' into equal groups."""
    import torch

    dtype = dtype or scales.dtype
    # Every float of 16 bits holds the difference of two bytes, so only the product rounds.
    held = torch.promote_types(scales.dtype, dtype)
    missing = (1,) * (values.ndim - scales.ndim)
    count = 1 if missing else scales.shape[-1]

    def for_each_group(x: Tensor) -> Tensor:
        return x.reshape((*x.shape, *missing)).expand(*values.shape[:-1], count).to(held)[..., None]

    groups = _cut(values.to(held), count, -1)
    if zeros is not None:
        groups = groups - (zeros if isinstance(zeros, int) else for_each_group(zeros))
    return (groups * for_each_group(scales)).flatten(-2).to(dtype)


def _scale_blocks(values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """`values * scales`, with a scale for each block of the last dimensions, whole or partial."""
    dims = range(-len(block), 0)
    # Without this check of their shape, surplus scales would be cut off unnoticed.
    counts = [(values.shape[dim] + block[dim] - 1) // block[dim] for dim in dims]
    scales = scales.expand(*values.shape[: -len(block)], *counts).to(values.dtype)
    for dim in dims:
        if block[dim] > 1:
            scales = scales.repeat_interleave(block[dim], dim).narrow(dim, 0, values.shape[dim])
    return values * scales


def _scale_e2m1(packed: Tensor, scales: Tensor, size: int, dtype: DType | None) -> Tensor:
    """The four-bit floats in `packed`, times a scale for each `size` of them."""
    fields = _cut(_fields(packed).flatten(-2), -1, size)
    # The low three bits count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth is the sign.
    steps = (fields & 7).to(scales.dtype)
    magnitudes = (steps * 0.5).maximum(steps - 2).maximum(steps * 2 - 8)
    values = magnitudes.where(fields < 8, -magnitudes)
    return _rounded(values * scales.expand(values.shape[:-1])[..., None], dtype).flatten(-2)


def _gguf_blocks(blocks: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each block's float16 scale, and the `size` bytes that follow it."""
    import torch

    if not isinstance(blocks, (torch.Tensor, torch.fx.Proxy)):
        raise TypeError(f"GGUF blocks must be a tensor, not {blocks.__class__.__name__}; use torch.from_numpy")
    if isinstance(blocks, torch.Tensor) and (blocks.dtype.itemsize != 1 or blocks.shape[-1] % (2 + size)):
        raise RuntimeError(
            f"this GGUF type has blocks whose size is {2 + size} bytes, and a row of {blocks.shape[-1]} {blocks.dtype} "
            "is not made of those; check the tensor's type in the file"
        )
    blocks = _cut(blocks, -1, 2 + size)
    return blocks[..., :2].view(torch.float16), blocks[..., 2:]
