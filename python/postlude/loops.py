"""The loop IR, and the pass that turns its copy nests into descriptors. See docs/copy-pass.md."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from postlude import _core
from postlude._arrays import framework_of
from postlude._core import Copy, Expression, Region, Statement
from postlude._errors import ArgumentError

__all__ = [
    "Copy",
    "Expression",
    "Injection",
    "Program",
    "Region",
    "Statement",
    "inject_copies",
    "intrinsic",
    "parse",
    "statement",
]


class Program:
    """A function over flat buffers. `str(program)` parses back."""

    def __init__(self, program: _core.LoopProgram) -> None:
        self._program = program

    def __str__(self) -> str:
        return str(self._program)

    def run(self, /, **arguments: Any) -> None:
        """Interprets the program in place on NumPy arrays. A call statement runs the function of its name."""

        def bind(name: str, value: Any) -> Any:
            if isinstance(value, numbers.Integral):
                if not -(2**63) <= int(value) < 2**63:
                    raise ArgumentError(f"{name} does not fit in 64 bits")
                return int(value)
            if isinstance(value, numbers.Real):
                return float(value)
            if callable(value):
                return lambda values: value(*(arguments[x] if isinstance(x, str) else x for x in values))
            framework = framework_of(value)
            if framework.name != "NumPy" or not value.flags.c_contiguous:
                raise ArgumentError(f"{name} must be a number or a contiguous NumPy array")
            if not value.flags.writeable and self._program.writes(name):
                raise ArgumentError(f"{name} is read-only, and the program writes to it")
            return _core.HostArray(framework.address(value), framework.dtype_name(value.dtype), value.size)

        self._program.run({name: bind(name, value) for name, value in arguments.items()})


@dataclasses.dataclass(frozen=True)
class Injection:
    program: Program
    copies: list[Copy]  # the descriptors that were replaced
    declined: list[str]  # a sentence for each nest that was left as it was


def parse(text: str) -> Program:
    return Program(_core.parse_loops(text))


def statement(text: str) -> Statement:
    """One or more statements, which may name the program's parameters and the loops around the copy."""
    return _core.parse_statement(text)


def intrinsic(copy: Copy, name: str = "copy") -> Statement:
    """A statement that does the copy, from its descriptor alone."""
    return _core.intrinsic(copy, name)


def inject_copies(
    program: Program, pragma: str = "copy", lower: Callable[[Copy], Statement | None] | None = None
) -> Injection:
    """Replaces each nest under `pragma` that is a copy by what `lower` returns. None declines."""

    def checked(copy: Copy) -> Statement | None:
        lowered = (lower or intrinsic)(copy)
        if lowered is not None and not isinstance(lowered, Statement):
            raise ArgumentError(f"lower must return a statement or None, not {type(lowered).__name__}")
        return lowered

    result = _core.inject_copies(program._program, pragma, checked)
    return Injection(Program(result.program), result.copies, result.declined)
