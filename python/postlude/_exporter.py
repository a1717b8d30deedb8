"""What a report keeps of its call, so that it can export it."""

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
from postlude._trace.guarded import guarded_trace
from postlude._trace.number import NeedsConstants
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
            shapes = {buffer.name: buffer.example_shape for buffer in arguments}
            shapes["accum"] = [*a.example_shape[-2:-1], *b.example_shape[-1:]]
            for index, result in enumerate(buffers[len(leaves) + len(self._constants) :]):
                shapes[function.script.result_name(index)] = result.example_shape
            function = function.resized(shapes)
        try:
            traced = guarded_trace(function, self._call, leaves, buffers).traced
        except Exception as error:  # the function's own, or its framework's
            return str(error)
        if isinstance(traced, NeedsConstants):
            return "it needs a plain number"
        if _contents(traced.constants) != _contents(self._constants):
            return "an array that it makes has other contents"
        return traced.graph


def _contents(arrays: Sequence[Any]) -> str:
    """As text, in which a NaN equals itself."""
    return repr([array.tolist() for array in arrays])


def _hollow(call: Call) -> Call:
    """The call with an empty array in the place of each of its own, so that a report keeps no memory alive."""
    empty = call.framework.allocator(dtype_name(call.first.dtype), call.first)(size=(0,))
    if empty is None:  # DTensors, whose results only their own layer allocates
        empty = call.first.new_empty(0)

    def emptied(_: Slot, value: Any) -> Any:
        is_array = find_framework(value) is not None and not call.is_host_scalar(value)
        return empty if is_array else value

    args, kwargs = substituted(0, (tuple(call.args), dict(call.kwargs)), emptied)
    return Call(call.parameters, args, kwargs, None, call.constant_slots, [])
