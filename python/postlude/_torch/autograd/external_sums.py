"""The parts of a backward pass that no kernel computes alone. None of them synchronises."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from postlude._torch.products import compute_dtype

_SHORTEST_BLOCK = 16


def scatter(indices: Tensor, terms: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """The gradient of a gather."""
    return terms.new_zeros(tuple(shape)).scatter_add(dim, indices.expand(terms.shape), terms)


def unrounded_product(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).to(compute_dtype(a.dtype))


def grouped_sums(left: Tensor, right: Tensor, ends: Tensor, multiply: Callable[..., Tensor]) -> Tensor:
    """For each group of rows, the transpose of `left` times `right`. `multiply` is a compiled `unrounded_product`.

    Each group's K is as long as it has rows, which only the device knows. Blocks of one length make it a batch.
    """
    dtype = min((x.dtype for x in (left, right) if x.element_size() > 1), key=lambda dtype: dtype.itemsize)
    rows, owners = _blocks(ends, len(left))
    left, right = (F.pad(x.to(dtype), (0, 0, 0, 1))[rows] for x in (left, right))
    partials = multiply(left.mT, right)
    return partials.new_zeros(len(ends), *partials.shape[1:]).index_add_(0, owners, partials)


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
