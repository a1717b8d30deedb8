"""The nodes from a model's head to its loss. As one call, they get Postlude's own backward pass."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from postlude._torch.inductor.layers.effects import is_plain, is_size_query, memory_of
from postlude._torch.inductor.layers.experts import EffectsOf, Region, is_contiguous, names_of, own_memory
from postlude._torch.inductor.nodes import elements, name_of, tensors_of, value_of
from postlude._torch.meta_tensors import hint
from postlude._trace.torch.products import PRODUCTS

_SPELLINGS = ("linear", "matmul", "mm", "addmm")
_SOFTMAXES = ("cross_entropy", "log_softmax", "softmax", "logsumexp")
# Working in chunks pays only for logits that dwarf the hidden states, and a chunk.
_LEAST_WIDENING, _LEAST_LOGITS = 8, 2**22
_REDUCED = 8  # a value with this many times fewer elements than the logits is a reduction of them


def is_head(node: Node) -> bool:
    """Whether it is a large product that needs a gradient, is far wider than it is deep, and feeds a softmax."""
    if (name := name_of(node)) not in _SPELLINGS:
        return False
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    if len(node.args) < 2 + (name == "addmm") or not all(map(is_plain, tensors)) or tensors[0].dim() < 2:
        return False
    depth = hint(value_of(node.args[name == "addmm"]).shape[-1])  # type: ignore[arg-type]
    is_wide = hint(tensors[0].shape[-1]) >= _LEAST_WIDENING * depth > 0
    return tensors[0].requires_grad and is_wide and elements(node) >= _LEAST_LOGITS and _feeds_softmax(node)


def _feeds_softmax(head: Node) -> bool:
    return any(name_of(x) in _SOFTMAXES for node in _logits(head) for x in node.users)


def is_returned(head: Node) -> bool:
    """Whether the graph returns the logits, or anything as large that comes from them."""
    return any(x.op == "output" for node in _logits(head) for x in node.users)


def _logits(head: Node) -> set[Node]:
    """The head, and the values of about its size that come from it."""
    found: set[Node] = set()
    pending = {head}
    while pending:
        found.add(node := pending.pop())
        pending |= {x for x in _readers(node) - found if name_of(x) not in _SPELLINGS and _is_large(x, head)}
    return found


def _is_large(node: Node, head: Node) -> bool:
    return elements(node) * _REDUCED > elements(head)


def grow(head: Node, order: Sequence[Node], effects_of: EffectsOf, refused: Mapping[Node, str]) -> Region | str:
    """All that is computed from the logits, as far as the loss; or why there is no such region.

    Where the logits are returned, it goes on to the end of the graph.
    """
    members, pending, runs_last = [head], _readers(head), is_returned(head)
    for node in order[order.index(head) + 1 :]:
        if not pending or (node.op == "output" and runs_last):
            break
        if is_size_query(node):
            continue
        if node.op == "output":
            return "the graph's loss is not one number"
        if (effects := effects_of(node)) is None:
            return f"the effects of {node.name} are not known"
        if not set(members).isdisjoint(node.all_input_nodes):
            if why := refused.get(node) or _obstacle(node, effects_of):
                return f"{node.name} reads them, and {why}"
            members.append(node)
            is_unreduced = elements(node) > 1 and any(x.requires_grad for x in tensors_of(node))
            goes_on = runs_last or is_unreduced or _is_large(node, head)
            pending = (pending - {node}) | (_readers(node) if goes_on else set())
        written, own = memory_of(*effects.written), own_memory(members)
        read = memory_of(*(x for member in members for x in member.all_input_nodes))
        if not (written <= own if node is members[-1] else written.isdisjoint(read | own)):
            return f"{node.name} changes a tensor in place"
    if any(not is_contiguous(x) for node in members if not _readers(node) <= set(members) for x in tensors_of(node)):
        return "a result is not contiguous"
    return Region(members, ", ".join(x.name for x in _readers(members[-1])))


def _readers(node: Node) -> set[Node]:
    return {x for x in node.users if not is_size_query(x)}


def _obstacle(node: Node, effects_of: EffectsOf) -> str | None:
    if not tensors_of(node):
        return "it gives no tensor"
    if not names_of(node, effects_of).isdisjoint(PRODUCTS):
        return "it is a product of its own"
    effects = effects_of(node)
    is_random = effects and any(torch.Tag.nondeterministic_seeded in x.tags for x in effects.operations)
    return "it draws random numbers, which Inductor orders" if is_random else None
