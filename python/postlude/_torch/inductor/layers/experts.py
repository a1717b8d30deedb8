"""The nodes around a grouped product that one call replaces: all that has a row for each of the product's.

The call takes the place of the last of them, and no other node moves. So a region holds only nodes that can wait.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch.fx import Node

from postlude._torch.inductor.layers.effects import Effects, is_size_query, memory_of
from postlude._torch.inductor.nodes import tensors_of, value_of
from postlude._torch.meta_tensors import hint
from postlude._trace.torch.products import PRODUCTS
from postlude._trace.torch.reductions import REDUCTIONS

EffectsOf = Callable[[Node], Effects | None]


def is_grouped_product(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return node.op == "call_function" and name.partition(".")[0] in ("_grouped_mm", "grouped_mm")


def operands_of(product: Node) -> list[Node] | None:
    """The rows, the matrices and the ends, if it has that form."""
    by_rank = {x.dim(): node for node in product.all_input_nodes for x in tensors_of(node)}
    return [by_rank[2], by_rank[3], by_rank[1]] if by_rank.keys() == {1, 2, 3} else None


def is_alias(node: Node) -> bool:
    """A view, an item of a tuple, or an operation that returns its argument."""
    return bool(memory := memory_of(node)) and memory <= memory_of(*node.all_input_nodes)


def is_view(node: Node, effects_of: EffectsOf) -> bool:
    """An alias that writes nothing."""
    effects = effects_of(node)
    return is_alias(node) and effects is not None and not effects.written


def names_of(node: Node, effects_of: EffectsOf) -> set[str]:
    """Of the operators that it comes to."""
    effects = effects_of(node)
    return {x.overloadpacket.__name__ for x in effects.operations} if effects else set()


def own_memory(nodes: Sequence[Node]) -> set[Hashable]:
    """The storages that these nodes allocate."""
    return memory_of(*nodes) - memory_of(*(x for node in nodes for x in node.all_input_nodes if x not in nodes))


@dataclasses.dataclass(frozen=True)
class Region:
    nodes: list[Node]  # in order
    stop: str  # the first node that reads the region from outside, or that it cannot pass, and why


def grow(product: Node, order: Sequence[Node], effects_of: EffectsOf, refused: Mapping[Node, str]) -> Region:
    """`order` is the whole graph. `refused` has the nodes that must stay outside, each with a reason."""
    growth = _Growth(product, order, effects_of, refused)
    stop = growth.follow_results()
    growth.follow_operands()
    nodes = [node for node in order if node in growth.members]
    own = own_memory(nodes)
    if writer := next((node for node in nodes if not growth.written_by(node) <= own), None):
        return grow(product, order, effects_of, {**refused, writer: "it writes to a tensor from outside"})
    if unused := next((x for x in nodes if growth.is_filled(x) and growth.members.isdisjoint(x.users)), None):
        return grow(product, order, effects_of, {**refused, unused: "only nodes outside would use it"})
    return Region(nodes, stop)


class _Growth:
    def __init__(
        self, product: Node, order: Sequence[Node], effects_of: EffectsOf, refused: Mapping[Node, str]
    ) -> None:
        self._order, self._effects_of, self._refused = order, effects_of, refused
        self._product, self._rows = product, hint(value_of(product).shape[0])
        self._end = order.index(product)  # the place of the last member
        self._results = memory_of(product)  # all that is computed from a product
        self.members = {product}

    def written_by(self, node: Node) -> set[Hashable]:
        effects = self._effects_of(node)
        return memory_of(*effects.written) if effects else set()

    def follow_results(self) -> str:
        """Takes what comes after the product, as far as the sum that combines its rows. Says where it stopped."""
        read = memory_of(*self._product.all_input_nodes)
        for place, node in enumerate(self._order[self._end + 1 :], self._end + 1):
            if is_size_query(node):
                continue
            if self._effects_of(node) is None:
                return node.name if node.op == "output" else f"{node.name} (its effects are not known)"
            if self._results_read_by(node) or self._is_sibling(node):
                if why := self._obstacle(node) or self._reason_to_stop(node):
                    return f"{node.name} ({why})"
                self.members.add(node)
                self._end = place
                self._results |= (memory_of(node) - memory_of(*node.all_input_nodes)) | self.written_by(node)
                read |= memory_of(*node.all_input_nodes)
            elif not read.isdisjoint(self.written_by(node)):
                return f"{node.name} (it changes a tensor that the layer has read)"
        raise AssertionError("a graph ends with its output")

    def follow_operands(self) -> None:
        """Takes what only the region reads: gathered rows and biases, decoded weights, and zeros to add to."""
        weights = {operands[1] for x in self.members if is_grouped_product(x) and (operands := operands_of(x))}
        wanted = {x for node in self.members for x in node.all_input_nodes} - self.members
        for place in reversed(range(self._end)):
            node = self._order[place]
            if node.op == "placeholder" or self._effects_of(node) is None:
                return
            if node in self.members or memory_of(node).isdisjoint(memory_of(*wanted)):
                continue
            is_weight = not memory_of(node).isdisjoint(memory_of(*weights))
            if is_alias(node):
                nodes = [node] if is_weight and is_view(node, self._effects_of) else []
            else:
                is_worth_it = is_weight or self.is_filled(node) or self._is_wide(node)
                nodes = self._with_aliases(place) if is_worth_it else []
            if nodes and self._can_take(nodes):
                self.members.update(nodes)
                arguments = {x for each in nodes for x in each.all_input_nodes}
                wanted = (wanted | arguments) - self.members
                weights |= arguments if is_weight else set()

    def _results_read_by(self, node: Node) -> list[torch.Tensor]:
        arguments = [x for x in node.all_input_nodes if x in self.members or memory_of(x) & self._results]
        return [x for argument in arguments for x in tensors_of(argument)]

    def _is_sibling(self, node: Node) -> bool:
        """Another product of the same groups, as when the gate and up weights are apart."""
        ours, theirs = operands_of(self._product), is_grouped_product(node) and operands_of(node)
        return bool(ours and theirs and ours[2] is theirs[2])

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        """Whether its first dimensions count the product's rows, as (tokens, choices, width) does."""
        return self._rows in itertools.accumulate(map(hint, tensor.shape), operator.mul)

    def _is_wide(self, node: Node) -> bool:
        """An index or a routing weight has one number for a row, and is left to Inductor with the routing."""
        return any(self._has_rows(x) and hint(x.numel()) > self._rows for x in tensors_of(node))

    def is_filled(self, node: Node) -> bool:
        """Whether it makes a tensor from nothing, as `zeros_like` does."""
        names = {name.removeprefix("new_").removesuffix("_like") for name in names_of(node, self._effects_of)}
        is_factory = bool(names) and names <= {"zeros", "ones", "full", "empty"}
        return is_factory and all(x.is_floating_point() for x in tensors_of(node))

    def _obstacle(self, node: Node) -> str | None:
        if node in self._refused:
            return self._refused[node]
        if node.op == "get_attr":
            return "it is a constant of the graph"
        effects = self._effects_of(node)
        if effects and any(torch.Tag.nondeterministic_seeded in x.tags for x in effects.operations):
            return "it draws random numbers, which Inductor orders"
        if not is_grouped_product(node) and not names_of(node, self._effects_of).isdisjoint(PRODUCTS):
            return "it is a product of its own"
        if isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return "it reads a number from a tensor"
        return None

    def _reason_to_stop(self, node: Node) -> str | None:
        if is_grouped_product(node) or is_view(node, self._effects_of):
            return None
        results = self._results_read_by(node)
        is_narrowing = (
            names_of(node, self._effects_of) == {"_to_copy"} and value_of(node).itemsize < results[0].itemsize
        )
        if not is_narrowing and not any(map(self._has_rows, results)):
            return "the rows are combined by then"
        # A call's results are contiguous, and a later view may count on other strides.
        return None if is_alias(node) or all(map(is_contiguous, tensors_of(node))) else "its result is not contiguous"

    def _with_aliases(self, place: int) -> list[Node]:
        """The node at `place`, with the views of it and the writes to it. They move together or not at all."""
        memory = memory_of(self._order[place])
        nodes = self._order[place : self._end]
        return [x for x in nodes if x not in self.members and memory & (memory_of(x) | self.written_by(x))]

    def _can_take(self, nodes: Sequence[Node]) -> bool:
        inside = self.members.union(nodes)
        for node in nodes:
            if (
                self._obstacle(node)
                or not names_of(node, self._effects_of).isdisjoint(REDUCTIONS)
                or is_grouped_product(node)
            ):
                return False
            passed = [x for x in self._order[self._order.index(node) : self._end] if x not in inside]
            read = memory_of(*node.all_input_nodes)
            if any(read & self.written_by(x) for x in passed):
                return False
            # What the region adds its rows to becomes a result, which later nodes may read.
            is_result = bool(memory_of(node) & self._results) and all(map(is_contiguous, tensors_of(nodes[0])))
            if any(x in passed or not is_result for x in node.users if x not in inside and not is_size_query(x)):
                return False
        return True


def is_contiguous(tensor: torch.Tensor) -> bool:
    """At the sizes in hand, so as to leave no guard."""
    strides = [hint(stride) for extent, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(extent) > 1]
    return strides == sorted(strides, reverse=True)
