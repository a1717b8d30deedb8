"""What autocast does to a product's operands."""

from typing import Any

import torch


def autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def as_operand(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return x
    dtype = autocast_dtype(x.device.type) if x.device.type in ("cpu", "cuda") else None
    return x if dtype is None else x.to(dtype)
