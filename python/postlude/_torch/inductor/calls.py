"""Puts a site's call into a graph."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from postlude._torch.dynamo.operators import CALL, Site
from postlude._torch.inductor.symbols import node_for
from postlude._torch.private import detect_fake_mode

Layout = tuple[Sequence[Any], Sequence[Any]]  # a shape and strides


def insert_call(
    graph: Graph, site: Site, identity: str, tensors: list[Node], sizes: list[Node], layouts: Sequence[Layout]
) -> list[Node]:
    """Returns the results. Calls with one `identity` share a site, and so its traces."""
    numbers = [n for shape, strides in layouts for n in (*shape, *strides)]
    call = graph.call_function(CALL, (site.register(identity), tensors, sizes, [node_for(graph, n) for n in numbers]))
    with detect_fake_mode(tensors[0].meta["val"]):  # type: ignore[union-attr]
        call.meta["val"] = site.allocate(tensors[0].meta["val"], numbers)
    results = [graph.call_function(operator.getitem, (call, index)) for index in range(len(layouts))]
    for result, value in zip(results, call.meta["val"], strict=True):
        result.meta["val"] = value
    return results
