"""Text in Postlude's language, as a function that the rest of the package can trace."""

import contextlib
import functools
import inspect
import operator
import unicodedata
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from postlude import _core
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.number import NeedsConstants, is_number, numbers_in
from postlude._trace.tracer import Tracer

Examples = Mapping[str, tuple[str, tuple[int, ...]]]  # a dtype and a shape for each name

_INT64 = range(-(2**63), 2**63)


class _AsWritten:
    """Stands in a signature for a default, which only the script can evaluate."""

    def __repr__(self) -> str:
        return "..."


class Text:
    """With `examples`, it is read by the rules of CUTLASS's Python EVT."""

    def __init__(
        self,
        text: str,
        file: str = "<epilogue>",
        first_line: int = 1,
        is_epilogue: bool = True,
        examples: Examples | None = None,
    ) -> None:
        self._origin = text, file, first_line, is_epilogue, examples
        self._is_epilogue = is_epilogue
        self._examples = examples
        self.has_examples = examples is not None
        self.script = _core.Script(
            text.encode(errors="replace"), file.encode(errors="replace").decode(), first_line, is_epilogue
        )
        self.__name__ = self.__qualname__ = self.script.name or "<expression>"
        self.__doc__ = text
        self.__signature__ = _signature_of(self.script, is_epilogue)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self.__signature__.bind(*args, **kwargs).arguments
        names = list(self.__signature__.parameters)
        accumulator = given[names.pop(0)] if self._is_epilogue else None
        arguments = {index: _datum(name, given[name]) for index, name in enumerate(names) if name in given}
        integers = [number for number in numbers_in(list(given.values())) if isinstance(number, int)]
        try:
            return self.script.evaluate(accumulator, arguments, self._examples, functools.partial(_limit, integers))
        except UnsupportedError:
            # An integer may be a size or a dimension. Floats seldom are, and should stay run-time values.
            _limit(integers, 0)
            raise

    def resized(self, shapes: Mapping[str, Sequence[int]]) -> "Text":
        """With other shapes for some examples, each of which keeps its rank by its leading dimensions."""
        examples = dict(self._examples or {})
        for name in examples.keys() & shapes.keys():
            dtype, old = examples[name]
            rank = min(len(old), len(shapes[name]))
            examples[name] = dtype, (*old[: len(old) - rank], *shapes[name][len(shapes[name]) - rank :])
        return Text(*self._origin[:4], examples)

    def __reduce__(self) -> Any:
        return Text, self._origin


class TextTracer(Tracer):
    """The script works on bare values, so that it means the same for every framework's arrays."""

    default_float = "float32"

    def wrap(self, value: Any) -> Any:
        return value

    def unwrap(self, result: _core.Value) -> _core.Value:
        return result

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _limit(integers: Sequence[Any], magnitude: int) -> None:
    """Lets these arguments stay run-time values only in calls where they are below `magnitude`."""
    if integers and magnitude == 0:
        raise NeedsConstants(slot for number in integers for slot in number.slots) from None
    # Each call checks that a sum of run-time integers fits 64 bits, and makes them constants if it does not.
    for number in integers:
        for headroom in (_INT64.stop - magnitude, _INT64.start + magnitude):
            operator.add(number, headroom)


def _signature_of(script: _core.Script, is_epilogue: bool) -> inspect.Signature:
    parameters = [inspect.Parameter("accum", inspect.Parameter.POSITIONAL_ONLY)] if is_epilogue else []
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        for index, name in enumerate(script.argument_names):
            default = _AsWritten() if script.has_default(index) else inspect.Parameter.empty
            if default is inspect.Parameter.empty and parameters and parameters[-1].default is not default:
                kind = inspect.Parameter.KEYWORD_ONLY
            # Python normalises a call's keywords, so that the two ways to write a letter such as mu are one.
            parameters.append(inspect.Parameter(unicodedata.normalize("NFKC", name), kind, default=default))
        return inspect.Signature(parameters)
    except ValueError as error:
        raise UnsupportedError(f"Python cannot take the text's arguments: {error}") from None


def _datum(name: str, value: Any) -> Any:
    if is_number(value):
        return value.value
    if value is None or isinstance(value, _core.Value | bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) and int(value) in _INT64 else float(value)
    if isinstance(value, tuple | list):
        return tuple(_datum(name, item) for item in value)
    try:
        return dtype_name(value)
    except ArgumentError:
        raise ArgumentError(
            f"{name} is a {type(value).__name__}; text takes arrays, numbers, bools, strings, dtypes and tuples"
        ) from None
