"""Turns the stand-ins for numbers that a function has stored, as in `self.rows = len(x)`, into those numbers."""

import collections
import contextlib
import contextvars
import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

_made: contextvars.ContextVar[list[weakref.ref[Any]]] = contextvars.ContextVar("made")


def note(stand_in: Any) -> None:
    _made.get([]).append(weakref.ref(stand_in))


@contextlib.contextmanager
def noting() -> Iterator[list[weakref.ref[Any]]]:
    """Any that outlive the block stop posing as a framework's own kind of number."""
    made: list[weakref.ref[Any]] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)
        for reference in made:
            if retire := getattr(type(stand_in := reference()), "retire", None):
                retire(stand_in)


def replace(made: list[weakref.ref[Any]]) -> None:
    """It searches the whole heap for any that are still alive, so it is only for a function that changed some state."""
    pending = [(x, x.example) for reference in made if (x := reference()) is not None]
    while pending:
        new, pairs = {id(old): value for old, value in pending}, set(map(id, pending))
        holders = [x for x in gc.get_referrers(*(old for old, _ in pending)) if id(x) not in pairs]
        # A tuple cannot change, so its own holders get another.
        pending = [(x, _rebuilt(x, new)) for x in holders if issubclass(type(x), tuple)]
        for holder in holders:
            _replace_in(holder, new)


def _rebuilt(old: tuple[Any, ...], new: dict[int, Any]) -> tuple[Any, ...]:
    items = [new.get(id(item), item) for item in old]
    return type(old)(items) if type(old).__module__ == "torch" else tuple.__new__(type(old), items)


def _replace_in(holder: Any, new: dict[int, Any]) -> None:
    if type(holder) is types.CellType:
        holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
        return
    table: Any = holder if isinstance(holder, list | collections.deque | dict) else getattr(holder, "__dict__", {})
    for place, item in [*(table.items() if hasattr(table, "items") else enumerate(table))]:
        if id(item) in new and not isinstance(table, types.MappingProxyType):
            table[place] = new[id(item)]
