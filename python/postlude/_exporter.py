"""What a report keeps of its call, so that it can export it."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from postlude import _core
from postlude._arguments import Slot, substituted
from postlude._arrays import find_framework, framework_of
from postlude._call import Call
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, UnsupportedError
from postlude._text import Text
from postlude._trace.number import NeedsConstants
from postlude._trace.sizes import SizeTracker
from postlude._trace.trace import trace
from postlude._trace.traced import Traced


class Exporter:
    def __init__(self, function: Callable[..., Any], call: Call, request: _core.Request, traced: Traced):
        self._function = function
        self._call = _hollow(call)
        self._request = request
        self._constants = traced.constants
        self._written = [write.name for write in traced.writes]

    def export(self, path: str | os.PathLike[str], format: str, architecture: int | None) -> pathlib.Path:
        formats = _core.ExportFormat.__members__
        if not isinstance(format, str) or format not in formats:
            raise ArgumentError(f"format must be {' or '.join(map(repr, formats))}, not {format!r}")
        if architecture is not None and (type(architecture) is not int or architecture not in (80, 90, 100)):
            raise ArgumentError(f"architecture must be 80, 90 or 100, not {architecture!r}")
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"export takes a path, not {type(path).__name__}")
        if self._written:
            raise UnsupportedError(
                f"the function writes to {self._written[0]} in place, which an export cannot; return the new value, "
                "and give that argument to explain as out="
            )
        on_host = [self._call.framework.moved(array, None) for array in self._constants]
        addresses = [framework_of(array).address(array) for array in on_host]
        suffix, warning = _core.export_call(
            self._request,
            self._retrace,
            self._find_hidden_use,
            addresses,
            os.fsencode(path),
            formats[format],
            architecture or 0,
        )
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
        return pathlib.Path(os.fsdecode(path) + suffix)

    def _retrace(self, buffers: Sequence[_core.Buffer]) -> _core.Graph | str:
        function, leaves = self._function, self._call.leaves or []
        if isinstance(function, Text) and function.has_examples:
            a, b, *arguments = buffers[: len(leaves)]
            shapes = {buffer.name: buffer.shape for buffer in arguments} | {"accum": [*a.shape[-2:-1], *b.shape[-1:]]}
            for index, result in enumerate(buffers[len(leaves) + len(self._constants) :]):
                shapes[function.script.result_name(index)] = result.shape
            function = function.resized(shapes)
        try:
            traced = trace(function, self._call, leaves, lambda: False, buffers)
        except NeedsConstants as needed:
            return str(needed.__context__ or "it needs the value of a run-time number")
        except Exception as error:  # the function's own, or its framework's
            return str(error)
        if _contents(traced.constants) != _contents(self._constants):
            return "an array that it makes has other contents"
        return traced.graph

    def _find_hidden_use(self, few: Sequence[_core.Buffer], many: Sequence[_core.Buffer]) -> str:
        if isinstance(self._function, Text):  # whose arithmetic the library follows itself
            return ""
        try:
            return self._run_tracked(many, self._run_tracked(few, None).sizes).hidden_use
        except (Exception, NeedsConstants) as error:
            return f"it gives M to something that takes only a plain number ({error})"

    def _run_tracked(self, buffers: Sequence[_core.Buffer], at_other_m: Sequence[int] | None) -> SizeTracker:
        tracker = SizeTracker(buffers[0].shape[-2], at_other_m)

        def tracked(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if self._call.framework.name == "PyTorch":
                    from postlude._trace.torch.sizes import TrackedSizes

                    stack.enter_context(TrackedSizes(tracker))
                stack.enter_context(tracker.tracking())
                return self._function(*args, **kwargs)

        trace(tracked, self._call, self._call.leaves or [], lambda: False, buffers)
        return tracker


def _contents(arrays: Sequence[Any]) -> str:
    """As text, in which a NaN equals itself."""
    return repr([array.tolist() for array in arrays])


def _hollow(call: Call) -> Call:
    """The call with an empty array in the place of each of its own, so that a report keeps no memory alive."""
    empty = call.framework.allocator((0,), dtype_name(call.first.dtype), call.first)()

    def emptied(_: Slot, value: Any) -> Any:
        is_array = find_framework(value) is not None and not call.is_host_scalar(value)
        return empty if is_array else value

    args, kwargs = substituted(0, (tuple(call.args), dict(call.kwargs)), emptied)
    return Call(call.parameters, args, kwargs, None, call.constant_slots, [])
