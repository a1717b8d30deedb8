"""A fused call as a node of PyTorch's autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from postlude._fused import Fused
from postlude._torch.gradients import Gradients
from postlude._tracing.trace import Traced


class FusedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results, kept = gradients.forward(inputs)
        ctx.gradients = gradients
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        tensors = [x if isinstance(x, torch.Tensor) and gradients.needs(at) else None for at, x in enumerate(inputs)]
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(results, gradients.differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = [number if tensor is None else tensor for tensor, number in zip(saved, ctx.numbers, strict=False)]
        # What was kept has no history, so a pass that is to be differentiated again cannot use it.
        kept = None if torch.is_grad_enabled() else saved[len(inputs) :]
        return None, *ctx.gradients.backward(inputs, kept, seeds)


class Differentiable:
    """Runs the calls of one signature in which some input requires a gradient."""

    def __init__(self, fused: Fused, traced: Traced, inputs: Sequence[Any]) -> None:
        self._gradients = Gradients(fused, traced, [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs])

    def __call__(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return FusedCall.apply(self._gradients, *inputs)  # type: ignore[no-any-return]
