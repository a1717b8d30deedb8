"""`trace`, for functions that were written for CUTLASS's Python EVT."""

import enum
import inspect
import math
import numbers
import operator
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

from postlude import _core
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, UnsupportedError
from postlude._fused import Fused, fuse
from postlude._text import Examples, Text

# The members of CUTLASS's DataType that Postlude has.
_ELEMENTS = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "tf32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def trace(fn: Callable[..., Any] | str, example_tensors: Mapping[str, Any]) -> Fused:
    """Reads the source of `fn` as CUTLASS's Python EVT would, and returns a `Fused` for the examples' shapes.

    Args:
        fn: A function in the epilogue language, or its text. It is never called.
        example_tensors: By name, an example for each parameter and each result: an array, a number, or an object with
            `element` and `shape`. A result takes its example's shape and dtype.
    """
    if not isinstance(example_tensors, Mapping):
        raise ArgumentError(f"example_tensors maps names to examples; it is not a {type(example_tensors).__name__}")
    examples = {name: _spec_of(name, example) for name, example in example_tensors.items()}
    text = Text(fn, examples=examples) if isinstance(fn, str) else Text(*_source_of(fn), examples=examples)
    _rehearse(text.script, examples, example_tensors)
    return fuse(text)


def _spec_of(name: str, example: Any) -> tuple[str, tuple[int, ...]]:
    if isinstance(name, str) and isinstance(example, numbers.Real):
        return "float32", (1,)
    element = getattr(example, "element", getattr(example, "dtype", None))
    if not isinstance(name, str) or element is None or not hasattr(example, "shape"):
        raise ArgumentError(
            f"the example for {name!r} is a {type(example).__name__}; "
            "under a name, give an array, a number, or an object with element and shape"
        )
    spelling = element.name if isinstance(element, enum.Enum) else element
    try:
        dtype = _ELEMENTS.get(str(spelling)) or dtype_name(spelling)
        shape = tuple(map(operator.index, example.shape))
    except (ArgumentError, TypeError) as error:
        raise ArgumentError(f"the example for {name}: {error}") from None
    if min(shape, default=0) < 0:
        raise ArgumentError(f"the example for {name} has shape {shape}")
    return dtype, shape


def _source_of(fn: Any) -> tuple[str, str, int]:
    """The def, after a line that says what the names that it captured stand for; its file; and that line's number."""
    function = inspect.unwrap(getattr(fn, "__func__", fn))
    if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
        raise ArgumentError(f"trace takes a def or its text, not {function!r}; fuse takes any callable")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise UnsupportedError(f"Python has kept no source for {function.__name__}; pass it as a string") from None
    source = "".join(lines)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    captures = [_capture(name, scope[name]) for name in sorted(scope.keys() & re.findall(r"\w+", source))]
    margin = source[: len(source) - len(source.lstrip())]
    return f"{margin}{'; '.join(filter(None, captures))}\n{source}", function.__code__.co_filename, first_line - 1


def _capture(name: str, value: Any) -> str | None:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}" if all(map(str.isidentifier, value.__name__.split("."))) else None
    if isinstance(value, types.FunctionType) and value.__module__ == "postlude.ops":
        return f"from postlude.ops import {value.__name__} as {name}"
    literal = _literal(value)
    return literal and f"{name} = {literal}"


def _literal(value: Any) -> str | None:
    if isinstance(value, numbers.Integral):
        return str(value if isinstance(value, bool) else int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if isinstance(value, tuple | list) and len(value) < 100 and all(isinstance(x, numbers.Integral) for x in value):
        return str(list(map(int, value)))
    return None


def _rehearse(script: _core.Script, examples: Examples, given: Mapping[str, Any]) -> None:
    """Traces the script on the examples, so that a mistake shows here and not at the first call."""
    for index, name in enumerate(script.argument_names):
        if name not in given and not script.has_default(index):
            raise ArgumentError(f"example_tensors has no example for {name}")
    if "accum" not in examples or len(examples["accum"][1]) < 2:
        raise ArgumentError("example_tensors needs an example for accum, with shape (M, N) or (batch, M, N)")

    recording = _core.Trace("float32")

    def stand_in(index: int, name: str) -> Any:
        if isinstance(given[name], int):  # it may be a size
            return given[name]
        if isinstance(given[name], numbers.Real):
            return recording.argument(index, _core.Buffer.number(name, "float64"))
        dtype, shape = examples[name]
        return recording.argument(index, _core.Buffer(name, 0, dtype, shape, ()))

    try:
        names = script.argument_names
        arguments = {index: stand_in(index, name) for index, name in enumerate(names) if name in given}
        returned = script.evaluate(stand_in(0, "accum"), arguments, examples)
    finally:
        recording.close()
    results = {script.result_name(index) for index in range(len(returned) if isinstance(returned, tuple) else 1)}
    unused, undeclared = examples.keys() - {"accum", *names, *results}, results - {"", *given}
    if unused and undeclared:
        raise ArgumentError(
            f"example_tensors has no example for the result {min(undeclared)}, and nothing is named {min(unused)}"
        )
