"""Traces an epilogue once for each signature that it is called with."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from postlude import _core
from postlude._arguments import Parameters, Slot
from postlude._call import Call
from postlude._captures import Captures
from postlude._errors import ArgumentError
from postlude._options import Options
from postlude._specialisation import Specialisation
from postlude._staging import NeedsCopiesError
from postlude._tracing.number import NeedsConstants
from postlude._tracing.trace import trace

_MEMOISED_SIGNATURES = 1024


class Specialiser:
    def __init__(self, function: Callable[..., Any], options: Options, switches: Mapping[str, Any]) -> None:
        self.constant_slots: frozenset[Slot] = frozenset()  # the numbers that the function has needed to see
        self._function = function
        self._options = options
        self._switches = switches
        self._parameters = Parameters(function)
        self._captures = Captures(function)
        self._memo: dict[object, Specialisation] = {}
        self._tracing = threading.RLock()

    def find(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        """What runs `call`, and its words. Raises NeedsCopiesError if nothing can as it stands."""
        found = self._memo.get((self._captures.key(), *call.key))
        return self._add(call) if found is None else (found, call.words)

    def captured(self) -> Hashable:
        """The part of a signature that is not in the call."""
        return self._captures.key()

    def _add(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        self._parameters.check(call.args, call.kwargs)
        with self._tracing:
            self._captures = Captures(self._function)  # a helper function may have been rebound
            constant_slots = self.constant_slots
            while True:
                call = call.with_leaves(constant_slots)
                key = (self._captures.key(), *call.key)
                try:
                    found = self._memo.get(key) or self._trace(call)
                    break
                except NeedsConstants as needed:
                    constant_slots |= needed.slots
            self.constant_slots = constant_slots  # only now: a call that fails says nothing about its numbers
            if len(self._memo) >= _MEMOISED_SIGNATURES:
                del self._memo[next(iter(self._memo))]
            self._memo[key] = found
        return found, call.words

    def _trace(self, call: Call) -> Specialisation:
        framework, leaves = call.framework, call.leaves or []
        input_count = len(leaves) - len(call.outputs)
        gpu = framework.gpu(call.a)
        for index, leaf in enumerate(leaves):
            if leaf.is_array:
                name = self._parameters.name(leaf.slot)
                framework.check(leaf.value, name, index >= input_count)
                if framework.gpu(leaf.value) != gpu:
                    raise ArgumentError(
                        f"a is on {call.a.device} and {name} is on {leaf.value.device}; move them to one device"
                    )
        interpreted = self._options.target == "reference" and gpu is not None
        arrays = [leaf.value for leaf in leaves if leaf.is_array]
        layer = framework.layer(arrays)
        if layer and call.outputs:
            raise ArgumentError("out= cannot be used with a DTensor, or with a tensor that needs a gradient")
        if not layer and (interpreted or not all(map(framework.is_addressable, arrays))):
            raise NeedsCopiesError

        traced = trace(self._function, self._parameters, call, leaves[:input_count], self._captures.hides_arrays())
        request = _core.Request(
            traced.graph,
            self._parameters.accumulator,
            _core.Signature(traced.buffers, traced.operand_count - 1 - traced.is_grouped, traced.is_grouped),
            [framework.buffer(str(leaf.slot), leaf.value) for leaf in leaves[input_count:] if not traced.writes],
            gpu,
            self._options.for_core(),
            _core.Switches(**self._switches),
        )
        return Specialisation(call, traced, request, layer)
