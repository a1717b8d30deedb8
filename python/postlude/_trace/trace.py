"""Traces a function for one call's arguments."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

from postlude import _core
from postlude._arguments import Leaf, Missing, SameArray, Slot, substituted
from postlude._arrays import find_framework
from postlude._call import Call, too_many_arguments
from postlude._derived import Derived
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, Error, UnsupportedError
from postlude._limits import MOST_ARGUMENTS, MOST_NESTING, MOST_RESULTS
from postlude._operands import PerGroup, parts_of
from postlude._parameters import MEMBERS, SEED
from postlude._text import Text, TextTracer
from postlude._trace.attributes import own_attribute
from postlude._trace.composites import listed
from postlude._trace.location import located
from postlude._trace.number import AS_ARRAY, NeedsConstants, Number
from postlude._trace.refusals import uncatchable
from postlude._trace.sizes import ALL_SIZES
from postlude._trace.traced import Traced
from postlude._trace.tracer import Tracer, captured_array
from postlude._trace.views import View
from postlude._trace.writes import Argument, find_writes

# An array that a function makes is a hidden argument, whose values the compiler cannot see. This many integers are
# written into the graph instead, since they may be the shifts or the order of a word's bit fields.
_MOST_LISTED = 16


def buffer_of(call: Call, leaf: Leaf) -> _core.Buffer:
    name = call.parameters.name(leaf.slot)
    if leaf.is_array:
        return call.framework.buffer(name, leaf.value)
    return _core.Buffer.number(name, "float64" if _is_real(leaf) else "int64")


def _is_real(leaf: Leaf) -> bool:
    return "float" in leaf.dtype if leaf.dtype else not isinstance(leaf.value, Integral)


def trace(
    function: Callable[..., Any],
    call: Call,
    leaves: Sequence[Leaf],
    buffers: Sequence[_core.Buffer],
    captures_arrays: Callable[[], bool],
) -> Traced:
    """`leaves` are the call's arrays and run-time numbers. Raises NeedsConstants if some of those cannot be.

    `buffers` has one for each leaf, with the sizes to trace it at.
    """
    tracing = _Tracing(function, call, leaves, buffers, captures_arrays)
    with contextlib.closing(tracing):
        return tracing.run()


class _Tracing:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        leaves: Sequence[Leaf],
        buffers: Sequence[_core.Buffer],
        captures_arrays: Callable[[], bool],
    ) -> None:
        self._function, self._call, self._leaves = function, call, leaves
        self._captures_arrays, self._given = captures_arrays, buffers
        self._has_views = not isinstance(function, Text | Derived)
        self._has_limits = not isinstance(function, Derived)
        parts: tuple[Sequence[Any], Any] = parts_of(call.args[1]) if call.parameters.is_epilogue else ((), None)
        self._matrices, self._ends = parts
        self._operand_count = len(self._matrices) and 1 + len(self._matrices) + (self._ends is not None)
        if self._has_limits and len(leaves) - self._operand_count > MOST_ARGUMENTS:
            raise too_many_arguments(MEMBERS in call.kwargs)
        self._buffers: list[_core.Buffer] = []
        self._constants: list[Any] = []
        self._tracer = (call.framework.tracer() if self._has_views else TextTracer)(call.first, self._embed)
        self.recording = _core.Trace(self._tracer.default_float)
        self._outer_as_array = AS_ARRAY.set(self._tracer.wrap)

    def close(self) -> None:
        self.recording.close()
        AS_ARRAY.reset(self._outer_as_array)
        del self._tracer  # which refers back to this, and so would keep the call's arrays until the next collection

    def run(self) -> Traced:
        call, tracer, count = self._call, self._tracer, self._operand_count
        operands = [self._add_array(leaf) for leaf in self._leaves[:count]]
        ends = None if self._ends is None else operands.pop()
        product = _core.accumulator(operands[0], operands[1:], ends) if operands else None
        arguments = self._leaves[count:]
        stand_ins = self._stand_ins(arguments)
        arrays = [
            Argument(call.parameters.name(leaf.slot), position, stand_ins[leaf.slot], leaf.is_array)
            for position, leaf in enumerate(arguments, count)
            if self._has_views and find_framework(leaf.value)
        ]

        def replace(slot: Slot, value: Any) -> Any:
            if isinstance(value, Missing):
                return tracer.wrap(
                    self.recording.missing(value.dtype, value.default, bool(product and not product.shape))
                )
            if type(value) is PerGroup:
                if not operands:
                    raise ArgumentError("per_group is for fuse alone; under jit, index by each row's group")
                values = tracer.unwrap(stand_ins[slot])
                assert values is not None
                return tracer.wrap(_core.per_group(values, operands[0], ends))
            return stand_ins.get(slot, value)

        try:
            returned, rebuild = self._call_function(product, replace, arrays)
        except Exception as error:
            # Something that takes only a true number has met a stand-in. If not, the same error comes again.
            if numbers := [leaf.slot for leaf in arguments if find_framework(leaf.value) is None]:
                raise NeedsConstants(numbers) from None
            if isinstance(error, Error):
                raise located(error) from None
            if ALL_SIZES not in call.constant_slots and _may_be_for_a_size(error):
                raise NeedsConstants([ALL_SIZES]) from None
            raise
        results = [value for _, value in returned]
        returned_count = len(results)
        writes = find_writes(arrays, [array for array, _ in returned], results)
        del returned  # or the arrays that the function made would seem to have outlived it
        tracer.check_temporaries()
        return Traced(
            self.recording.finish(results),
            self._buffers,
            self._constants,
            operator.itemgetter(0) if rebuild is next else lambda outputs: rebuild(iter(outputs)),
            count,
            {reason: _graph_of(values, self.recording) for reason, values in tracer.obstacles.items()},
            returned_count,
            writes,
            self.recording.uses_call_seed and SEED not in call.kwargs,
        )

    def _call_function(
        self, product: _core.Value | None, replace: Callable[[Slot, Any], Any], arrays: Sequence[Argument]
    ) -> tuple[list[tuple[Any, _core.Value]], Callable[[Iterator[Any]], Any]]:
        call, tracer = self._call, self._tracer
        args = [] if product is None else [tracer.wrap(product)]
        first = 0 if product is None else 2
        args += [substituted(slot, value, replace, PerGroup) for slot, value in enumerate(call.args[first:], first)]
        kwargs = {slot: substituted(slot, value, replace, PerGroup) for slot, value in call.kwargs.items()}
        if members := kwargs.pop(MEMBERS, None):
            own = call.parameters.members(call.args, call.kwargs)
            tracer.members = [(tensor, members[name]) for name, tensor in own.items()]
        seed = tracer.unwrap(kwargs.pop(SEED)) if SEED in kwargs else _core.Value(0)
        assert seed is not None
        self.recording.set_call_seed(seed)
        modules = call.parameters.modules(call.args, call.kwargs)
        with uncatchable(), tracer.protecting(modules), tracer.running():
            returned = self._function(*args, **kwargs)
        if returned is None and any(array.is_written for array in arrays):
            return [], lambda _: None
        flattened: list[tuple[Any, _core.Value]] = []
        return flattened, _flatten(returned, tracer, flattened, MOST_RESULTS if self._has_limits else None)

    def _add(self, buffer: _core.Buffer) -> _core.Value:
        self._buffers.append(buffer)
        return self.recording.argument(len(self._buffers) - 1, buffer)

    def _add_array(self, leaf: Leaf) -> _core.Value:
        call, position = self._call, len(self._buffers)
        value = self._add(self._given[position])
        if getattr(leaf.value, "requires_grad", False) and (
            position >= self._operand_count or call.framework.needs_gradient(leaf.value)
        ):
            self._tracer.needs_gradient(value)
        return value

    def _embed(self, array: Any) -> _core.Value:
        if self._captures_arrays():
            raise captured_array()
        dtype, shape = dtype_name(array.dtype), tuple(array.shape)
        if "int" in dtype and dtype != "uint64" and 0 < math.prod(shape) <= _MOST_LISTED:
            return _core.reshape(listed(array.flatten().tolist()).to(dtype), shape)
        framework = self._call.framework
        self._constants.append(framework.moved(array, framework.gpu(self._call.first)))
        return self._add(framework.buffer(f"constant {len(self._constants)}", self._constants[-1]))

    def _stand_ins(self, leaves: Sequence[Leaf]) -> dict[Slot, Any]:
        call = self._call
        stand_ins = {leaf.slot: self._stand_in(leaf) for leaf in leaves}
        for pair in call.constant_slots:
            if type(pair) is SameArray and pair.first in stand_ins and pair.holds(call.args, call.kwargs):
                old, new = stand_ins[pair.second], stand_ins[pair.first]
                stand_ins.update({slot: new for slot, x in stand_ins.items() if x is old})
        return stand_ins

    def _stand_in(self, leaf: Leaf) -> Any:
        name, wrap = self._call.parameters.name(leaf.slot), self._tracer.wrap
        if leaf.is_array:
            value = self._add_array(leaf)
            if not self._has_views:
                return wrap(value)
            # Strides decide whether `contiguous` or `reshape` copies, and so whether a write reaches the argument.
            array = wrap(View(value, self._buffers[-1].strides))
            vars(array).update(
                slot=leaf.slot, own_attribute=functools.partial(own_attribute, leaf, name, self._call.constant_slots)
            )
            return array
        value = self._add(self._given[len(self._buffers)])
        if leaf.dtype:
            return wrap(value.relabel(leaf.dtype))
        return Number(value, float(leaf.value) if _is_real(leaf) else int(leaf.value), frozenset([leaf.slot]), wrap)


def _may_be_for_a_size(error: Exception) -> bool:
    """Code that takes only a true int, such as `json.dumps`, refuses anything else in one of these ways."""
    return isinstance(error, TypeError | SystemError)


def _graph_of(values: Sequence[_core.Value | None], recording: _core.Trace) -> _core.Graph | None:
    known = [value for value in values if value is not None]
    return recording.finish(known).at_examples() if len(known) == len(values) <= MOST_RESULTS else None


def _flatten(
    returned: Any, tracer: Tracer, results: list[tuple[Any, _core.Value]], limit: int | None, depth: int = 0
) -> Callable[[Iterator[Any]], Any]:
    """Appends the arrays in `returned` to `results`, each with its value.

    Returns a function that builds its like from others.
    """
    if isinstance(returned, tuple | list):
        if depth == MOST_NESTING:
            raise UnsupportedError(f"the results are past the limit of nesting {MOST_NESTING}")
        parts = [_flatten(item, tracer, results, limit, depth + 1) for item in returned]
        kind = type(returned)
        build = getattr(kind, "_make", kind)
        return lambda outputs: build([part(outputs) for part in parts])
    if len(results) == limit:
        raise UnsupportedError(f"the function is past the limit of {limit} results")
    returned = tracer.stand_in_for(returned)
    value = tracer.unwrap(returned)
    if value is None:
        raise UnsupportedError(f"a function returns a tensor or a tuple of them, not {returned.__class__.__name__}")
    results.append((returned, value))
    return next
