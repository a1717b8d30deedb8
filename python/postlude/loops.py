"""The loop IR, and the pass that turns its copy nests into descriptors. See docs/copy-pass.md."""

# Imports are private, so that the module offers only the names in `__all__`.
import dataclasses as _dataclasses
import numbers as _numbers
from collections.abc import Callable as _Callable
from typing import Any as _Any

from postlude import _arrays, _core, _dtypes, _errors
from postlude._core import Copy, Expression, Region, Statement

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

    def __repr__(self) -> str:
        return str(self)

    def run(self, /, **arguments: _Any) -> None:
        """Interprets the program in place on NumPy arrays. A call statement runs the function of its name."""

        def bind(name: str, value: _Any) -> _Any:
            if isinstance(value, _numbers.Integral):
                if not -(2**63) <= int(value) < 2**63:
                    raise _errors.ArgumentError(f"{name} does not fit in 64 bits")
                return int(value)
            if isinstance(value, _numbers.Real):
                return float(value)
            if callable(value):
                return lambda values: value(*(arguments[x] if isinstance(x, str) else x for x in values))
            framework = _arrays.framework_of(value)
            if framework.name != "NumPy" or not value.flags.c_contiguous:
                raise _errors.ArgumentError(f"{name} must be a number or a contiguous NumPy array")
            if not value.flags.writeable and self._program.writes(name):
                raise _errors.ArgumentError(f"{name} is read-only, and the program writes to it")
            return _core.HostArray(framework.address(value), _dtypes.dtype_name(value.dtype), value.size)

        self._program.run({name: bind(name, value) for name, value in arguments.items()})


@_dataclasses.dataclass(frozen=True)
class Injection:
    program: Program
    copies: list[Copy]  # the descriptors that were replaced
    declined: list[str]  # a sentence for each nest that was left as it was


def _require(name: str, given: object, kind: type, wanted: str) -> None:
    if not isinstance(given, kind):
        raise _errors.ArgumentError(f"{name} must be {wanted}, not {type(given).__name__}")


def parse(text: str) -> Program:
    """Reads one function in the language of loops."""
    _require("text", text, str, "a string")
    return Program(_core.parse_loops(text))


def statement(text: str) -> Statement:
    """One or more statements, which may name the program's parameters and the loops around the copy."""
    _require("text", text, str, "a string")
    return _core.parse_statement(text)


def intrinsic(copy: Copy, name: str = "copy") -> Statement:
    """A statement that does the copy, from its descriptor alone."""
    _require("copy", copy, Copy, "a descriptor from inject_copies")
    _require("name", name, str, "a string")
    return _core.intrinsic(copy, name)


def inject_copies(
    program: Program, pragma: str = "copy", lower: _Callable[[Copy], Statement | None] | None = None
) -> Injection:
    """Replaces each nest under `pragma` that is a copy by what `lower` returns. None declines."""
    _require("program", program, Program, "what parse returns")
    _require("pragma", pragma, str, "a string")
    if lower is not None and not callable(lower):
        raise _errors.ArgumentError(f"lower must be a function or None, not {type(lower).__name__}")

    def checked(copy: Copy) -> Statement | None:
        lowered = (lower or intrinsic)(copy)
        if lowered is not None and not isinstance(lowered, Statement):
            raise _errors.ArgumentError(f"lower must return a statement or None, not {type(lowered).__name__}")
        return lowered

    result = _core.inject_copies(program._program, pragma, checked)
    return Injection(Program(result.program), result.copies, result.declined)
