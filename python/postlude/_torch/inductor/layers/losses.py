"""The nodes from a model's head to its loss. As one call, they keep no logits for the backward pass."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from postlude._torch.inductor.layers.effects import is_plain, is_size_query, memory_of
from postlude._torch.inductor.layers.experts import EffectsOf, Region, is_contiguous, names_of, own_memory
from postlude._torch.inductor.nodes import elements, tensors_of, value_of
from postlude._torch.meta_tensors import hint
from postlude._trace.torch.products import PRODUCTS

_SPELLINGS = ("linear", "matmul", "mm", "addmm")
_SOFTMAXES = ("cross_entropy", "log_softmax", "softmax", "logsumexp")
# The backward pass multiplies again, in chunks. That pays only for logits that dwarf the hidden states, and a chunk.
_LEAST_WIDENING, _LEAST_LOGITS = 8, 2**22
_REDUCED = 8  # a value with this many times fewer elements than the logits is a reduction of them


def is_head(node: Node) -> bool:
    """Whether it is a large product that needs a gradient, is far wider than it is deep, and feeds a softmax."""
    if (name := _name(node)) not in _SPELLINGS:
        return False
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    if len(node.args) < 2 + (name == "addmm") or not all(map(is_plain, tensors)) or tensors[0].dim() < 2:
        return False
    depth = hint(value_of(node.args[name == "addmm"]).shape[-1])  # type: ignore[arg-type]
    is_wide = hint(tensors[0].shape[-1]) >= _LEAST_WIDENING * depth > 0
    return tensors[0].requires_grad and is_wide and elements(node) >= _LEAST_LOGITS and _feeds_softmax(node)


def _name(node: Node) -> str:
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def _feeds_softmax(head: Node) -> bool:
    seen: set[Node] = set()
    pending = _readers(head)
    while pending:
        seen.add(node := pending.pop())
        if _name(node) in _SOFTMAXES:
            return True
        if _name(node) not in _SPELLINGS and elements(node) * _REDUCED > elements(head):
            pending |= _readers(node) - seen
    return False


def grow(head: Node, order: Sequence[Node], effects_of: EffectsOf, refused: Mapping[Node, str]) -> Region | str:
    """All that is computed from the logits, until nothing of their size is needed any more; or why there is no such."""
    members, pending = [head], _readers(head)
    for node in order[order.index(head) + 1 :]:
        if not pending:
            break
        if is_size_query(node):
            continue
        if node.op == "output":
            return "the graph returns them; return only the loss"
        if (effects := effects_of(node)) is None:
            return f"the effects of {node.name} are not known"
        if not set(members).isdisjoint(node.all_input_nodes):
            if why := refused.get(node) or _obstacle(node, effects_of):
                return f"{node.name} reads them, and {why}"
            members.append(node)
            pending = (pending - {node}) | (_readers(node) if elements(node) * _REDUCED > elements(head) else set())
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
