"""Reports each line that a function runs, through `sys.settrace`, and passes every event on to a debugger."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class LineHook:
    """Calls `on_line` before each line of the frames for which `wants` is true, in this thread alone."""

    def __init__(self, wants: Callable[[FrameType], bool], on_line: Callable[[FrameType], None]) -> None:
        self.was_displaced = False  # by `breakpoint()`, say, so that some lines went unreported
        self._wants = wants
        self._on_line = on_line
        self._import: FrameType | None = None  # the outermost one under way
        self._outer: Any = None  # the trace function of a debugger or of coverage

    def run(self, function: Callable[[], _Result]) -> _Result:
        self._outer = sys.gettrace()
        sys.settrace(self)
        try:
            return sys.call_tracing(function, ())  # tracing is otherwise off at a debugger's prompt
        finally:
            self.was_displaced = sys.gettrace() is not self
            if sys.gettrace() in (self, None):
                sys.settrace(self._outer)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        outer_local = self._outer and self._forward(self._outer, frame, event, argument)
        if self._import is not None:
            return outer_local
        if frame.f_code.co_name == "_find_and_load":  # an import makes many calls, and runs only once
            self._import = frame
        elif not self._wants(frame):
            return outer_local
        outer_wants_lines, frame.f_trace_lines = frame.f_trace_lines, True

        def local(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal outer_local
            if outer_local and self._outer and (outer_wants_lines or event != "line"):
                outer_local = self._forward(outer_local, frame, event, argument) or outer_local
            if frame is self._import:
                self._import = None if event == "return" else frame
            elif event == "line":
                self._on_line(frame)
                # Before 3.13, Python now writes this snapshot of the variables back. Taking it again keeps that from
                # undoing what another thread has just assigned to a closure variable.
                frame.f_locals  # noqa: B018
            return local

        return local

    def _forward(self, tracer: Any, frame: FrameType, event: str, argument: Any) -> Any:
        """Coverage installs itself again when it is called, and a debugger removes itself when told to continue."""
        was_installed = sys.gettrace() is self
        local = tracer(frame, event, argument)
        if was_installed and sys.gettrace() is not self:
            self._outer = sys.gettrace()
            sys.settrace(self)
        return local
