"""Runs a function once, and makes the guard on all that it read."""

import collections
import functools
import linecache
import os
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from postlude._arguments import SameArray
from postlude._errors import UnsupportedError
from postlude._imported import is_instance
from postlude._trace.number import is_number
from postlude._trace.sizes import ALL_SIZES, is_size
from postlude._watching import kinds
from postlude._watching.bytecode import Line, first_argument, reads_the_same_each_time, shows_parameters
from postlude._watching.guard import ABSENT, Guard
from postlude._watching.hook import LineHook
from postlude._watching.length import LengthShadow
from postlude._watching.state import UNKNOWN, State, nested_code

_MOST_READINGS = 16  # of a line in a loop over numbers, as reading it takes far longer than running it


class Watcher:
    def __init__(self, objects: Sequence[Any], reads_tensors: bool) -> None:
        """`objects` are the call's arguments that may have state. For `reads_tensors`, see `State`."""
        self.typed_slots: set[Hashable] = set()  # of the run-time numbers that the function gave to `type`
        self.compared: set[SameArray] = set()  # the pairs of arguments whose identities it compared
        self.typed_unknown = False  # it gave `type` something that may have been such a number
        self._state = State(objects, reads_tensors)
        self._hook = LineHook(self._wants, self._on_line)
        self._length = LengthShadow()
        self._watched: dict[int, types.CodeType] = {}  # by id
        self._readings = collections.Counter[tuple[int, int]]()  # of each line
        self._refusal: str | None = None
        self._objects = [self._state.read(f"objects[{index}]") for index in range(len(objects))]

    def holds_arrays(self) -> bool:
        """Whether the function reached an array that a trace could mistake for one of the function's own making."""
        return self._state.holds_arrays

    @property
    def saw_everything(self) -> bool:
        return not self._hook.was_displaced

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            state = self._state
            in_variables = sum(state.known(value) in self._objects for value in (*args, *kwargs.values()))
            if not shows_parameters(function) or in_variables < len(self._objects):
                self.read_objects_whole()
            state.escape(state.root(function))
            try:
                return self._hook.run(lambda: function(*args, **kwargs))
            finally:
                self._length.remove()

        return watched

    def read_objects_whole(self) -> None:
        """For when no line will show what is read from them."""
        self._state.escape(*self._objects)

    def guard(self) -> Guard:
        return self._state.finish()

    def check(self) -> None:
        """Refuses a function that has used something which cannot be watched."""
        if self._refusal is not None or self._state.unwatchable is not ABSENT:
            raise UnsupportedError(self._refusal or _cannot_watch(self._state.unwatchable))

    def _wants(self, frame: types.FrameType) -> bool:
        """Whether a frame's lines may read state for the function, and not for the tracer or a log."""
        code, module, state = frame.f_code, str(frame.f_globals.get("__name__")), self._state
        if kinds.is_ignored(module):
            if module == "postlude._specialiser" and code.co_name == "find":  # it may run none of its own function
                self._refuse(frame, "the function makes a fused call of its own; make that call outside it")
            return False
        try:
            with self._length.lifted():
                if not (self._wants_library if kinds.is_library(module) else self._wants_other)(frame, module):
                    return False
                self._watched.update((id(inner), inner) for inner in nested_code(code))
                for function in state.functions.get(id(code), []):
                    state.read_defaults(function)
                if not _is_standard(frame):
                    self._length.cover(frame)
        except Exception as error:
            self._refuse(frame, _cannot_inspect(error))
        return True

    def _wants_library(self, frame: types.FrameType, module: str) -> bool:
        """Only a library's methods can read the user's state, as `Dropout.forward` reads `self.training`."""
        code = frame.f_code
        if id(code) in self._watched and (code.co_freevars or "<" in code.co_name):  # a function inside such a method
            return True
        if code.co_varnames[:1] != ("self",):
            return False
        owner = first_argument(frame)
        if is_instance(owner, "torch.nn", "Module"):
            # `State` knows where `Module.__getattr__` looks, and guards less than its lines would.
            return (module, code.co_name) != ("torch.nn.modules.module", "__getattr__")
        return self._state.has_attributes(owner)

    def _wants_other(self, frame: types.FrameType, module: str) -> bool:
        code = frame.f_code
        if _is_standard(frame) and first_argument(frame) is os.environ:  # which `State` guards key by key
            return False
        is_called_by_watched = frame.f_back is not None and id(frame.f_back.f_code) in self._watched
        is_operator = code.co_name.startswith("__") and (
            is_called_by_watched or self._state.has_attributes(first_argument(frame))
        )
        # No line names a method that an operator calls, or that a library does, such as `autograd.Function.forward`.
        if is_operator or not (id(code) in self._watched or _is_standard(frame) or id(code) in self._state.functions):
            self._state.use_names([code.co_name])
        return is_called_by_watched or id(code) in self._state.functions or id(code) in self._watched

    def _on_line(self, frame: types.FrameType) -> None:
        if self._refusal is not None:
            return
        if reads_the_same_each_time(frame):
            place = id(frame.f_code), frame.f_lineno
            self._readings[place] += 1
            if self._readings[place] > _MOST_READINGS:
                return
        try:
            on_type, on_identity = functools.partial(self._on_type, frame), functools.partial(self._on_identity, frame)
            with self._length.lifted():
                Line(self._state, frame, on_type, on_identity).read()
        except Exception as error:
            self._refuse(frame, _cannot_inspect(error))
        if self._state.unwatchable is not ABSENT:
            self._refuse(frame, _cannot_watch(self._state.unwatchable))

    def _on_type(self, frame: types.FrameType, value: Any) -> None:
        if is_number(value) or is_size(value):
            self.typed_slots |= (value.slots if is_number(value) else None) or {ALL_SIZES}
        elif _is_standard(frame):
            return
        elif value is UNKNOWN.value:
            self.typed_unknown = True
            if not {"int", "float"}.isdisjoint(frame.f_code.co_names):  # it may be testing a size
                self.typed_slots.add(ALL_SIZES)
        elif kinds.is_stand_in(value) and _may_test_type(frame):
            self._refuse(frame, "type() of a traced array is not the class of the array itself; use isinstance")

    def _on_identity(self, frame: types.FrameType, *arrays: Any) -> None:
        slots = [vars(x)["slot"] for x in arrays if kinds.is_stand_in(x) and "slot" in vars(x)]
        if len(slots) == 2 and arrays[0] is not arrays[1]:
            self.compared.add(SameArray(*slots))
        elif slots and not all(map(kinds.is_stand_in, arrays)):
            self._refuse(frame, "the function asks whether an argument is an array that it captured; pass both")

    def _refuse(self, frame: types.FrameType, reason: str) -> None:
        """Not by raising, which would switch tracing off, and which the function could catch."""
        if self._refusal is not None:
            return
        while frame.f_back and (_is_standard(frame) or kinds.is_ignored(str(frame.f_globals.get("__name__")))):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        source = linecache.getline(file, line).strip()
        self._refusal = f"{file}:{line}: {reason}" + (f"\n    {source}" if source else "")


def _is_standard(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return kinds.is_library(module) or module.partition(".")[0] in sys.stdlib_module_names


def _may_test_type(frame: types.FrameType) -> bool:
    """An installed package that names no class of arrays only keys a cache by the type, as einops does."""
    code = frame.f_code
    return "-packages" not in code.co_filename or not {"Tensor", "ndarray"}.isdisjoint(code.co_names)


def _cannot_watch(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
    return (
        f"the function uses {name}, whose state cannot be watched, so each call would repeat what the first one got; "
        "get the value outside the function, and pass it as an argument"
    )


def _cannot_inspect(error: Exception) -> str:
    return f"what the function reads here cannot be watched, as inspecting it raised {error!r}"
