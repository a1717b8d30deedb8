"""Products in PyTorch's own operations. No shape depends on data, so that any tracer can record them."""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from postlude._errors import ArgumentError


def compute_dtype(operand: torch.dtype) -> torch.dtype:
    return torch.float64 if operand == torch.float64 else torch.float32


def product(a: Tensor, matrices: Sequence[Tensor], ends: Tensor | None = None) -> Tensor:
    """With matrices that lie side by side, in groups if there are `ends`."""
    pieces = [_matmul(a, x) if ends is None else grouped_matmul(a, x, ends) for x in matrices]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


def row_groups(ends: Tensor, row_count: int) -> Tensor:
    """The group of each row. Rows past every end have the last."""
    return _run_of(torch.arange(row_count, device=ends.device), _clamped(ends, row_count))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.itemsize > 1:
        return a @ b
    if a.dtype != b.dtype:
        raise ArgumentError(f"a is {a.dtype} and b is {b.dtype}; cast one of them to the other's dtype")
    if not a.is_floating_point():
        return (a.double() @ b.double()).long().int()  # exact, and unlike _int_mm it takes any shape on any device
    device = a.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext():
        return a.float() @ b.float()


def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Copies each group's rows into blocks of one height, which makes it a batched product of twice the work."""
    if hasattr(a, "traced") and has_torch_function((a, b, ends)):  # Postlude's own tracer records it whole
        return handle_torch_function(grouped_matmul, (a, b, ends), a, b, ends)  # type: ignore[no-any-return]
    if a.dim() != 2 or b.dim() != 3 or ends.shape != b.shape[:1]:
        shapes = f"{tuple(a.shape)}, {tuple(b.shape)} and {tuple(ends.shape)}"
        raise ArgumentError(f"a grouped product takes a as (M, K), b as (G, K, N) and ends as (G,), not {shapes}")
    blocks = _Blocks(ends, a.shape[0])
    return blocks.to_rows(_matmul(blocks.of(a), b[blocks.owners]))


def k_grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For each group of K, its part of `a @ b`."""
    blocks = _Blocks(ends, b.shape[0])
    left, right = (x.to(compute_dtype(x.dtype)) if x.dtype.itemsize == 2 else x for x in (a.T, b))
    partials = _matmul(blocks.of(left).mT, blocks.of(right))
    return partials.new_zeros(ends.shape[0], *partials.shape[1:]).index_add(0, blocks.owners, partials)


class _Blocks:
    """Groups of rows, cut into blocks of one height. `owners` has each block's group."""

    def __init__(self, ends: Tensor, row_count: int) -> None:
        group_count = ends.shape[0]
        # Fewer than G blocks are then full, and each group has at most one more. A height of 1 would cost a guard.
        height = row_count // group_count + 2
        ends = _clamped(ends, row_count)
        starts = F.pad(ends[:-1], (1, 0))
        block_counts = (ends - starts + height - 1) // height
        block_ends = block_counts.cumsum(0)
        shifts = (block_ends - block_counts) * height - starts  # from a row's own place to its place in the blocks

        numbers = torch.arange(2 * group_count, device=ends.device)
        self.owners = _run_of(numbers, block_ends)
        sources = numbers[:, None] * height + torch.arange(height, device=ends.device) - shifts[self.owners][:, None]
        self._sources = torch.where(sources < ends[self.owners][:, None], sources, row_count)
        self._ends, self._shifts, self._height, self._row_count = ends, shifts, height, row_count

    def of(self, rows: Tensor) -> Tensor:
        """Padded with zeros."""
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[self._sources]

    def to_rows(self, blocks: Tensor) -> Tensor:
        """Rows that are in no group are zero."""
        rows = torch.arange(self._row_count, device=blocks.device)
        is_used = rows < self._ends[-1]
        places = torch.where(is_used, rows + self._shifts[_run_of(rows, self._ends)], 0)
        return torch.where(is_used[:, None], blocks[places // self._height, places % self._height], 0)


def _clamped(ends: Tensor, row_count: int) -> Tensor:
    """Made to rise, and to stay within the rows. ONNX has no cummax."""
    return ends.long().expand(ends.shape[0], -1).tril().amax(1).clamp(0, row_count)


def _run_of(positions: Tensor, ends: Tensor) -> Tensor:
    """Which of the runs that finish at `ends` each position is in, or else the last."""
    return (positions[:, None] >= ends[:-1]).sum(1)
