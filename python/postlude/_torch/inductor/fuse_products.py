"""Cuts a region out of an ATen graph around each product, as large a one as the compiler says that it can fuse."""

from collections.abc import Hashable, Iterator, Sequence

from torch.fx import GraphModule, Node

from postlude import _core
from postlude._errors import UnsupportedError
from postlude._options import Options
from postlude._torch import private
from postlude._torch.inductor import vendor
from postlude._torch.inductor.alignment import align_operands
from postlude._torch.inductor.function import REFUSALS
from postlude._torch.inductor.log import describe, log, log_fused, reason_of, warn_or_raise
from postlude._torch.inductor.nodes import (
    Product,
    aten,
    behind_free_nodes,
    cache_of,
    elements,
    is_view,
    nbytes,
    product_of,
    value_key,
)
from postlude._torch.inductor.region import Reach, Region, grow, operand_work
from postlude._torch.inductor.region_call import RegionCall

_OTHER_PRODUCTS = (aten._scaled_mm.default, aten._grouped_mm.default)
_MOST_PARTNERS = 8  # bounds the time to plan, and how long a call's operands wait in memory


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
    obstacles = {x: why for x in products if (why := vendor.obstacle(x, options))}
    cutter = _Cutter({x for x in products if x not in obstacles}, options)
    align_operands(graph, [x for x in products if cutter.can_lead(x) and vendor.is_for_gpu(x, options)], options)
    for node in products:
        if not node.users:  # a call has replaced it
            continue
        if why := obstacles.get(node) or vendor.obstacle_alone(node, options):
            log(f"  left {describe([node])}: {why}")
        elif call := cutter.cut(node):
            call.install(graph)
        cutter.candidates.discard(node)
    graph.lint()
    module.recompile()


def _is_mutation(node: Node) -> bool:
    return isinstance(node.target, private.OpOverload) and private.schema_of(node.target).is_mutable


def _product(node: Node) -> Product:
    product = product_of(node)
    assert product
    return product


def _names(region: Region) -> str:
    return ", ".join(x.name for x in region.nodes if not is_view(x) and x not in region.products)


def _stop(region: Region) -> str:
    return f"it stops at {', '.join(region.frontier)}"


class _Cutter:
    def __init__(self, candidates: set[Node], options: Options) -> None:
        self.candidates = candidates  # the products that a call may yet take
        self._options = options
        self._plans: dict[Hashable, _core.Plan] = {}

    def can_lead(self, node: Node) -> bool:
        return node in self.candidates and not vendor.obstacle_alone(node, self._options)

    def cut(self, node: Node) -> RegionCall | None:
        self.candidates = {x for x in self.candidates if x.users}
        notes: list[str] = []
        for region in self._proposals(node, notes):
            try:
                plan = self._plan(call := RegionCall(region, self._options))
            except REFUSALS as error:
                notes.append(f"not with {_names(region) or 'no epilogue'}, as {reason_of(error)}")
            except Exception as error:
                warn_or_raise(error, _names(region))
                notes.append(f"not with {_names(region)}, which raised {error!r}")
            else:
                log_fused(region.products, _names(region), plan.kernels, [_stop(region), *notes])
                return call
        log(f"  left {describe([node])}: {'; '.join(notes)}")
        return None

    def _proposals(self, node: Node, notes: list[str]) -> Iterator[Region]:
        """The largest first."""
        siblings = self._siblings(node)
        layer = self._with_partners(siblings)
        is_long = len(layer) == 1 and vendor.dwarfs_epilogue(node, self._options)
        if not is_long and (joined := self._across_norm(layer)):
            yield joined
        for products in dict.fromkeys(map(tuple, (layer, siblings, [node]))):
            before = self._fusible_operands(products)
            is_wanted = len(products) > 1 or bool(before) or vendor.is_slower(node, self._options)
            last, is_explained = None, len(products) > 1
            for reach in reversed(Reach):
                region = grow(products, self.candidates, reach)
                if not region or (last and region.nodes == last.nodes):
                    continue
                last = region
                if (region.has_epilogue and (before or not is_long)) or (is_wanted and not _names(region)):
                    yield region.extended(before)
                elif not is_explained:
                    is_explained = True
                    gain = "too little" if region.has_epilogue else "nothing"
                    notes.append(f"fusing {_names(region) or 'it'} would save {gain}; {_stop(region)}")

    def _siblings(self, node: Node) -> list[Node]:
        """The products of the same `a` that need none of each other's results."""
        wanted = value_key(_product(node).a)
        alike = {x for x in self.candidates if value_key(_product(x).a) == wanted}
        found, downstream, x = [node], {node}, node
        while not alike <= downstream and (x := x.next).op != "root":
            if not downstream.isdisjoint(x.all_input_nodes):
                downstream.add(x)
            elif x in alike:
                found.append(x)
                downstream.add(x)
        return found

    def _with_partners(self, siblings: list[Node]) -> list[Node]:
        """Adds the products that meet them in an element, as an adapter's does, where the compiler sums them as one."""
        products, best = siblings, siblings
        while (region := grow(products, self.candidates, Reach.POINTWISE)) and region.partners:
            products = sorted({*products, *region.partners})
            if len(products) > len(siblings) + _MOST_PARTNERS:
                break
            if (region := grow(products, self.candidates, Reach.POINTWISE)) and not region.partners:
                plan = self._probe(region.extended(self._fusible_operands(products)))
                best = products if plan and plan.product_elements < sum(map(elements, products)) else best
        return best

    def _across_norm(self, layer: list[Node]) -> Region | None:
        """With the next layer, if a norm lies between. The compiler then chooses which one's kernel does the norm."""
        first = grow(layer, self.candidates, Reach.NORMALISATIONS)
        if not first or not first.followers or not self.can_lead(follower := first.followers[0]):
            return None
        following = self._with_partners(self._siblings(follower))
        second = grow(following, self.candidates, Reach.CACHES)
        if not second or not (second.has_epilogue or len(following) > 1):
            return None
        products = sorted({*layer, *following})
        joined = grow(products, self.candidates, Reach.CACHES)
        if not joined or behind_free_nodes(_product(follower).a) in joined.results:  # it is stored, whoever computes it
            return None
        return joined.extended(self._fusible_operands(layer) | self._fusible_operands(following, sides="b"))

    def _fusible_operands(self, products: Sequence[Node], sides: str = "ab") -> set[Node]:
        """The work before the products that their own kernels would do. Inductor's loops are as good as ours."""
        found: set[Node] = set()
        for side in sides:
            by_value: dict[Hashable, list[Node]] = {}
            for node in products:
                by_value.setdefault(value_key(getattr(_product(node), side)), []).append(node)
            for users in by_value.values():
                operands = [getattr(_product(x), side) for x in users]
                work, bare = operand_work(users, operands), Region(users, users, users)
                if not work or not set(products).isdisjoint(x for node in work for x in node.all_input_nodes):
                    continue
                alone, fused = self._probe(bare), self._probe(bare.extended(work))
                if alone and fused and _hides(fused, alone, nbytes(operands[0])):
                    found |= work
        return found

    def _probe(self, region: Region) -> _core.Plan | None:
        try:
            return self._plan(RegionCall(region, self._options))
        except REFUSALS:
            return None
        except Exception as error:
            warn_or_raise(error, _names(region))
            return None

    def _plan(self, call: RegionCall) -> _core.Plan:
        """Raises an `Error` if the call would do what neither the vendor's product nor Inductor need do."""
        plan = call.plan(self._plans)
        if plan.splits:
            raise UnsupportedError(f"it would store the product: {plan.splits[0]}")
        if plan.product_elements > sum(map(elements, call.region.products)):
            raise UnsupportedError("its results would each need a product of their own")
        if plan.indexed_writes < sum(cache_of(x) is not None for x in call.region.results):
            raise UnsupportedError("it would copy a whole cache")
        return plan


def _hides(fused: _core.Plan, alone: _core.Plan, operand_bytes: int) -> bool:
    """Whether the work on an operand takes no kernel of its own, or at least is never stored."""
    return fused.kernels <= alone.kernels or fused.workspace_bytes - alone.workspace_bytes < operand_bytes // 2
