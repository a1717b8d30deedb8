"""The closure variables and globals that a function reads, so that rebinding one retraces it."""

import builtins
import dis
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

from postlude._arguments import items_of
from postlude._arrays import find_framework
from postlude._constants import constant_key
from postlude._tracing.location import is_library_file


class Captures:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._cells: list[types.CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._bound: list[Any] = []  # defaults, and what a partial supplies
        self._seen: set[Callable[..., Any]] = set()
        self._visit(function)

    def hides_arrays(self) -> bool:
        """Whether it holds an array that a trace could mistake for one of the function's own making."""
        values = [*self._values(), *self._bound]
        values += [item for value in values for _, item in items_of(value) or ()]
        return any(framework and not framework.shows_captures for framework in map(find_framework, values))

    def _values(self) -> list[Any]:
        return [*map(_contents, self._cells), *(scope.get(name) for scope, name in self._globals)]

    def key(self) -> Hashable:
        return tuple(map(constant_key, self._values())) if self._cells or self._globals else None

    def _visit(self, function: Any) -> None:
        """Follows the user's own helper functions too."""
        if isinstance(function, functools.partial):
            self._bound += [*function.args, *function.keywords.values()]
            self._visit(function.func)
        elif isinstance(function, types.MethodType):
            self._visit(function.__func__)
        elif callable(function) and not isinstance(function, types.FunctionType):
            for name in ("__call__", "forward"):
                if isinstance(method := getattr(type(function), name, None), types.FunctionType):
                    self._visit(method)
        if not isinstance(function, types.FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        self._visit(getattr(function, "__wrapped__", None))
        if is_library_file(function.__code__.co_filename):
            return
        self._bound += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            if not isinstance(_contents(cell), types.ModuleType):
                self._cells.append(cell)
                self._visit(_contents(cell))
        scope = function.__globals__
        for name in _globals_read(function.__code__):
            is_builtin = name not in scope and hasattr(builtins, name)
            if not is_builtin and not isinstance(scope.get(name), types.ModuleType):
                self._globals.append((scope, name))
                self._visit(scope.get(name))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not bound yet
        return None


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _globals_read(constant)
    return tuple(dict.fromkeys(names))
