"""Symbolic sizes as nodes of a graph."""

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from postlude._torch.inductor.nodes import value_of
from postlude._torch.private import PythonReferenceAnalysis, sympy_interp


def node_for(graph: Graph, number: int | torch.SymInt) -> Node | int:
    """Adds what computes `number` from the graph's inputs, which hold every symbol that the graph uses."""
    if isinstance(number, int):
        return number
    tracer, expression = GraphAppendingTracer(graph), number.node.expr
    symbols = {symbol: Proxy(_binding(graph, symbol), tracer) for symbol in expression.free_symbols}
    computed = sympy_interp(PythonReferenceAnalysis, symbols, expression)
    return computed.node if isinstance(computed, Proxy) else int(computed)


def _binding(graph: Graph, symbol: Any) -> Node:
    def is_it(value: Any) -> bool:
        return isinstance(value, torch.SymInt) and value.node.expr == symbol

    inputs: dict[Node, Any] = {node: value_of(node) for node in graph.find_nodes(op="placeholder")}
    for node, value in inputs.items():
        if is_it(value):
            return node
    for node, value in inputs.items():
        if isinstance(value, torch.Tensor):
            for read, numbers in ((torch.ops.aten.sym_size, value.shape), (torch.ops.aten.sym_stride, value.stride())):
                for dim in (dim for dim, number in enumerate(numbers) if is_it(number)):
                    return graph.call_function(read.int, (node, dim))
    raise AssertionError(f"no input of the graph gives {symbol}")
