"""The nodes that one fused call replaces, and the memory traffic that doing so saves."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from postlude._torch.inductor.nodes import (
    aten,
    elements,
    is_free,
    is_reduction,
    is_supported,
    is_view,
    nbytes,
    product_of,
    source,
    tensors_of,
)

_WAITS = "it waits for a later product"


class Reach(enum.Enum):
    """How far an epilogue goes. One kernel may not manage the furthest."""

    NOTHING = "the product alone"
    POINTWISE = "pointwise operations"
    REDUCTIONS = "reductions"
    NORMALISATIONS = "reductions that are used again"


@dataclasses.dataclass(frozen=True)
class Region:
    products: Sequence[Node]
    nodes: list[Node]  # the epilogue, in order
    outputs: list[Node]
    saved_bytes: int
    frontier: list[str]  # what it stops at, and why


def grow(products: Sequence[Node], order: Sequence[Node], reach: Reach, has_free_bias: bool) -> Region:
    """`order` is the whole graph. `has_free_bias` says that the vendor's product would add a bias at no cost."""
    origins = {product: frozenset([product]) for product in products}  # the products that each member comes from
    reduced: set[Node] = set()
    downstream: set[Node] = set()  # outside, and computed from the region: reading one would close a cycle
    left_behind: set[Node] = set()  # Inductor would have had these in one kernel with the region's nodes
    postponed: set[Node] = set()  # later products and their results: to wait for one keeps `a` and `b` in memory
    stops: dict[Node, str] = {}
    for node in order[order.index(products[0]) :]:
        waits = not postponed.isdisjoint(node.all_input_nodes)
        postponed.update([node] * (waits or (node not in origins and product_of(node) is not None)))
        members = [x for x in node.all_input_nodes if x in origins]
        late = downstream.intersection(node.all_input_nodes)
        if late and late <= left_behind and is_supported(node):
            left_behind.add(node)
        if not members:
            downstream.update([node] * bool(late))
            continue
        origin = frozenset().union(*(origins[x] for x in members))
        if not is_supported(node):
            stops[node] = ""
        elif late:
            stops[node] = "" if node in left_behind else "it would form a cycle"
        elif why := _WAITS if waits else _out_of_reach(node, members, reduced, sum(map(elements, origin)), reach):
            stops[node] = why
            left_behind.add(node)
        else:
            origins[node] = origin
            reduced.update([node] * (is_reduction(node) or reduced.issuperset(members)))
            continue
        downstream.add(node)

    # Views and widening casts of an output stay in the graph, for whatever reads them there.
    readers: dict[Node, list[Node]] = {}
    for stop in stops:
        for node in stop.all_input_nodes:
            if node in origins:
                while is_free(node):
                    node = source(node)
                readers.setdefault(node, []).append(stop)
    used = _ancestors(readers, lambda node: node in origins and node not in products)
    full_size = min(map(elements, products))
    used |= _ancestors(
        [x for node in used for x in node.all_input_nodes if x not in origins],
        lambda x: _is_worth_absorbing(x, full_size),
    )
    nodes = [node for node in order if node in used]
    saved = _saved_bytes(products, [x for x in nodes if x in origins], readers, left_behind, has_free_bias)
    frontier = [f"{stop.name} ({why})" if why else stop.name for stop, why in stops.items()]
    return Region(products, nodes, [node for node in order if node in readers], saved, frontier)


def _out_of_reach(node: Node, members: Sequence[Node], reduced: set[Node], size: int, reach: Reach) -> str | None:
    if reach is Reach.NOTHING and not is_view(node):
        return "it would save too little"
    if node.target is operator.getitem:
        return None
    if elements(node) > size:
        return "it is larger than the product"
    if is_reduction(node):
        return "it is a reduction" if reach is Reach.POINTWISE else None
    spreads = any(x in reduced and elements(x) < elements(node) for x in members)
    return "it uses a reduction again" if spreads and reach is not Reach.NORMALISATIONS else None


def _ancestors(roots: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and passes(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_stored_anyway(node: Node) -> bool:
    return any(_is_stored_anyway(user) if is_view(user) else not is_supported(user) for user in node.users)


def _is_worth_absorbing(node: Node, full_size: int) -> bool:
    """Inductor would not store a pointwise value that only the epilogue reads, so the epilogue computes it too."""
    if not is_supported(node) or is_reduction(node) or node.target is aten.gather.default:
        return False
    if is_view(node):
        return _is_worth_absorbing(source(node), full_size)
    if node.target is operator.getitem:
        return False
    is_constant = not any(map(tensors_of, node.all_input_nodes))
    # Anything smaller is computed once by Inductor, and would be computed for each row or column here.
    return is_free(node) or is_constant or (elements(node) >= full_size and not _is_stored_anyway(node))


def _saved_bytes(
    products: Sequence[Node],
    nodes: Sequence[Node],
    readers: dict[Node, list[Node]],
    left_behind: set[Node],
    has_free_bias: bool,
) -> int:
    """Against a vendor's product, followed by Inductor's kernels."""
    computed = _ancestors((x for x in nodes if not is_free(x)), lambda node: node in nodes or node in products)
    saved = 0
    for index, node in enumerate(products):
        product = product_of(node)
        assert product
        saved += nbytes(node) * (node not in readers)  # writing it
        saved += nbytes(node) * (node in computed)  # reading it back
        saved += nbytes(node) * (product.bias is not None and not has_free_bias)
        saved += nbytes(product.a) * (index > 0)
    for node, users in readers.items():
        if node in products:
            saved -= nbytes(node) * (node in computed and not left_behind.isdisjoint(users))
        else:
            saved -= nbytes(node) * (left_behind.issuperset(users) + (not left_behind.isdisjoint(users)))
    # A reduction down the columns takes Inductor a pass of its own.
    full_size = min(map(elements, products))
    across = [x for x in nodes if is_reduction(x) and elements(source(x)) >= full_size and _keeps_columns(x)]
    return saved + max(map(nbytes, products)) * bool(across)


def _keeps_columns(reduction: Node) -> bool:
    dims = reduction.args[1] if len(reduction.args) > 1 else None
    rank = tensors_of(source(reduction))[0].dim()
    return isinstance(dims, list | tuple) and bool(dims) and all(dim not in (-1, rank - 1) for dim in dims)
