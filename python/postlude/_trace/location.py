"""Finds the user's own line for an error."""

import functools
import pathlib
import sys
import traceback

from postlude._errors import ArgumentError, Error, OperandError

_LIBRARIES = ("postlude", "torch", "numpy", "cupy", "cupyx", "scipy", "contextlib", "functools")


@functools.cache
def is_library_file(filename: str) -> bool:
    for name in _LIBRARIES:
        if file := getattr(sys.modules.get(name), "__file__", None):
            path = pathlib.PurePath(file)
            if filename == file or (path.stem == "__init__" and pathlib.PurePath(filename).is_relative_to(path.parent)):
                return True
    return False


def located(error: Error) -> Error:
    """The same error, with the innermost line of the user's that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
    if not frames:
        return error
    frame, kind = frames[-1], OperandError if type(error) is ArgumentError else type(error)
    return kind(f"{frame.filename}:{frame.lineno}: {error}" + (f"\n    {frame.line}" if frame.line else ""))
