"""Runs a derived graph as generated kernels. It does so through a `Fused`, and is therefore differentiable in turn."""

from collections.abc import Container, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from postlude._core import NodeKind
from postlude._fused import Fused
from postlude._graphs.node import Node
from postlude._graphs.replay import Replay
from postlude._limits import MOST_RESULTS


class Program:
    def __init__(self, results: Sequence[Node], like: Fused, given: Container[Node] = ()) -> None:
        """`like` has the options. Nodes that are `given` are supplied, as arguments are, and not computed."""
        replay = Replay(results, given)
        self._inputs = replay.inputs
        self._fused = like._with_function(replay)

    def __call__(self, a: Any, b: Any, values: Mapping[Node, Any], out: Any = None) -> Any:
        with torch._C._DisableAutocast():  # the graph was traced under whatever applied
            return self._fused(a, b, *[values[node] for node in self._inputs], out=out)


class Evaluation:
    """Adds any number of `targets` to a table of values, and runs nothing for those that it is given."""

    def __init__(self, targets: Sequence[Node], like: Fused, given: Container[Node] = ()) -> None:
        missing = [x for x in dict.fromkeys(targets) if x not in given and x.kind is not NodeKind.ARGUMENT]
        groups = [missing[start : start + MOST_RESULTS] for start in range(0, len(missing), MOST_RESULTS)]
        self._programs = [(group, Program(group, like, given)) for group in groups]

    def __call__(self, a: Any, b: Any, values: MutableMapping[Node, Any]) -> None:
        for group, program in self._programs:
            values.update(zip(group, program(a, b, values), strict=True))
