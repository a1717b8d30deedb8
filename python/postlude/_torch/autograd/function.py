"""A fused call as a node of PyTorch's autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from postlude._layers import Compiler, SizedTrace
from postlude._torch import private
from postlude._torch.autograd.gradients import Gradients


class FusedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, device: torch.device, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results, kept = gradients.forward(inputs, device)
        ctx.gradients = gradients
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        tensors = [x if isinstance(x, torch.Tensor) and gradients.needs(at) else None for at, x in enumerate(inputs)]
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, flag in zip(results, gradients.differentiable, strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        private.release_saved_tensors(ctx)
        inputs = [number if tensor is None else tensor for tensor, number in zip(saved, ctx.numbers, strict=False)]
        # The list gives up each kept tensor as it hands it on, so that the pass can free it after its last use.
        kept = (saved.pop(len(inputs)) for _ in range(len(saved) - len(inputs)))
        return None, None, *ctx.gradients.backward(inputs, kept, seeds, torch.is_grad_enabled())


class Differentiable:
    """Runs the calls of one signature in which some input requires a gradient."""

    def __init__(self, compiler: Compiler, found: SizedTrace, inputs: Sequence[Any]) -> None:
        wanted = [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]
        self._device = inputs[wanted.index(True)].device
        self._gradients = Gradients(compiler, found, wanted)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return FusedCall.apply(self._gradients, self._device, *inputs)[: self._gradients.result_count]  # type: ignore[no-any-return]

    def saves(self, position: int) -> bool:
        return self._gradients.needs(position)
