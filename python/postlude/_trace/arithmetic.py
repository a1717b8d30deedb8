"""Arithmetic on run-time numbers, which a kernel does in 64 bits and without exceptions.

Python may differ: its integers do not wrap, `1 / 0.0` raises, and `(-1.0) ** 0.5` is complex. So a trace records the
operations, and each call repeats them if any may differ. If one does, the numbers become constants of a new trace.
"""

import contextlib
import contextvars
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from postlude._watching.guard import GuardWriter


@dataclasses.dataclass(frozen=True, eq=False)
class Argument:
    slot: Hashable


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    function: Callable[..., Any]
    operands: Sequence[Any]  # terms and plain numbers
    condition: str | None  # under which a kernel gets Python's {result} from the operands {0} and {1}


Term = Argument | Operation

_recorded: contextvars.ContextVar[list[Operation]] = contextvars.ContextVar("recorded")


def compute(
    function: Callable[..., Any], terms: Sequence[Any], examples: Sequence[Any]
) -> tuple[Operation, Any] | None:
    """Records an operation, and returns its term and its value. None if a kernel would not get that value."""
    try:
        result = function(*examples)
    except ArithmeticError:
        return None
    condition = None
    if type(result) is int:
        condition = "-(2**63) <= {result} < 2**63"
    elif function is operator.truediv and type(examples[0]) is type(examples[1]) is int:
        condition = "abs({0}) <= 2**53 >= abs({1})"  # Python rounds the quotient, and a kernel each integer first
    elif function is operator.pow or (function is operator.truediv and isinstance(terms[1], Term)):
        condition = "type({result}) is float"
    if condition and not eval(condition.format("x[0]", "x[-1]", result="result"), {"x": examples, "result": result}):
        return None
    _recorded.get([]).append(operation := Operation(function, terms, condition))
    return operation, result


def require(term: Term, condition: str) -> None:
    _recorded.get([]).append(Operation(operator.pos, [term], condition))


@contextlib.contextmanager
def recording() -> Iterator[list[Operation]]:
    token = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(token)


def checker(operations: Sequence[Operation], places: Mapping[Hashable, int]) -> Callable[[Sequence[Any]], bool] | None:
    """A test of whether a kernel gets Python's results from its arguments, in which each slot has its place.

    None if it always does.
    """
    if not any(operation.condition for operation in operations):
        return None
    writer = GuardWriter(())
    names: dict[Operation, str] = {}

    def name_of(x: Any) -> str:
        if type(x) is Argument:
            return f"objects[{places[x.slot]}]"
        return names[x] if type(x) is Operation else writer.constant(x)

    for operation in operations:
        operands = [*map(name_of, operation.operands)]
        names[operation] = writer.variable(f"{writer.constant(operation.function)}({', '.join(operands)})", None)
        if operation.condition:
            writer.require(operation.condition.format(*operands, result=names[operation]))
    return writer.finish().holds
