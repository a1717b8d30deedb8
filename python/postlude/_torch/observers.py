"""Tracers, transforms and modes: whatever watches PyTorch's operations, and so would miss a fused kernel."""

import contextlib
from collections.abc import Iterator

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
_is_transforming = torch._C._are_functorch_transforms_active
is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # TorchScript is on its way out


def is_observed() -> bool:
    """Every call asks, so in the usual case this reads four thread-local values and no more."""
    return bool(
        _count_dispatch_modes()
        or _is_transforming()
        or is_jit_tracing()
        or (_count_function_modes() and has_function_mode())
    )


def has_function_mode() -> bool:
    """`torch.device` and `set_default_device` are modes too, but they change no operation on a tensor."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Sets modes and transforms aside, for work that is no part of the user's program."""
    with contextlib.ExitStack() as stack:
        while has_function_mode():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        yield
