"""Seeded random weights in each layout of `postlude.formats`, for tests and benchmarks.

The bits are uniform, and the scales give a linear layer results of about its inputs' size.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from postlude import formats


class Draw:
    """Random tensors for an (N, K) weight."""

    def __init__(self, n: int, k: int, group: int, device: str, dtype: torch.dtype, seed: int) -> None:
        self.n, self.k, self.group, self.device, self.dtype = n, k, group, device, dtype
        self.groups = blocks(k, group)
        generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
        self._options: dict[str, Any] = {"device": device, "generator": generator}

    def bits(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8, **self._options).view(dtype)

    def words(self, *shape: int) -> Tensor:
        return self.bits(*shape, dtype=torch.int32)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._options)

    def around(self, middle: float, *shape: int) -> Tensor:
        return (torch.rand(shape, **self._options) + 0.5) * middle

    def scales(self, spread: float, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For stored values whose root mean square is `spread`."""
        return self.around(self.k**-0.5 / spread, *shape).to(dtype or self.dtype)

    def shuffled_groups(self) -> Tensor:
        return (torch.randperm(self.k, **self._options) // self.group).int()

    def table(self, count: int) -> Tensor:
        """From -1 to 1, and denser near 0, as bitsandbytes' tables are."""
        return (torch.linspace(-1, 1, count, device=self.device) * 1.2).tan() / 2.6


def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


@dataclasses.dataclass(frozen=True)
class Format:
    bits: int
    draw: Callable[[Draw], Sequence[Tensor]]
    decode: Callable[..., Tensor]  # takes K, the dtype and the tensors
    n_multiple: int = 1
    k_multiple: int = 1
    whole_groups: bool = False  # whether the group must also divide K

    def fits(self, n: int, k: int, group: int = 128) -> bool:
        return n % self.n_multiple == 0 and k % self.k_multiple == 0 and not (self.whole_groups and k % group)

    def tensors(
        self, n: int, k: int, device: str = "cpu", dtype: torch.dtype = torch.bfloat16, seed: int = 0, group: int = 128
    ) -> tuple[Tensor, ...]:
        """As a checkpoint of a `dtype` model stores them. `group` is for the formats that leave its size open."""
        if not self.fits(n, k, group):
            raise ValueError(f"this format cannot hold a weight of {n} by {k} in groups of {group}")
        return tuple(self.draw(Draw(n, k, group, device, dtype, seed)))

    @property
    def linear(self) -> Callable[..., Tensor]:
        """The layer, which takes `x` and then the tensors."""
        decode = self.decode
        return lambda x, *tensors: F.linear(x, decode(x.shape[-1], x.dtype, *tensors))


def _in_order(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda k, dtype, *tensors: function(*tensors, dtype=dtype)


def _int4(r: Draw) -> list[Tensor]:
    return [r.words(r.n, r.k // 8), r.scales(4.6, r.n, r.groups)]


def _int8(r: Draw, groups: int) -> list[Tensor]:
    return [r.bits(r.n, r.k, dtype=torch.int8), r.scales(74, r.n, groups)]


def _gptq(r: Draw) -> list[Tensor]:
    return [r.words(r.k // 8, r.n), r.scales(6.5, r.groups, r.n), r.words(r.groups, r.n // 8)]


def _awq(r: Draw) -> list[Tensor]:
    return [r.words(r.k, r.n // 8), r.scales(6.5, r.groups, r.n), r.words(r.groups, r.n // 8)]


def _mxfp4(r: Draw) -> list[Tensor]:
    exponents = r.scales(2.9, r.n, r.k // 32, dtype=torch.float32).log2().round() + 127
    return [r.bits(r.n, r.k // 32, 16), exponents.to(torch.uint8)]


def _nvfp4(r: Draw, divides: bool) -> list[Tensor]:
    scale = r.scales(2.9 * 200, dtype=torch.float32)
    scales = r.around(200, r.n, r.k // 16).to(torch.float8_e4m3fn)
    return [r.bits(r.n, r.k // 2), scales, 1 / scale[None] if divides else scale]


def _nf4(r: Draw) -> list[Tensor]:
    return [r.bits(blocks(r.n * r.k, 2), 1), r.scales(0.5, blocks(r.n * r.k, 64), dtype=torch.float32), r.table(16)]


def _nf4_nested(r: Draw) -> list[Tensor]:
    packed, peaks, table = _nf4(r)
    nested = r.scales(2, blocks(len(peaks), 256), dtype=torch.float32)
    return [packed, r.bits(len(peaks)), table, nested, r.table(256), peaks.mean()]


def _decode_nf4(k: int, dtype: torch.dtype, packed: Tensor, peaks: Tensor, table: Tensor, *nested: Tensor) -> Tensor:
    peaks = formats.nf4_peaks(peaks, *nested) if nested else peaks
    return formats.nf4(packed, peaks, table, (2 * len(packed) // k, k), dtype=dtype)


def _gguf(r: Draw, size: int, spread: float) -> list[Tensor]:
    scales = r.scales(spread, r.n, r.k // 32, 1, dtype=torch.float16).view(torch.uint8)
    return [torch.cat([scales, r.bits(r.n, r.k // 32, size)], -1).flatten(1)]


def _block_fp8(r: Draw) -> list[Tensor]:
    values = (r.normal(r.n, r.k) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    return [values, r.scales(64, blocks(r.n, 128), blocks(r.k, 128), dtype=torch.float32)]


FORMATS = {
    "int4": Format(4, _int4, _in_order(formats.int4), 1, 8, True),
    "int4_zeros": Format(
        4, lambda r: [*_int4(r), r.words(blocks(r.n, 8), r.groups)], _in_order(formats.int4), 1, 8, True
    ),
    "int8": Format(8, lambda r: _int8(r, 1), _in_order(formats.int8)),
    "int8_groups": Format(8, lambda r: _int8(r, r.groups), _in_order(formats.int8), whole_groups=True),
    "int8_packed": Format(
        8, lambda r: [r.words(r.n, r.k // 4), r.scales(74, r.n, r.groups)], _in_order(formats.int8), 1, 4, True
    ),
    "gptq": Format(4, _gptq, _in_order(formats.gptq), 8, 8, True),
    "gptq_g_idx": Format(4, lambda r: [*_gptq(r), r.shuffled_groups()], _in_order(formats.gptq), 8, 8),
    "awq": Format(4, _awq, _in_order(formats.awq), 8, 1, True),
    "mxfp4": Format(4, _mxfp4, _in_order(formats.mxfp4), 1, 32),
    "nvfp4_multiplier": Format(
        4,
        lambda r: _nvfp4(r, False),
        lambda k, dtype, packed, scales, scale: formats.nvfp4(packed, scales, multiplier=scale, dtype=dtype),
        k_multiple=16,
    ),
    "nvfp4_divisor": Format(
        4,
        lambda r: _nvfp4(r, True),
        lambda k, dtype, packed, scales, scale: formats.nvfp4(packed, scales, divisor=scale, dtype=dtype),
        k_multiple=16,
    ),
    "nf4": Format(4, _nf4, _decode_nf4),
    "nf4_nested": Format(4, _nf4_nested, _decode_nf4),
    "q4_0": Format(4, lambda r: _gguf(r, 16, 4.6), _in_order(formats.q4_0), 1, 32),
    "q8_0": Format(8, lambda r: _gguf(r, 32, 74), _in_order(formats.q8_0), 1, 32),
    "block_fp8": Format(8, _block_fp8, _in_order(formats.block_fp8)),
}
