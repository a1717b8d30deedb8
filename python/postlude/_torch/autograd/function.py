"""A fused call as a node of PyTorch's autograd graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from postlude._fused import Fused
from postlude._torch.autograd.gradients import Gradients
from postlude._trace.trace import Traced


class _Layout(NamedTuple):
    """What the backward pass must know of a tensor whose elements it does not read."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_transposed: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "_Layout":
        return cls(x.shape, x.dtype, x.device, x.dim() > 1 and x.stride(-2) < x.stride(-1))

    def stand_in(self) -> torch.Tensor:
        """It has memory for one line at most."""
        line = self.shape[-1:] if self.is_transposed else ()
        return torch.empty(line, dtype=self.dtype, device=self.device).expand(self.shape)


class FusedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results, kept = gradients.forward(inputs)
        ctx.gradients = gradients
        ctx.unsaved = [_Layout.of(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        tensors = [x if isinstance(x, torch.Tensor) and gradients.needs(at) else None for at, x in enumerate(inputs)]
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(results, gradients.differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = [
            tensor if tensor is not None else other.stand_in() if isinstance(other, _Layout) else other
            for tensor, other in zip(saved, ctx.unsaved, strict=False)
        ]
        # Kept reductions have no history, so a pass that is to be differentiated again cannot use them.
        kept = None if torch.is_grad_enabled() and not ctx.gradients.keeps_product else saved[len(inputs) :]
        return None, *ctx.gradients.backward(inputs, kept, seeds)


class Differentiable:
    """Runs the calls of one signature in which some input requires a gradient."""

    def __init__(self, fused: Fused, traced: Traced, inputs: Sequence[Any]) -> None:
        self._result_count = len(traced.graph.results)
        self._gradients = Gradients(fused, traced, [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs])

    def __call__(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return FusedCall.apply(self._gradients, *inputs)[: self._result_count]  # type: ignore[no-any-return]

    def saves(self, position: int) -> bool:
        return self._gradients.needs(position)
