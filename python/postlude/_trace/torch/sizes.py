"""Where sizes pass between a PyTorch function and its tensors, for `sizes`."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from postlude._trace.sizes import Size, SizeTracker, plain


class _TorchSize(Size, torch.SymInt):  # type: ignore[misc]
    """PyTorch takes a `SymInt` wherever it takes an int, and leaves it unread until the mode has had the call."""


class TrackedSizes(TorchFunctionMode):
    def __init__(self, tracker: SizeTracker) -> None:
        super().__init__()
        self._tracker = tracker
        tracker.size_class = _TorchSize

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracker.track(function(*plain(args), **plain(kwargs or {})))
