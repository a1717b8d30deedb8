"""A graph as an epilogue: a function that records its nodes in the trace that is under way."""

from collections.abc import Container, Sequence
from typing import Any

from postlude import _core
from postlude._core import NodeKind, Value
from postlude._graphs.node import Node, ordered
from postlude._trace.number import is_number


class Replay:
    """It takes the accumulator and then `inputs`: the arguments, and the nodes that are `given` and not computed."""

    def __init__(self, results: Sequence[Node], given: Container[Node]) -> None:
        self._results = results
        self._nodes = ordered(results, given)
        self.inputs = [node for node in self._nodes if node in given or node.kind is NodeKind.ARGUMENT]

    def __call__(self, accum: Value, *arguments: Any) -> tuple[Value, ...]:
        values = {node: _value_of(x).relabel(node.dtype) for node, x in zip(self.inputs, arguments, strict=True)}
        for x in self._nodes:
            if x.kind is NodeKind.ACCUMULATOR:
                values.setdefault(x, accum)
            elif x not in values:
                operands = [values[operand] for operand in x.operands]
                fields = x.op, x.reduction, x.dims, x.start, x.step, x.bits, x.fault
                values[x] = _core.add_node(x.kind, x.dtype, x.shape, operands, *fields)
        return tuple(values[result] for result in self._results)


def _value_of(argument: Any) -> Value:
    if is_number(argument):
        argument = argument.value
    return argument if isinstance(argument, Value) else Value(argument)
