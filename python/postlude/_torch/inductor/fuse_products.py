"""Gives each matrix product of a graph the largest epilogue that is worth fusing."""

from collections.abc import Sequence

from torch.fx import GraphModule, Node

from postlude._errors import ArgumentError, UnsupportedError
from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor import vendor
from postlude._torch.inductor.alignment import align_operands
from postlude._torch.inductor.epilogue import Epilogue
from postlude._torch.inductor.log import log, warn_or_raise
from postlude._torch.inductor.nodes import aten, elements, is_view, product_of, value_key
from postlude._torch.inductor.region import Reach, grow

_OTHER_PRODUCTS = (aten._scaled_mm.default, aten._grouped_mm.default)


def fuse_products(module: GraphModule, options: Options, title: str) -> None:
    graph = module.graph
    products = [node for node in graph.nodes if product_of(node) or node.target in _OTHER_PRODUCTS]
    if not products:
        return
    log(f"postlude: {title} graph with {len(products)} products")
    # The graph is reordered, which is safe so long as it changes its inputs only at the end.
    if mutation := next((x for x in graph.nodes if _is_mutation(x) and x.target is not aten.copy_.default), None):
        log(f"  left all: {mutation.name} changes a tensor in place")
        return
    align_operands(
        graph, [x for x in products if not vendor.obstacle(x, options) and vendor.is_for_gpu(x, options)], options
    )
    taken: set[Node] = set()
    for node in products:
        if node in taken or not node.users:
            continue
        if obstacle := vendor.obstacle(node, options):
            log(f"  left {_describe([node])}: {obstacle}")
            continue
        order = list(graph.nodes)
        siblings = _siblings(
            node, [x for x in products if x not in taken and x.users and not vendor.obstacle(x, options)], order
        )
        for group in [siblings, [node]] if len(siblings) > 1 else [siblings]:
            if epilogue := _best_epilogue(group, order, options):
                epilogue.install(graph)
                taken.update(group)
                break
    graph.lint()
    module.recompile()


def _is_mutation(node: Node) -> bool:
    return isinstance(node.target, private.OpOverload) and private.schema_of(node.target).is_mutable


def _describe(products: Sequence[Node]) -> str:
    shapes = [x.meta["val"].shape for x in products]
    return ", ".join(f"{x.name} [{'x'.join(map(str, shape))}]" for x, shape in zip(products, shapes, strict=True))


def _siblings(node: Node, products: Sequence[Node], order: Sequence[Node]) -> list[Node]:
    """The products of the same `a` that need none of each other's results. They can lie side by side along N."""

    def key(x: Node) -> object:
        product = product_of(x)
        return value_key(product.a) if product and isinstance(x.meta["val"].shape[-1], int) else x

    wanted = key(node)
    candidates = {x for x in products if key(x) == wanted}
    found: list[Node] = []
    downstream: set[Node] = set()
    for x in order:
        if not downstream.isdisjoint(x.all_input_nodes):
            downstream.add(x)
        elif x is node or (found and x in candidates):
            found.append(x)
            downstream.add(x)
    return found


def _best_epilogue(products: Sequence[Node], order: Sequence[Node], options: Options) -> Epilogue | None:
    on_gpu = vendor.is_for_gpu(products[0], options)
    least_bytes = vendor.least_saving(products, options)
    regions = {tuple(region.nodes): region for reach in Reach if (region := grow(products, order, reach, on_gpu))}
    notes: list[str] = []
    for region in sorted(regions.values(), key=lambda region: (-region.saved_bytes, len(region.nodes))):
        names = ", ".join(x.name for x in region.nodes if not is_view(x))
        stops = f"it stops at {', '.join(region.frontier)}"
        if region.saved_bytes < least_bytes and len(products) == 1:
            if not vendor.is_slower(products[0], options):
                gain = "too little" if region.saved_bytes > 0 else "nothing"
                notes.append(f"fusing {names or 'it'} would save {gain}; {stops}")
                break
            if names:
                continue
        try:
            epilogue = Epilogue(region, options)
            kernels = epilogue.plan()
        except (UnsupportedError, ArgumentError) as error:
            notes.append(f"not with {names or 'no epilogue'}, as {error}")
            continue
        except Exception as error:
            warn_or_raise(error, names)
            notes.append(f"not with {names}, which raised {error!r}")
            continue
        passes = region.saved_bytes / sum(x.meta["val"].element_size() * elements(x) for x in products)
        summary = f"{kernels} kernel{'s' * (kernels > 1)}, saving {passes:.1f} passes over the product"
        log(f"  fused {_describe(products)}{names and ' with '}{names}: {'; '.join([summary, stops, *notes])}")
        return epilogue
    log(f"  left {_describe(products)}{' apart' * (len(products) > 1)}: {'; '.join(notes)}")
    return None
