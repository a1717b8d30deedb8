"""A region of an ATen graph as a call: asking the compiler for its plan, and putting it in the region's place."""

import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from postlude import _core
from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor import vendor
from postlude._torch.inductor.alignment import aligned_strides, has_fixed_strides
from postlude._torch.inductor.calls import insert_call
from postlude._torch.inductor.function import Function, copy_node, inputs_of
from postlude._torch.inductor.nodes import CAST, IOTA, aten, cache_of, is_view, product_of, source, value_key, value_of
from postlude._torch.inductor.region import Region
from postlude._torch.meta_tensors import MetaTensor, hint
from postlude._torch.private import inductor_config, stable_topological_sort

_HALVES = (torch.float16, torch.bfloat16)


class RegionCall:
    def __init__(self, region: Region, options: Options) -> None:
        self.region = region
        self._caches = {x: cache for x in region.results if (cache := cache_of(x))}
        # A trace expects its first argument's rows to vary. The operator wants caches last, and in one order.
        first = product_of(region.products[0])
        assert first
        inputs = sorted(inputs_of(region.nodes), key=lambda x: x is not first.a)
        results = sorted(region.results, key=lambda x: inputs.index(self._caches[x]) if x in self._caches else -1)
        self._function = Function(region.nodes, results, options, inputs, _copy, value_key)
        on_gpu = vendor.is_for_gpu(region.products[0], options)
        self._layouts = [(value_of(x).shape, _strides(x, on_gpu)) for x in results]

    def plan(self, known: dict[Hashable, _core.Plan]) -> _core.Plan:
        """`known` has the plans made so far, since a model's layers are alike."""
        function = self._function
        arguments = [
            dataclasses.replace(x, requires_grad=False) if isinstance(x, MetaTensor) else x for x in function.examples()
        ]
        out = [
            arguments[function.tensors.index(self._caches[x])]
            if x in self._caches
            else MetaTensor(tuple(map(hint, shape)), tuple(map(hint, strides)), value_of(x).dtype, arguments[0].device)
            for x, (shape, strides) in zip(function.results, self._layouts, strict=True)
        ]
        if (key := (function.recipe, *arguments, *out)) not in known:
            with private.DisableAutocast():
                known[key] = function.plan(arguments, out=out)
        return known[key]

    def install(self, graph: Graph) -> None:
        inputs = {*inputs_of(self.region.nodes), *self.region.products}
        with graph.inserting_before([x for x in graph.nodes if x in inputs or x.op == "placeholder"][-1].next):
            results = insert_call(graph, self._function, self._layouts, self._caches)
        for old, new in zip(self._function.results, results, strict=True):
            old.replace_all_uses_with(new)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()


def _strides(result: Node, on_gpu: bool) -> Any:
    """Those that the graph's later views expect, but for a ragged product's. Inductor pads that too."""
    if on_gpu and product_of(result) and (strides := aligned_strides(result)) and not has_fixed_strides(result):
        return strides
    tensor = value_of(result)
    return tensor.stride() if private.is_dense(tensor) else private.make_contiguous_strides_for(tensor.shape)


def _copy(graph: Graph, node: Node, copy_of: Callable[[Node], Any]) -> Node:
    """Inductor leaves 16-bit values unrounded, even at a cast, unless it is told to round as eager does."""
    rounds = inductor_config.emulate_precision_casts
    if node.target is IOTA:
        given: Any = map_arg({"length": node.args[0], **node.kwargs}, copy_of)
        layout = {"dtype": given["dtype"], "device": given["device"]}
        positions = graph.call_function(aten.arange.default, (given["length"],), layout)
        return graph.call_function(
            operator.add, (graph.call_function(operator.mul, (positions, given["step"])), given["start"])
        )
    if node.target is CAST and (value_of(node).itemsize == 1 or rounds):
        return graph.call_method("to", (copy_of(source(node)), node.args[1]))
    copy = copy_node(graph, node, copy_of)
    if rounds and getattr(value_of(node), "dtype", None) in _HALVES and not is_view(node) and not cache_of(node):
        # A cast rounds only if it changes the dtype.
        return graph.call_method("to", (graph.call_method("float", (copy,)), value_of(node).dtype))
    return copy
