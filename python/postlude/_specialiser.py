"""Traces a function once for each signature that it is called with, and each state of what it reads."""

import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from postlude import _core
from postlude._arguments import Slot
from postlude._call import Call
from postlude._errors import ArgumentError, UnsupportedError
from postlude._layers import Layer
from postlude._options import Options
from postlude._parameters import Parameters
from postlude._specialisation import Specialisation
from postlude._staging import NeedsCopiesError
from postlude._trace.guarded import guarded_trace
from postlude._trace.number import NeedsConstants
from postlude._trace.traced import Traced
from postlude._watching.guard import Guard

_MEMOISED_TRACES = 1024
_MOST_CHANGES = 3  # caches are full after a run or two, but a counter would count each extra run as a call


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Variant:
    guard: Guard
    agrees: Callable[[Sequence[Any]], bool] | None  # a test of the kernels' arguments
    found: Specialisation


class Specialiser:
    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, options: Options, switches: Mapping[str, Any]
    ) -> None:
        self.constant_slots: frozenset[Slot] = frozenset()  # the numbers that the function has needed to see
        self._function = function
        self._options = options
        self._switches = switches
        self._parameters = parameters
        self._memo: dict[object, tuple[_Variant, ...]] = {}  # for each signature, with the last used first
        self._guards: tuple[Guard, ...] = ()  # those in the memo, each once
        self._kept_last_trace = True
        self._takes_objects = False
        # One for each process, as a forked child lacks the thread that may be holding its parent's.
        self._locks: dict[int, threading.RLock] = {}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Call:
        return Call(self._parameters, args, kwargs, out, self.constant_slots)

    def find(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        """What runs `call`, and its kernels' arguments. Raises NeedsCopiesError if nothing can as it stands."""
        if variants := self._memo.get(tuple(call.key)):
            last = variants[0]  # nearly every call finds this one, so it is tried with no further call
            if last.guard.holds(call.objects) and (last.agrees is None or last.agrees(call.kernel_args)):
                return last.found, call.kernel_args
            if found := self._recall(call):
                return found, call.kernel_args
        return self._add(call)

    def captured(self) -> Hashable:
        """The part of a signature that is not in the call. It is the same only while the same traces are valid."""
        if self._takes_objects or not self._kept_last_trace:  # then only `find` can tell
            return object()
        return tuple([guard for guard in self._guards if guard.holds(())])

    def _recall(self, call: Call) -> Specialisation | None:
        variants = self._memo.get(tuple(call.key), ())
        for variant in variants:
            if variant.guard.holds(call.objects) and (variant.agrees is None or variant.agrees(call.kernel_args)):
                if variant is not variants[0]:
                    self._memo[tuple(call.key)] = variant, *[other for other in variants if other is not variant]
                return variant.found
        return None

    def _add(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        self._parameters.check(call.args, call.kwargs)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self._takes_objects |= bool(call.objects)
            constant_slots = self.constant_slots
            must_settle, changes = _is_in_graph(call), 0  # whether the function runs more often than it is called
            while True:
                call = call.with_leaves(constant_slots)
                if found := self._recall(call):
                    break
                inputs = (call.leaves or [])[: len(call.kernel_args) - len(call.outputs)]
                layer = self._check(call, len(inputs))
                run = guarded_trace(self._function, call, inputs)
                if isinstance(run.traced, NeedsConstants):
                    constant_slots |= run.traced.slots
                    must_settle |= run.changes_state
                elif not (run.changes_state and must_settle):
                    found = Specialisation(call, run.traced, self._request(call, run.traced), layer)
                    self._kept_last_trace = run.guard is not None and not run.changes_state
                    if run.guard is not None and not run.changes_state:
                        self._keep(tuple(call.key), _Variant(run.guard, run.agrees, found))
                    break
                elif (changes := changes + 1) == _MOST_CHANGES:
                    raise UnsupportedError(
                        "the function changes Python state each time it runs, and this call has to run it more than "
                        "once (for a number's value, or for torch.compile); make that change outside the function"
                    )
            self.constant_slots = constant_slots  # only now: a call that fails says nothing about its numbers
        return found, call.kernel_args

    def _keep(self, key: Hashable, variant: _Variant) -> None:
        memo = self._memo
        guard = next((known for known in self._guards if known.identity == variant.guard.identity), variant.guard)
        memo[key] = dataclasses.replace(variant, guard=guard), *memo.pop(key, ())
        while sum(map(len, [*memo.values()])) > _MEMOISED_TRACES:
            oldest = next(iter([*memo]))
            memo[oldest] = memo[oldest][:-1]
            if not memo[oldest]:
                del memo[oldest]
        self._guards = tuple({kept.guard: None for variants in [*memo.values()] for kept in variants})

    def _check(self, call: Call, input_count: int) -> Layer | None:
        """Refuses arrays that the kernels cannot take. Returns what must take the call in their place, if anything."""
        framework, leaves = call.framework, call.leaves or []
        gpu = framework.gpu(call.first)
        for index, leaf in enumerate(leaves):
            if leaf.is_array:
                name = self._parameters.name(leaf.slot)
                framework.check(leaf.value, name, index >= input_count)
                if framework.gpu(leaf.value) != gpu:
                    raise ArgumentError(
                        f"{call.first_name} is on {call.first.device} and {name} is on {leaf.value.device}; "
                        "move them to one device"
                    )
        interpreted = self._options.target == "reference" and gpu is not None
        arrays = [leaf.value for leaf in leaves if leaf.is_array]
        layer = framework.layer(arrays)
        if layer and call.outputs:
            raise ArgumentError("out= cannot be used with a DTensor, or with a tensor that needs a gradient")
        if not layer and (interpreted or not all(map(framework.is_addressable, arrays))):
            raise NeedsCopiesError
        return layer

    def _request(self, call: Call, traced: Traced) -> _core.Request:
        outputs = (call.leaves or [])[len(call.kernel_args) - len(call.outputs) :]
        return _core.Request(
            traced.graph,
            traced.buffers,
            [call.framework.buffer(str(leaf.slot), leaf.value) for leaf in outputs if not traced.writes],
            call.framework.gpu(call.first),
            self._options.for_core(),
            _core.Switches(**self._switches),
            traced.operand_count,
            self._parameters.accumulator,
        )


def _is_in_graph(call: Call) -> bool:
    """Whether torch.compile is tracing the call, which it does on meta tensors."""
    return type(call.first).__module__ == "postlude._torch.meta_tensors"
