"""The nodes of an ATen graph that one call can replace: some products, and what `jit` supports around them."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Collection, Iterable, Sequence

from torch.fx import Node

from postlude._torch.inductor.nodes import (
    aten,
    behind_free_nodes,
    cache_of,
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

_NARROW = 4  # an adapter's first product is at least this many times smaller than the layer's


class Reach(enum.IntEnum):
    """How far a region goes after its products. The compiler may not manage the furthest without storing one."""

    PRODUCTS = enum.auto()
    POINTWISE = enum.auto()
    REDUCTIONS = enum.auto()
    NORMALISATIONS = enum.auto()  # reductions that are used again
    CACHES = enum.auto()  # assignments through indices to the graph's inputs


@dataclasses.dataclass(frozen=True)
class Region:
    products: Sequence[Node]
    nodes: list[Node]  # in order, with the products
    results: list[Node]
    frontier: Sequence[str] = ()  # what it stops at, and why
    has_epilogue: bool = False  # whether it takes work from Inductor that Inductor would need a pass for
    partners: Sequence[Node] = ()  # later products whose results meet the region's in an element
    followers: Sequence[Node] = ()  # later products of rows that the region has normalised

    def extended(self, nodes: Iterable[Node]) -> "Region":
        return dataclasses.replace(self, nodes=sorted({*self.nodes, *nodes}))


def grow(products: Sequence[Node], candidates: Collection[Node], reach: Reach) -> Region | None:
    """`candidates` are the products that the vendor need not keep. None if no one call can hold `products`."""
    growth = _Growth(products, candidates, reach)
    node = products[0]
    while node.op != "root":
        if not growth.visit(node):
            return None
        node = node.next
    return growth.region()


class _Growth:
    def __init__(self, products: Sequence[Node], candidates: Collection[Node], reach: Reach) -> None:
        self._products, self._candidates, self._reach = products, candidates, reach
        self._size = max(map(elements, products))
        self._origins: dict[Node, frozenset[Node]] = {}  # the members, and the products that each comes from
        self._reduced: set[Node] = set()
        self._normalised: set[Node] = set()  # computed from a reduction that is used again
        self._downstream: set[Node] = set()  # outside, and computed from the region: reading one would close a cycle
        self._left_behind: set[Node] = set()  # Inductor would have had these in one kernel with the region's nodes
        self._later: set[Node] = set()  # computed from a later product that is not narrow
        self._postponed: set[Node] = set()  # to wait for one of these would keep the operands in memory for long
        self._stops: dict[Node, str] = {}
        self._partners: set[Node] = set()

    def visit(self, node: Node) -> bool:
        inputs = node.all_input_nodes
        late = self._downstream.intersection(inputs)
        if node in self._products:
            self._origins[node] = frozenset([node])
            return not late
        is_later, waits = not self._later.isdisjoint(inputs), not self._postponed.isdisjoint(inputs)
        is_wide = product_of(node) is not None and not self._is_narrow(node)
        self._later.update([node] * (is_later or is_wide))
        self._postponed.update([node] * (waits or (is_wide and (is_later or node in self._candidates))))
        if late and late <= self._left_behind and is_supported(node):
            self._left_behind.add(node)
        members = [x for x in inputs if x in self._origins]
        if members:
            if (why := self._reason_to_stop(node, members, bool(late), waits)) is None:
                self._take(node, members)
                return True
            self._stops[node] = why
        self._downstream.update([node] * bool(late or members))
        return True

    def _is_narrow(self, node: Node) -> bool:
        return elements(node) * _NARROW <= self._size

    def _reason_to_stop(self, node: Node, members: Sequence[Node], is_late: bool, waits: bool) -> str | None:
        if cache_of(node) and self._reach is Reach.CACHES and not is_late and not waits:
            return None
        if not is_supported(node) or any(map(cache_of, members)):
            return ""
        if is_late or waits:
            self._find_partners(node)
        if is_late:
            return "" if node in self._left_behind else "it would form a cycle"
        why = "it waits for a later product" if waits else self._out_of_reach(node, members)
        self._left_behind.update([node] * bool(why))
        return why

    def _out_of_reach(self, node: Node, members: Sequence[Node]) -> str | None:
        if self._reach is Reach.PRODUCTS and not is_view(node):
            return "it would save too little"
        if node.target is operator.getitem:
            return None
        if elements(node) > sum(map(elements, self._origins_of(members))):
            return "it is larger than the product"
        if is_reduction(node):
            return "it is a reduction" if self._reach < Reach.REDUCTIONS else None
        is_far = self._spreads(node, members) and self._reach < Reach.NORMALISATIONS
        return "it uses a reduction again" if is_far else None

    def _origins_of(self, members: Sequence[Node]) -> frozenset[Node]:
        return frozenset().union(*(self._origins[x] for x in members))

    def _spreads(self, node: Node, members: Sequence[Node]) -> bool:
        return any(x in self._reduced and elements(x) < elements(node) for x in members)

    def _take(self, node: Node, members: Sequence[Node]) -> None:
        self._origins[node] = self._origins_of(members)
        self._normalised.update([node] * (self._spreads(node, members) or not self._normalised.isdisjoint(members)))
        self._reduced.update([node] * (is_reduction(node) or self._reduced.issuperset(members)))

    def _find_partners(self, node: Node) -> None:
        """The products that `node` waits for, and that could run with the region's own."""
        blocked = self._downstream | self._postponed
        between = ancestors([node], lambda x: x is node or (x in blocked and is_supported(x)))
        for product in (x for each in between for x in each.all_input_nodes if x in blocked and x in self._candidates):
            operands = product.all_input_nodes
            if blocked.isdisjoint(operands) and all(self._is_narrow(x) for x in operands if x in self._origins):
                self._partners.add(product)

    def region(self) -> Region:
        # Views and widening casts of a result stay in the graph, for whatever reads them there.
        readers: dict[Node, list[Node]] = {}
        for stop in self._stops:
            for node in stop.all_input_nodes:
                if node in self._origins:
                    readers.setdefault(behind_free_nodes(node), []).append(stop)
        members = ancestors(readers, self._origins.__contains__)
        epilogue = members.difference(self._products)
        wide = min(elements(x) for x in self._products if not self._is_narrow(x))
        feeds = ancestors(
            (x for node in epilogue if not cache_of(node) for x in node.all_input_nodes),
            lambda x: x not in self._origins and _is_worth_absorbing(x, wide),
        )
        return Region(
            self._products,
            sorted(members | feeds),
            sorted(readers),
            [f"{stop.name} ({why})" if why else stop.name for stop, why in self._stops.items()],
            any(map(_reduces_rows, epilogue)) or not (all(map(is_free, epilogue)) or self._hands_back_as_much(readers)),
            sorted(self._partners),
            [x for x in self._stops if x in self._candidates and getattr(product_of(x), "a", None) in self._normalised],
        )

    def _hands_back_as_much(self, readers: dict[Node, list[Node]]) -> bool:
        """Whether the work that is left to Inductor reads as much as it would from the products themselves."""
        if any(not self._left_behind.isdisjoint(readers.get(x, ())) for x in self._products if not self._is_narrow(x)):
            return len(self._products) == 1
        handed = [x for x, stops in readers.items() if self._left_behind.issuperset(stops)]
        return sum(map(nbytes, handed)) >= sum(map(nbytes, self._products))


def ancestors(roots: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and passes(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def operand_work(products: Sequence[Node], operands: Collection[Node]) -> set[Node]:
    """What computes `operands` and nothing else, such as a norm, or the decoding of a weight."""
    supported = sorted(ancestors(operands, lambda x: is_supported(x, before_product=True)))
    constants: set[Node] = set()  # such as the places of bit fields, which the compiler must see
    for node in supported:
        constants.update([node] * constants.issuperset(node.all_input_nodes))
    found = set(products)
    for node in reversed(supported):
        is_own = not found.isdisjoint(node.users) if node in constants else found.issuperset(node.users)
        found.update([node] * is_own)
    found.difference_update(products)
    for node in sorted(found):  # a view of something outside is an argument, and costs nothing there
        found.difference_update([node] * (is_view(node) and source(node) not in found))
    return found


def _reduces_rows(node: Node) -> bool:
    """A reduction down the columns takes Inductor a pass of its own."""
    dims = node.args[1] if is_reduction(node) and len(node.args) > 1 else None
    if not isinstance(dims, list | tuple) or not dims:
        return False
    return all(dim not in (-1, tensors_of(source(node))[0].dim() - 1) for dim in dims)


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
