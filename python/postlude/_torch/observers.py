"""Tracers, transforms and modes: whatever watches PyTorch's operations, and so would miss a fused kernel."""

import contextlib
from collections.abc import Iterator

from postlude._torch.private import (
    DeviceContext,
    count_dispatch_modes,
    count_function_modes,
    disable_dispatch_modes,
    disable_transforms,
    function_modes,
    is_jit_tracing,
    is_transforming,
    pop_function_mode,
)


def is_observed() -> bool:
    """Every call asks, so in the usual case this reads four thread-local values and no more."""
    return bool(
        count_dispatch_modes()
        or is_transforming()
        or is_jit_tracing()
        or (count_function_modes() and has_function_mode())
    )


def has_function_mode() -> bool:
    """`torch.device` and `set_default_device` are modes too, but they change no operation on a tensor."""
    return any(not isinstance(mode, DeviceContext) for mode in function_modes())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Sets modes and transforms aside, for work that is no part of the user's program."""
    with contextlib.ExitStack() as stack:
        while has_function_mode():
            stack.enter_context(pop_function_mode())
        stack.enter_context(disable_dispatch_modes())
        stack.enter_context(disable_transforms())
        yield
