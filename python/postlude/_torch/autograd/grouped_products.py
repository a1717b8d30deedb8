"""The gradients of a grouped product's operands, with no synchronisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from postlude._fused import Fused
from postlude._operands import Grouped
from postlude._torch.autograd.products import compute_dtype

_SHORTEST_BLOCK = 16


def _converted(accum: Tensor, dtype: torch.dtype) -> Tensor:
    return accum.to(dtype)


class GroupedGradients:
    """`side` is 0 for the gradient of `a` and 1 for that of `b`; `g` is the accumulator's."""

    def __init__(self, like: Fused) -> None:
        self._product = like._with_function(_converted)

    def compute(self, side: int, g: Tensor, a: Tensor, b: Grouped) -> Tensor:
        matrices, ends = b
        if side == 0:
            return self._product(g, Grouped(matrices.to(g.dtype).mT, ends), a.dtype)  # type: ignore[no-any-return]
        # Each group's sum is as deep as it has rows, which only the device knows. Blocks of one depth make it a batch.
        rows, owners = _blocks(ends, len(a))
        left, right = (F.pad(x.to(g.dtype), (0, 0, 0, 1))[rows] for x in (a, g))
        transposed = matrices.stride(-2) < matrices.stride(-1)
        left, right = (right, left) if transposed else (left, right)
        partials = self._product(left.mT, right, compute_dtype(a.dtype))
        total: Tensor = partials.new_zeros(len(ends), *partials.shape[1:]).index_add_(0, owners, partials).to(a.dtype)
        return total.mT if transposed else total


def _blocks(ends: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """The rows of each block, padded with `row_count`, and the group that each block belongs to."""
    groups = len(ends)
    depth = max(1 << (row_count // groups).bit_length(), _SHORTEST_BLOCK)  # a power of two, as kernels specialise on it
    ends = ends.long().clamp(0, row_count).cummax(0).values
    starts = F.pad(ends[:-1], (1, 0))
    counts = (ends - starts + depth - 1) // depth
    block_ends = counts.cumsum(0)
    blocks = torch.arange(groups + row_count // depth, device=ends.device)
    owners = torch.searchsorted(block_ends, blocks, right=True).clamp(max=groups - 1)
    firsts = starts[owners] + (blocks - (block_ends - counts)[owners]) * depth
    rows = firsts[:, None] + torch.arange(depth, device=ends.device)
    return rows.where(rows < ends[owners, None], row_count), owners
