"""Postlude among the rest of PyTorch: autograd, torch.compile and DTensor."""

import torch

from postlude._errors import TargetError

_OLDEST = 2, 9

# Every way into PyTorch imports this package before any name that an older PyTorch lacks.
if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
    raise TargetError(f"Postlude needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {torch.__version__}")
