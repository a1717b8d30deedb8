"""What tracing a function gives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from postlude import _core
from postlude._trace.writes import Write


@dataclasses.dataclass(frozen=True)
class Traced:
    graph: _core.Graph
    buffers: list[_core.Buffer]  # the call's arrays and run-time numbers, and then the constants
    constants: list[Any]  # arrays that the function made from numbers alone
    pack: Callable[[Sequence[Any]], Any]  # gives results the structure that the function gave them
    operand_count: int  # for an epilogue: a, the matrices of b, and the ends of its groups
    obstacles: dict[str, _core.Graph | None]  # reasons to refuse a gradient of a graph's results, or any at all
    returned_count: int  # of the graph's results. The rest are only written to arguments
    writes: tuple[Write, ...]
    lacks_seed: bool  # it draws random numbers, so it must never run. The call is to be made again, with a seed
