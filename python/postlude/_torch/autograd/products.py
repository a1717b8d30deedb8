"""The two products that turn the accumulator's gradient into those of `a` and `b`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from postlude._fused import Fused
from postlude._operands import parts_of


def operand_dims(a: Sequence[int], b: Sequence[int]) -> list[tuple[int | None, int | None]]:
    """For each dimension of the product of these shapes, the dimensions of `a` and `b` that run along it."""

    def batch(own: Sequence[int], other: Sequence[int], from_end: int) -> int | None:
        is_broadcast = from_end > len(own) or (own[-from_end] == 1 and from_end <= len(other) and other[-from_end] != 1)
        return None if is_broadcast else len(own) - from_end

    dims = [(batch(a, b, from_end), batch(b, a, from_end)) for from_end in range(max(len(a), len(b)), 2, -1)]
    return dims + [(len(a) - 2, None)] * (len(a) > 1) + [(None, len(b) - 1)] * (len(b) > 1)


def shape_of_b(b: Any) -> tuple[int, ...]:
    """Of the one matrix, or batch of them, that each row of `a` meets."""
    matrices, ends = parts_of(b)
    return (*matrices[0].shape[ends is not None : -1], sum(x.shape[-1] for x in matrices))


def gradient_dtype(operand: torch.dtype) -> torch.dtype:
    """Eight bits cannot hold a gradient that has not been scaled."""
    return torch.bfloat16 if operand.itemsize == 1 else operand


def compute_dtype(operand: torch.dtype) -> torch.dtype:
    return torch.float64 if operand == torch.float64 else torch.float32


def _summed(accum: Tensor, shape: torch.Size) -> Tensor:
    return accum.sum_to_size(shape)


def _added(accum: Tensor, total: Tensor) -> Tensor:
    return total + accum.sum_to_size(total.shape)


class OperandGradients:
    """`side` is 0 for the gradient of `a` and 1 for that of `b`; `g` is the accumulator's."""

    def __init__(self, like: Fused) -> None:
        self._summed = like._with_function(_summed)
        self._added = like._with_function(_added)

    def compute(self, side: int, g: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Laid out as the operand is, which saves autograd a copy. It is differentiable."""
        operand = (a, b)[side]
        left, right, like, transposed = _factors(side, g, a, b, operand)
        gradient: Tensor = self._summed(left, right, like.shape)
        return (gradient.mT if transposed else gradient).view(operand.shape).to(operand.dtype)

    def write(self, side: int, g: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
        left, right, out, _ = _factors(side, g, a, b, out)
        self._summed(left, right, out.shape, out=out)

    def add(self, side: int, g: Tensor, a: Tensor, b: Tensor, total: Tensor) -> None:
        left, right, total, _ = _factors(side, g, a, b, total)
        self._added(left, right, total, out=total)


def _factors(side: int, g: Tensor, a: Tensor, b: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Two matrices, the view of `out` that their product fills, and whether that view is transposed."""
    if b.dim() == 1:
        g, b, out = g.unsqueeze(-1), b.unsqueeze(-1), out.unsqueeze(-1) if side else out
    if a.dim() == 1:
        g, a, out = g.unsqueeze(-2), a.unsqueeze(0), out if side else out.unsqueeze(0)
    if side == 0:
        left, right = g, b.to(g.dtype).mT
    elif b.dim() == 2:
        left, right = a.to(g.dtype).flatten(0, -2).mT, g.flatten(0, -2)
    else:
        left, right = a.to(g.dtype).mT, g
    transposed = out.stride(-2) < out.stride(-1)
    return (right.mT, left.mT, out.mT, True) if transposed else (left, right, out, False)
