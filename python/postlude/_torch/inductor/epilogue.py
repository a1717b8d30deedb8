"""A region as a `Fused`: planning it, and putting its call in the region's place."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from postlude._errors import UnsupportedError
from postlude._fused import Fused
from postlude._options import Options
from postlude._torch import private
from postlude._torch.dynamo.operators import Placeholder, Site
from postlude._torch.inductor import vendor
from postlude._torch.inductor.alignment import aligned_strides, has_fixed_strides
from postlude._torch.inductor.calls import insert_call
from postlude._torch.inductor.nodes import CAST, Product, elements, is_view, product_of, tensors_of
from postlude._torch.inductor.region import Region
from postlude._torch.meta_tensors import MetaTensor, as_meta, hidden_from_tracers, hint
from postlude._torch.private import inductor_config, stable_topological_sort

_HALVES = (torch.float16, torch.bfloat16)


class Epilogue:
    def __init__(self, region: Region, options: Options) -> None:
        self._region = region
        products = [product for node in region.products if (product := product_of(node))]
        module, arguments = _extract(region, products)
        self._tensors = [products[0].a, *(x.b for x in products), *filter(tensors_of, arguments)]
        self._sizes = [x for x in arguments if not tensors_of(x)]
        placeholders = {x: Placeholder(True, i) for i, x in enumerate(self._tensors)} | {
            x: Placeholder(False, i) for i, x in enumerate(self._sizes)
        }
        b = tuple(Placeholder(True, i + 1) for i in range(len(products)))
        call: Any = (Placeholder(True, 0), b if len(b) > 1 else b[0], *(placeholders[x] for x in arguments)), {}
        results = [x.meta["val"] for x in region.outputs]
        on_gpu = vendor.is_for_gpu(region.products[0], options)
        self._layouts = [(x.meta["val"].shape, _strides(x, on_gpu)) for x in region.outputs]
        self._site = Site(Fused(module.forward, True, options, {}), call, tuple((x.dtype, x.dim()) for x in results))
        self._identity = repr((module.code, call, options))  # the same for each of a model's layers

    def plan(self) -> int:
        """The number of kernels. Raises an `Error` if they would store the product, or compute it more than once."""
        arguments, _ = self._site.filled(*([as_meta(x.meta["val"]) for x in xs] for xs in (self._tensors, self._sizes)))
        out = [
            MetaTensor(tuple(map(hint, shape)), tuple(map(hint, strides)), dtype, arguments[0].device)
            for (shape, strides), (dtype, _) in zip(self._layouts, self._site.results, strict=True)
        ]
        with hidden_from_tracers(), private.DisableAutocast():
            plan = self._site.fused._request(*arguments, out=out).plan()
        if plan.splits:
            raise UnsupportedError(f"it would store the product: {plan.splits[0]}")
        if plan.product_elements > sum(map(elements, self._region.products)):
            raise UnsupportedError("its results would each need a product of their own")
        return plan.kernels

    def install(self, graph: Graph) -> None:
        inputs = {*self._tensors, *self._sizes, *self._region.products}
        with graph.inserting_before([x for x in graph.nodes if x in inputs or x.op == "placeholder"][-1].next):
            results = insert_call(graph, self._site, self._identity, self._tensors, self._sizes, self._layouts)
        for output, result in zip(self._region.outputs, results, strict=True):
            output.replace_all_uses_with(result)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()


def _strides(result: Node, on_gpu: bool) -> Any:
    """Those that the graph's later views expect, but for a ragged product's. Inductor pads that too."""
    if on_gpu and product_of(result) and (strides := aligned_strides(result)) and not has_fixed_strides(result):
        return strides
    tensor = result.meta["val"]
    return tensor.stride() if private.is_dense(tensor) else private.make_contiguous_strides_for(tensor.shape)


def _extract(region: Region, products: Sequence[Product]) -> tuple[GraphModule, list[Node]]:
    """The epilogue, and the nodes that it takes after the accumulator."""
    graph = Graph()
    accumulator = graph.placeholder("accum")
    copies: dict[Node, Node] = {}
    arguments: list[Node] = []

    def copy(node: Node) -> Node:
        if node not in copies:
            with graph.inserting_after(copies[arguments[-1]] if arguments else accumulator):
                copies[node] = graph.placeholder(f"argument{len(arguments)}")
            arguments.append(node)
        return copies[node]

    def scaled(x: Node, factor: Any) -> Node:
        return x if factor == 1 else graph.call_function(operator.mul, (x, factor))

    def rounded(x: Node, node: Node) -> Node:
        """To 16 bits, where Inductor is told to round as eager does. A cast rounds only if it changes the dtype."""
        value = node.meta.get("val")
        if not inductor_config.emulate_precision_casts or getattr(value, "dtype", None) not in _HALVES or is_view(node):
            return x
        return graph.call_method("to", (graph.call_method("float", (x,)), node.meta["val"].dtype))

    start = 0
    for node, product in zip(region.products, products, strict=True):
        value = accumulator
        if len(products) > 1:
            width = int(node.meta["val"].shape[-1])
            value, start = graph.call_method("narrow", (accumulator, -1, start, width)), start + width
        value = scaled(value, product.alpha)
        if product.bias is not None:
            value = graph.call_function(operator.add, (value, scaled(copy(product.bias), product.beta)))
        copies[node] = rounded(value, node)
    for node in region.nodes:
        args: Any = map_arg(node.args, copy)
        # Inductor too leaves a value unrounded at a cast to 16 bits, unless it is told otherwise.
        if node.target is CAST and (args[1].itemsize == 1 or inductor_config.emulate_precision_casts):
            copies[node] = graph.call_method("to", args)
        else:
            value = graph.call_function(node.target, args, map_arg(node.kwargs, copy))  # type: ignore[arg-type]
            copies[node] = rounded(value, node)
    graph.output(tuple(copies[node] for node in region.outputs))
    return GraphModule({}, graph), arguments
