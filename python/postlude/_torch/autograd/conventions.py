"""Where PyTorch's versions disagree about a gradient, the installed one is asked."""

import functools

import torch

from postlude._core import NodeKind
from postlude._graphs.node import Node
from postlude._torch.observers import unobserved
from postlude._trace.torch.derivatives import plain_autograd


def share_at_bound(bound: Node) -> float:
    """The part of the gradient that goes to a value which equals a clamp's bound. The rest goes to the bound."""
    while bound.kind in (NodeKind.BROADCAST, NodeKind.RESHAPE, NodeKind.RELABEL, NodeKind.CAST):
        bound = bound.operands[0]
    is_run_time_number = bound.kind is NodeKind.ARGUMENT and not bound.shape and bound.dtype in ("float64", "int64")
    return _share(is_run_time_number or bound.kind is NodeKind.CONSTANT)


@functools.cache
def _share(is_number: bool) -> float:
    with unobserved(), plain_autograd():
        x = torch.zeros((), device="cpu", requires_grad=True)
        (share,) = torch.autograd.grad(x.clamp_min(0) if is_number else x.clamp_min(x.detach()), x)
        return share.item()
