"""What a module may not do while it is traced."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from postlude._errors import UnsupportedError
from postlude._torch import private
from postlude._trace.torch.tensor import TracedTensor


@contextlib.contextmanager
def protected(roots: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    """A stand-in that a module kept would break its later calls, so the old value is put back and the run refused."""
    modules = {
        f"{prefix}{name}{name and '.'}": module
        for prefix, root in roots.items()
        for name, module in root.named_modules()
    }
    for prefix, module in modules.items():
        if private.has_backward_hooks(module) and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{prefix[:-1] or 'the module'} has a backward hook, which a fused backward pass would not call; "
                "put hooks on the call's inputs or results"
            )
    tables = [
        (prefix, table, {name: _snapshot(value) for name, value in table.items()})
        for prefix, module in modules.items()
        for table in (private.buffers_of(module), vars(module))
    ]
    try:
        yield
    finally:
        kept = [prefix + name for prefix, table, before in tables for name in _restore(table, before)]
    if kept:
        raise UnsupportedError(
            f"the module keeps a tensor that it computes in {kept[0]}, and a traced tensor has no values to keep; "
            "return it, compute it beforehand, or write it into a buffer with copy_"
        )


def _snapshot(value: Any) -> tuple[Any, Any]:
    """The value, and what it holds if it is a container that can change."""
    return value, value.copy() if type(value) in (list, dict) else None


def _restore(table: dict[str, Any], before: Mapping[str, tuple[Any, Any]]) -> list[str]:
    """Returns the names that held a stand-in."""
    names = [name for name, value in table.items() if _holds_stand_in(value)]
    for name in names:
        if name not in before:
            del table[name]
            continue
        table[name], contents = before[name]
        if contents is not None:
            table[name].clear()
            (table[name].extend if type(contents) is list else table[name].update)(contents)
    return names


def _holds_stand_in(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return any(isinstance(item, TracedTensor) for item in items)
