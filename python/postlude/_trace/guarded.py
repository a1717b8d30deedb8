"""Traces a function while watching it, to learn which later calls may use the trace."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from postlude import _core
from postlude._arguments import Leaf
from postlude._arrays import find_framework
from postlude._call import Call
from postlude._derived import Derived
from postlude._text import Text
from postlude._trace import arithmetic, leftovers
from postlude._trace.number import NeedsConstants
from postlude._trace.trace import trace
from postlude._trace.traced import Traced
from postlude._watching.guard import Guard
from postlude._watching.watcher import Watcher


@dataclasses.dataclass(frozen=True)
class GuardedTrace:
    traced: Traced | NeedsConstants
    guard: Guard | None  # None if a debugger kept some of the function's lines from being seen
    changes_state: bool  # the function changed something that it read, so its guard fails already
    agrees: Callable[[Sequence[Any]], bool] | None  # see `arithmetic.checker`


def guarded_trace(
    function: Callable[..., Any], call: Call, leaves: Sequence[Leaf], buffers: Sequence[_core.Buffer]
) -> GuardedTrace:
    watcher = Watcher(call.objects, not call.framework.shows_captures)
    if isinstance(function, Text | Derived):
        watcher.read_objects_whole()
    else:
        function = watcher.watching(function)
    places = {leaf.slot: place for place, leaf in enumerate(leaves) if not leaf.is_array}
    traced: Traced | NeedsConstants
    try:
        with arithmetic.recording() as operations, leftovers.noting() as stand_ins:
            traced = trace(function, call, leaves, buffers, watcher.holds_arrays)
        # `type` gave a stand-in's own class, so the function may have taken the wrong branch.
        numbers = {leaf.slot for leaf in leaves if find_framework(leaf.value) is None}
        if typed := (watcher.typed_slots | (numbers if watcher.typed_unknown else set())) - call.constant_slots:
            raise NeedsConstants(typed)
        if compared := watcher.compared.difference(call.constant_slots):
            raise NeedsConstants(compared)
        watcher.check()
    except NeedsConstants as needed:
        traced = NeedsConstants(needed.slots)  # without the frames that it was raised through
    guard = watcher.guard()
    try:
        changes_state = not guard.holds(call.objects)
    except NeedsConstants:  # the guard has met a run-time number that the function stored
        changes_state = True
    if changes_state:
        leftovers.replace(stand_ins)
    return GuardedTrace(
        traced,
        guard if watcher.saw_everything else None,
        changes_state,
        arithmetic.checker(operations, places),
    )
