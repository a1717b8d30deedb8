"""Traces a function once for each kind of call and each state of what it reads, and finds that trace at any size."""

import collections
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from postlude import _core
from postlude._arguments import Slot
from postlude._call import Call
from postlude._derived import Derived
from postlude._errors import ArgumentError, UnsupportedError
from postlude._layers import Layer
from postlude._options import Options
from postlude._parameters import Parameters
from postlude._specialisation import Specialisation, SymbolicTrace
from postlude._staging import NeedsCopiesError
from postlude._text import Text
from postlude._trace.guarded import GuardedTrace, guarded_trace
from postlude._trace.number import NeedsConstants
from postlude._trace.sizes import ALL_SIZES
from postlude._trace.trace import buffer_of
from postlude._watching.guard import Guard

_MEMOISED_TRACES = 1024
_MEMOISED_SIZES = 1024
_MEMOISED_ARGUMENTS = 256 * _MEMOISED_SIZES  # over all sizes, since what is kept for one grows with its arguments
_MOST_CHANGES = 3  # caches are full after a run or two, but a counter would count each extra run as a call


class _Variant(NamedTuple):
    """A trace, with what it relied on other than sizes."""

    guard: Guard
    agrees: Callable[[Sequence[Any]], bool] | None  # a test of the kernels' arguments
    trace: SymbolicTrace

    def suits(self, call: Call) -> bool:
        return self.guard.holds(call.objects) and (self.agrees is None or self.agrees(call.kernel_args))


_Key = tuple[object, ...]
_Known = tuple[tuple[_Variant, Specialisation], ...]  # for one key, with the last used first


@dataclasses.dataclass
class _Family:
    """The traces of calls that differ only in their extents and strides."""

    variants: tuple[_Variant, ...] = ()  # the newest first
    varying: frozenset[int] = frozenset()  # the positions of the numbers that have been seen to


class Specialiser:
    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, options: Options, switches: Mapping[str, Any]
    ) -> None:
        self.constant_slots: frozenset[Slot] = frozenset()  # the numbers that the function has needed to see
        self._function = function
        self._options = options
        self._switches = switches
        self._parameters = parameters
        self._families: dict[Hashable, _Family] = {}
        self._memo = collections.OrderedDict[Hashable, _Known]()
        self._guards: tuple[Guard, ...] = ()  # those of the families, each once
        self._kept_last_trace = True
        self._takes_objects = False
        # One for each process, as a forked child lacks the thread that may be holding its parent's.
        self._locks: dict[int, threading.RLock] = {}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Call:
        return Call(self._parameters, args, kwargs, out, self.constant_slots)

    def find(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        """What runs `call`, and its kernels' arguments. Raises NeedsCopiesError if nothing can as it stands."""
        key = tuple(call.key)
        if known := self._memo.get(key, ()):
            # Nearly every call finds the first one, so it is tried with no further call.
            (guard, agrees, _), found = known[0]
            if guard.holds(call.objects) and (agrees is None or agrees(call.kernel_args)):
                return found, call.kernel_args
        if recalled := self._recall(call, key, known):
            return recalled, call.kernel_args
        return self._add(call)

    def captured(self) -> Hashable:
        """The part of a signature that is not in the call. It is the same only while the same traces are valid."""
        if self._takes_objects or not self._kept_last_trace:  # then only `find` can tell
            return object()
        return tuple([guard for guard in self._guards if guard.holds(())])

    def _recall(self, call: Call, key: _Key, known: _Known) -> Specialisation | None:
        """Finds a trace that holds for the call, at these sizes or at others. `known` is from the memo."""
        for variant, found in known:
            if variant.suits(call):
                return self._remember(key, variant, found, tuple(other for other in known if other[1] is not found))
        outline, numbers = call.outline()
        family = self._families.get(outline)
        for variant in family.variants if family else ():
            if (sized := variant.trace.plans.at(numbers)) and variant.suits(call):
                return self._remember(key, variant, Specialisation(variant.trace, sized, numbers), known)
        return None

    def _remember(self, key: _Key, variant: _Variant, found: Specialisation, others: _Known) -> Specialisation:
        memo = self._memo
        memo[key] = (variant, found), *others
        if len(memo) > min(_MEMOISED_SIZES, _MEMOISED_ARGUMENTS // len(key)):
            memo.popitem(last=False)
        return found

    def _add(self, call: Call) -> tuple[Specialisation, list[int | float]]:
        self._parameters.check(call.args, call.kwargs)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            self._takes_objects |= bool(call.objects)
            constant_slots = self.constant_slots
            must_settle, changes = _is_in_graph(call), 0  # whether the function runs more often than it is called
            while True:
                call = call.with_leaves(constant_slots)
                key = tuple(call.key)
                if found := self._recall(call, key, self._memo.get(key, ())):
                    break
                run, found = self._trace(call)
                must_settle |= found is not None and found.symbolic.lacks_seed
                if isinstance(run.traced, NeedsConstants):
                    constant_slots |= run.traced.slots
                    must_settle |= run.changes_state
                elif not (run.changes_state and must_settle):
                    assert found
                    self._kept_last_trace = run.guard is not None and not run.changes_state
                    if run.guard is not None and not run.changes_state:
                        self._keep(call, _Variant(run.guard, run.agrees, found.trace), found)
                    break
                elif (changes := changes + 1) == _MOST_CHANGES:
                    raise UnsupportedError(
                        "the function changes Python state each time it runs, and this call has to run it more than "
                        "once (for a number's value, for random numbers, or for torch.compile); make that change "
                        "outside the function"
                    )
            self.constant_slots = constant_slots  # only now: a call that fails says nothing about its numbers
        return found, call.kernel_args

    def _trace(self, call: Call) -> tuple[GuardedTrace, Specialisation | None]:
        leaves, input_count = call.leaves or [], len(call.kernel_args) - len(call.outputs)
        layer = self._check(call, input_count)
        buffers = [buffer_of(call, leaf) for leaf in leaves[:input_count]]
        outline, numbers = call.outline()
        with contextlib.closing(
            _core.SymbolicCall(buffers, self._varying(call, buffers, outline, numbers))
        ) as symbolic:
            run = guarded_trace(self._function, call, leaves[:input_count], symbolic.inputs)
            if isinstance(traced := run.traced, NeedsConstants):
                return run, None
            plans = symbolic.finish(
                traced.graph,
                traced.buffers,
                [
                    call.framework.buffer(str(leaf.slot), leaf.value)
                    for leaf in leaves[input_count:]
                    if not traced.writes
                ],
                call.framework.gpu(call.first),
                self._options.for_core(),
                _core.Switches(**self._switches),
                traced.operand_count,
                self._parameters.accumulator,
            )
        sized = plans.at(numbers)
        assert sized
        return run, Specialisation(SymbolicTrace(call, traced, plans, layer), sized, numbers)

    def _varying(
        self, call: Call, buffers: Sequence[_core.Buffer], outline: Hashable, numbers: Sequence[int]
    ) -> set[int]:
        """The positions of the numbers that are to be symbols."""
        function = self._function
        if ALL_SIZES in call.constant_slots or (isinstance(function, Text) and function.has_examples):
            return set()
        if not self._kept_last_trace:  # a function that runs on every call gains nothing, and may be storing its sizes
            return set()
        may_all_vary = isinstance(function, Derived) or _is_in_graph(call)
        varying = _core.all_extents(buffers) if may_all_vary else _core.likely_to_vary(buffers)
        if family := self._families.get(outline):
            family.varying |= family.variants[0].trace.plans.differences(numbers)
            varying |= family.varying
        return varying

    def _keep(self, call: Call, variant: _Variant, found: Specialisation) -> None:
        guard = next((known for known in self._guards if known.identity == variant.guard.identity), variant.guard)
        variant, families, outline = variant._replace(guard=guard), self._families, call.outline()[0]
        family = families.pop(outline, _Family())
        family.variants = variant, *family.variants
        families[outline] = family
        key = tuple(call.key)
        self._remember(key, variant, found, self._memo.get(key, ()))
        if sum(len(family.variants) for family in families.values()) > _MEMOISED_TRACES:
            self._forget_oldest()
        self._guards = tuple({kept.guard: None for family in families.values() for kept in family.variants})

    def _forget_oldest(self) -> None:
        outline, family = next(iter(self._families.items()))
        oldest, family.variants = family.variants[-1], family.variants[:-1]
        if not family.variants:
            del self._families[outline]
        for key, known in [*self._memo.items()]:
            if any(variant is oldest for variant, _ in known):
                self._memo.pop(key, None)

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


def _is_in_graph(call: Call) -> bool:
    """Whether torch.compile is tracing the call, which it does on meta tensors."""
    return type(call.first).__module__ == "postlude._torch.meta_tensors"
