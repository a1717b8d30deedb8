"""A graph that the library derived from a traced one, as a function that can be compiled in turn."""

from typing import Any

from postlude import _core
from postlude._trace.number import is_number


class Derived:
    """After the graph's own arguments it takes an array for each of its unbound symbols, with that many rows."""

    def __init__(self, graph: _core.Graph) -> None:
        self._graph = graph

    def __call__(self, *arguments: Any) -> tuple[_core.Value, ...]:
        return tuple(_core.splice(self._graph, [x.value if is_number(x) else x for x in arguments]))
