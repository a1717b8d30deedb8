"""PyTorch's DTensors. A function is traced on their whole shapes, and then each rank runs its own part of the graph."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from postlude._arrays.framework import Allocator
from postlude._arrays.torch import Torch
from postlude._layers import Layer
from postlude._torch import private
from postlude._torch.observers import is_observed
from postlude._torch.private import active_fake_mode
from postlude._trace.views import contiguous_strides


class DTensors(Torch):
    name = "DTensor"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        return (array.dtype, array.shape, array.device_mesh, array.placements, array.requires_grad), 0

    def split_layout(self, layout: Any) -> tuple[Hashable, Sequence[int], Sequence[int]]:
        return (layout[0], len(layout[1]), layout[2:]), layout[1], contiguous_strides(layout[1])

    def address(self, array: Any) -> int:  # type: ignore[override]
        return 0

    def strides(self, array: Any) -> Sequence[int]:
        return contiguous_strides(array.shape)

    def allocator(self, dtype: str, like: Any) -> Allocator:
        return lambda size: None

    def draw_seed(self, like: Any) -> Any:
        """Every rank takes the first one's, or a replicated value would differ where their generators do."""
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(super().draw_seed(like), like.device_mesh)

    def blank_seed(self, like: Any) -> Any:
        return like.new_empty((), dtype=torch.int64)

    def check_type(self, kind: type) -> None:
        pass

    @staticmethod
    def is_observed() -> bool:
        """Under most modes only each rank's own calls run plainly, so that the collectives stay as they are."""
        return is_observed() and (active_fake_mode() is not None or private.is_transforming())

    def layer(self, arrays: Sequence[Any]) -> Layer:
        from postlude._torch.dtensor.distributed import Distributed

        return Distributed


DTENSORS = DTensors()
