"""Traces a function for one call's arguments."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

from postlude import _core
from postlude._arguments import Leaf, Missing, Parameters, SameArray, Slot, substituted
from postlude._arrays import find_framework
from postlude._call import Call
from postlude._errors import Error, UnsupportedError
from postlude._graphs.replay import Replay
from postlude._limits import MOST_NESTING, MOST_RESULTS
from postlude._operands import PerGroup, parts_of
from postlude._text import Text, TextTracer
from postlude._trace.attributes import own_attribute
from postlude._trace.location import located
from postlude._trace.number import NeedsConstants, Number
from postlude._trace.refusals import uncatchable
from postlude._trace.tracer import captured_array
from postlude._trace.views import View
from postlude._trace.writes import Argument, Write, find_writes


@dataclasses.dataclass(frozen=True)
class Traced:
    graph: _core.Graph
    buffers: list[_core.Buffer]  # a, b, the arguments, the constants, then the rest of b
    constants: list[Any]  # arrays that the function made from numbers alone
    pack: Callable[[Sequence[Any]], Any]  # gives results the structure that the function gave them
    operand_count: int  # a, the matrices of b, and the ends of its groups
    is_grouped: bool
    has_empty_input: bool
    obstacles: dict[str, _core.Graph | None]  # reasons to refuse a gradient of a graph's results, or any at all
    returned_count: int  # of the graph's results. The rest are only written to arguments
    writes: tuple[Write, ...]


def trace(
    function: Callable[..., Any],
    parameters: Parameters,
    call: Call,
    leaves: Sequence[Leaf],
    captures_arrays: Callable[[], bool],
    resized: Sequence[_core.Buffer] = (),
) -> Traced:
    """`leaves` are a, b and the run-time arguments. Raises NeedsConstants if some of those cannot be.

    `resized` has a buffer for each leaf, to be traced in place of what its array says.
    """
    framework = call.framework
    matrices, ends = parts_of(call.b)
    is_grouped = ends is not None
    operand_count = 1 + len(matrices) + is_grouped
    a, arguments = leaves[0], leaves[operand_count:]
    operands = list(resized[:2]) or [framework.buffer(str(leaf.slot), leaf.value) for leaf in leaves[:operand_count]]
    signature = _core.Signature(operands, len(matrices), is_grouped)
    buffers = operands[:2]
    constants: list[Any] = []

    def add_argument(buffer: _core.Buffer) -> _core.Value:
        buffers.append(buffer)
        return recording.argument(len(buffers) - 3, buffer)

    def embed(array: Any) -> _core.Value:
        if captures_arrays():
            raise captured_array()
        constants.append(framework.moved(array, framework.gpu(a.value)))
        return add_argument(framework.buffer(f"constant {len(constants)}", constants[-1]))

    def stand_in(leaf: Leaf) -> Any:
        name = parameters.name(leaf.slot)
        if leaf.is_array:
            buffer = resized[len(buffers)] if resized else framework.buffer(name, leaf.value)
            value = add_argument(buffer)
            if not has_views:
                return tracer.wrap(value)
            if getattr(leaf.value, "requires_grad", False):
                tracer.needs_gradient(value)
            # Strides decide whether `contiguous` or `reshape` copies, and so whether a write reaches the argument.
            array = tracer.wrap(View(value, buffer.strides))
            vars(array).update(
                slot=leaf.slot, own_attribute=functools.partial(own_attribute, leaf, name, call.constant_slots)
            )
            return array
        is_real = "float" in leaf.dtype if leaf.dtype else not isinstance(leaf.value, Integral)
        value = add_argument(_core.Buffer.number(name, "float64" if is_real else "int64"))
        if leaf.dtype:
            return tracer.wrap(value.relabel(leaf.dtype))
        return Number(value, float(leaf.value) if is_real else int(leaf.value), frozenset([leaf.slot]), tracer.wrap)

    def replace(slot: Slot, value: Any) -> Any:
        if isinstance(value, Missing):
            return tracer.wrap(recording.missing(value.dtype, value.default))
        if type(value) is PerGroup:
            values = tracer.unwrap(stand_ins[slot])
            assert values is not None
            return tracer.wrap(recording.per_group(values, signature))
        return stand_ins.get(slot, value)

    def run() -> tuple[list[tuple[Any, _core.Value]], Callable[[Iterator[Any]], Any]]:
        traced_args = [substituted(slot, value, replace, PerGroup) for slot, value in enumerate(call.args)]
        traced_kwargs = {slot: substituted(slot, value, replace, PerGroup) for slot, value in call.kwargs.items()}
        with uncatchable(), tracer.running():
            returned = function(accumulator, *traced_args, **traced_kwargs)
        if returned is None and any(array.is_written for array in arrays):
            return [], lambda _: None
        flattened: list[tuple[Any, _core.Value]] = []
        return flattened, _flatten(returned, tracer.unwrap, flattened)

    has_views = not isinstance(function, Text | Replay)
    tracer = (framework.tracer() if has_views else TextTracer)(a.value, embed)
    recording = _core.Trace(tracer.default_float)
    try:
        product = recording.accumulator(operands[0], signature.b_as_one())
        if any(framework.needs_gradient(leaf.value) for leaf in leaves[:operand_count]):
            tracer.needs_gradient(product)
        accumulator = tracer.wrap(product)
        stand_ins = {leaf.slot: stand_in(leaf) for leaf in arguments}
        for pair in call.constant_slots:
            if type(pair) is SameArray and pair.first in stand_ins and pair.holds(call.args, call.kwargs):
                old, new = stand_ins[pair.second], stand_ins[pair.first]
                stand_ins.update({slot: new for slot, x in stand_ins.items() if x is old})
        arrays = [
            Argument(parameters.name(leaf.slot), position, stand_ins[leaf.slot], leaf.is_array)
            for position, leaf in enumerate(arguments, operand_count)
            if has_views and find_framework(leaf.value)
        ]
        try:
            returned, rebuild = run()
        except Exception as error:
            # Something that takes only a true number has met a stand-in. If not, the same error comes again.
            if numbers := [leaf.slot for leaf in arguments if find_framework(leaf.value) is None]:
                raise NeedsConstants(numbers) from None
            if isinstance(error, Error):
                raise located(error) from None
            raise
        as_returned, results = [array for array, _ in returned], [value for _, value in returned]
        writes = find_writes(arrays, as_returned, results)
        returned_count = len(returned)
        del returned, as_returned  # or the arrays that the function made would seem to have outlived it
        tracer.check_temporaries()
        pack = operator.itemgetter(0) if rebuild is next else lambda outputs: rebuild(iter(outputs))
        is_empty = any(leaf.is_array and 0 in leaf.value.shape for leaf in leaves)
        graph, buffers = recording.finish(results), buffers + operands[2:]
        obstacles = {reason: _graph_of(values, recording) for reason, values in tracer.obstacles.items()}
        return Traced(
            graph, buffers, constants, pack, operand_count, is_grouped, is_empty, obstacles, returned_count, writes
        )
    finally:
        recording.close()


def _graph_of(values: Sequence[_core.Value | None], recording: _core.Trace) -> _core.Graph | None:
    known = [value for value in values if value is not None]
    return recording.finish(known) if len(known) == len(values) <= MOST_RESULTS else None


def _flatten(
    returned: Any, unwrap: Callable[[Any], _core.Value | None], results: list[tuple[Any, _core.Value]], depth: int = 0
) -> Callable[[Iterator[Any]], Any]:
    """Appends the arrays in `returned` to `results`, each with its value.

    Returns a function that builds its like from others.
    """
    if isinstance(returned, tuple | list):
        if depth == MOST_NESTING:
            raise UnsupportedError(f"the results are past the limit of nesting {MOST_NESTING}")
        parts = [_flatten(item, unwrap, results, depth + 1) for item in returned]
        kind = type(returned)
        build = getattr(kind, "_make", kind)
        return lambda outputs: build([part(outputs) for part in parts])
    if len(results) == MOST_RESULTS:
        raise UnsupportedError(f"the epilogue is past the limit of {MOST_RESULTS} results")
    value = unwrap(returned)
    if value is None:
        raise UnsupportedError(f"an epilogue returns a tensor or a tuple of them, not {returned.__class__.__name__}")
    results.append((returned, value))
    return next
