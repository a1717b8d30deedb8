"""Finds the arguments that a traced function has changed in place."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from postlude._core import Value
from postlude._errors import UnsupportedError
from postlude._trace.views import View


@dataclasses.dataclass(frozen=True)
class Write:
    """An argument that the function changes in place, and the result of the graph that is its new value."""

    name: str
    position: int  # among the call's inputs
    result: int
    is_recorded: bool  # by autograd, which a write under `torch.no_grad()` or through `.data` is not


class Argument:
    """An array's stand-in, as it was before the function ran. It is not `in_memory` if it is passed as a number."""

    def __init__(self, name: str, position: int, stand_in: Any, in_memory: bool) -> None:
        self._name, self._position, self._stand_in, self._in_memory = name, position, stand_in, in_memory
        self._view: View = stand_in.traced
        self._attributes = set(vars(stand_in))

    @property
    def is_written(self) -> bool:
        return self._view.is_written

    def find_write(self, returned: Sequence[Any], results: list[Value]) -> Write | None:
        """Adds the new value to `results`, unless the function has returned this very argument."""
        if self._stand_in.traced is not self._view:
            raise UnsupportedError(
                f"the function changes the shape or the memory of {self._name}, as t_, transpose_, squeeze_, "
                "unsqueeze_ and assigning to .data do; use a view"
            )
        if added := set(vars(self._stand_in)) - self._attributes:
            raise UnsupportedError(f"the function sets {self._name}.{min(added)}; do that outside it")
        if not self.is_written:
            return None
        if not self._in_memory:
            raise UnsupportedError(f"the function writes to {self._name}, a scalar on the host; return the new value")
        result = next((index for index, x in enumerate(returned) if x is self._stand_in), len(results))
        if result == len(results):
            results.append(self._view.contents())
        return Write(self._name, self._position, result, self._view.has_new_history)


def find_writes(arguments: Sequence[Argument], returned: Sequence[Any], results: list[Value]) -> tuple[Write, ...]:
    return tuple(write for argument in arguments if (write := argument.find_write(returned, results)))
