"""Where PyTorch's versions disagree about a gradient, the installed one is asked."""

import functools

import torch

from postlude._torch.observers import unobserved
from postlude._trace.torch.derivatives import plain_autograd


@functools.cache
def share_at_bound(is_number: bool) -> float:
    """The part of the gradient that goes to a value which equals a clamp's bound. The rest goes to the bound."""
    with unobserved(), plain_autograd():
        x = torch.zeros((), device="cpu", requires_grad=True)
        (share,) = torch.autograd.grad(x.clamp_min(0) if is_number else x.clamp_min(x.detach()), x)
        return share.item()
