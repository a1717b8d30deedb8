"""Lets `len(x)` give a size that varies.

The builtin turns whatever `__len__` returns into a plain int. So while a function is traced, its own module has a
global `len` that does not. The builtin stays as it is, because other libraries recognise it by its identity.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from postlude._watching import kinds


def _length(x: Any, /) -> Any:
    return x.shape[0] if kinds.is_stand_in(x) and x.ndim else len(x)


class LengthShadow:
    def __init__(self) -> None:
        self._modules: list[dict[str, Any]] = []

    def cover(self, frame: types.FrameType) -> None:
        """Call it within `lifted`."""
        names = frame.f_globals
        if "len" in frame.f_code.co_names and "len" not in names and all(names is not x for x in self._modules):
            self._modules.append(names)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For reading the function's state, of which this is no part."""
        self.remove()
        try:
            yield
        finally:
            for names in self._modules:
                names.setdefault("len", _length)

    def remove(self) -> None:
        for names in self._modules:
            if names.get("len") is _length:
                del names["len"]
