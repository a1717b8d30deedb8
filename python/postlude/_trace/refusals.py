"""Keeps a refusal from being lost in the function's own `except`, after which the trace would take the wrong arm."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from postlude._errors import Error, UnsupportedError


class _Current(threading.local):
    refusals: list[BaseException] | None = None


_current = _Current()


def note(refusal: BaseException) -> None:
    if _current.refusals is not None:
        _current.refusals.append(refusal)


@contextlib.contextmanager
def forgiven() -> Iterator[None]:
    """For an attempt of the tracer's own. If the block fails, its refusals do not count."""
    count = len(_current.refusals or ())
    try:
        yield
    except Exception:
        del (_current.refusals or [])[count:]
        raise


@contextlib.contextmanager
def uncatchable() -> Iterator[None]:
    """If the block makes a refusal and then goes on, or raises another error, its first refusal is raised instead."""
    outer, refusals = _current.refusals, list[BaseException]()
    _current.refusals = refusals
    try:
        yield
    except Exception as error:
        if not refusals or error in refusals:
            raise
    finally:
        _current.refusals = outer
    if refusals:
        raise refusals[0]


def _initialise(error: UnsupportedError, *args: Any) -> None:
    Error.__init__(error, *args)
    note(error)


# The library raises these from C++ as well, so making one is the only step that they all share.
UnsupportedError.__init__ = _initialise  # type: ignore[assignment]
