"""A guard: a generated function that says whether some Python state is still as it was when a trace read it."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from postlude._constants import constant_key

ABSENT = object()  # in the place of an attribute or item that does not exist


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Guard:
    identity: Hashable  # equal for two guards that check the same things
    holds: Callable[[Sequence[Any]], bool]  # takes a call's `objects`


class GuardWriter:
    """Writes a guard line by line. It is source code because a loop over the same checks takes four times as long."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"ABSENT": ABSENT, "key_of": constant_key}
        self._names: dict[int, str] = {}
        self._identities: list[object] = []
        self._variables: dict[str, Any] = {"objects": objects}

    def constant(self, value: Any, is_value: bool = False) -> str:
        """A name for an object that the guard keeps alive. Any equal one would serve as well if it `is_value`."""
        if (name := self._names.get(id(value))) is None:
            name = self._names[id(value)] = f"c{len(self._names)}"
            self._constants[name] = value
            self._identities.append(constant_key(value) if is_value else id(value))
        return name

    def evaluate(self, expression: str) -> Any:
        return eval(_compiled(expression, "eval"), self._constants, self._variables)

    def variable(self, expression: str, value: Any) -> str:
        """A name for what `expression` gives when the guard runs. It gives `value` now."""
        name = f"v{len(self._variables)}"
        self._variables[name] = value
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return False")

    def require_value(self, expression: str, value: Any) -> None:
        if value is None or value is ABSENT or type(value) is bool:
            self.require(f"{expression} is {'ABSENT' if value is ABSENT else value}")
        else:
            same, key = self.constant(value, True), self.constant(constant_key(value), True)
            self.require(f"(x := {expression}) is {same} or key_of(x) == {key}")

    def require_unchanged(self, expression: str) -> None:
        """For an expression that gives the same type each time, so that `==` is exact."""
        self.require(f"({expression}) == {self.constant(self.evaluate(expression), True)}")

    def finish(self) -> Guard:
        body = "".join(f"        {line}\n" for line in dict.fromkeys(self._lines))
        source = (
            f"def holds(objects):\n    try:\n{body}        return True\n    except Exception:\n        return False"
        )
        exec(_compiled(source, "exec"), self._constants)
        return Guard((source, *self._identities), self._constants.pop("holds"))


@functools.lru_cache(maxsize=1024)
def _compiled(source: str, mode: str) -> types.CodeType:
    return compile(source, "<postlude guard>", mode)  # type: ignore[no-any-return]
