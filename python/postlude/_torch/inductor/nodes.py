"""What the back end needs to know about a node of an ATen graph. Those about its value serve Dynamo's too."""

import dataclasses
import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from postlude._dtypes import DTYPES
from postlude._torch import private
from postlude._torch.meta_tensors import hint
from postlude._trace.torch.layouts import VIEWS
from postlude._trace.torch.products import PRODUCTS
from postlude._trace.torch.reductions import REDUCTIONS
from postlude._trace.torch.table import OPERATIONS

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
IOTA = torch.ops.prims.iota.default

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten._int_mm.default)
_BIASED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default)
# After a product, Inductor's own kernels report an index that is out of range.
_LOOKUPS = frozenset({"embedding", "index", "index_select"})
_BEFORE_PRODUCTS = OPERATIONS.keys() - PRODUCTS.keys() - {"index_put"}
_AFTER_PRODUCTS = _BEFORE_PRODUCTS - _LOOKUPS


def value_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def name_of(node: Node) -> str:
    """That of the function or method which a node of Dynamo's graph calls."""
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if isinstance(x, torch.Tensor)]


def elements(node: Node) -> int:
    return max((math.prod(map(hint, x.shape)) for x in tensors_of(node)), default=0)


def nbytes(node: Node) -> int:
    return sum(math.prod(map(hint, x.shape)) * x.element_size() for x in tensors_of(node))


@dataclasses.dataclass(frozen=True)
class Product:
    """`alpha * (a @ b)`, perhaps with a bias."""

    a: Node
    b: Node
    has_bias: bool = False
    alpha: Any = 1


def product_of(node: Node) -> Product | None:
    operands: Any = node.args
    if node.target in _PRODUCTS:
        return Product(*operands)
    if node.target not in _BIASED_PRODUCTS or any(isinstance(x, Node) for x in node.kwargs.values()):
        return None
    return Product(operands[1], operands[2], bool(node.kwargs.get("beta") != 0), node.kwargs.get("alpha", 1))


def has_ragged_lines(node: Node) -> bool:
    """Whether the matrix's rows, or its columns if those are what is contiguous, are no whole number of 16 bytes."""
    value = node.meta["val"]
    rows, columns = map(hint, value.shape[-2:])
    line = rows if hint(value.stride(-2)) < hint(value.stride(-1)) else columns
    return min(rows, columns) > 1 and line * value.element_size() % 16 != 0


def source(node: Node) -> Node:
    """The first operand."""
    return node.all_input_nodes[0]


def _aten_name(node: Node) -> str | None:
    target = node.target
    is_aten = isinstance(target, private.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else None  # type: ignore[union-attr]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    return _aten_name(node) in VIEWS and node.target is not aten.view.dtype


def is_reduction(node: Node) -> bool:
    """`max` and `min` are also the names of pointwise operations."""
    return _aten_name(node) in REDUCTIONS and elements(node) < elements(source(node))


def is_free(node: Node) -> bool:
    """Whether it is better to store or load the operand than the node: a view, or a cast to something wider."""
    if node.target is not CAST:
        return is_view(node)
    return tensors_of(source(node))[0].element_size() < tensors_of(node)[0].element_size()


def behind_free_nodes(node: Node) -> Node:
    while is_free(node):
        node = source(node)
    return node


def cache_of(node: Node) -> Node | None:
    """The input of the graph that `node` assigns to through indices, if nothing needs that input's old value."""
    if node.target is not aten.index_put.default or any(node.args[3:]) or node.kwargs.get("accumulate"):
        return None
    cache = source(node)
    others = [(x.target, x.args[:2]) for x in cache.users if x is not node]
    return cache if cache.op == "placeholder" and others == [(aten.copy_.default, (cache, node))] else None


def is_supported(node: Node, before_product: bool = False) -> bool:
    """Whether a region can hold it, other than as one of its products."""
    if node.target is operator.getitem:
        return is_supported(source(node))
    name, tensors = _aten_name(node), tensors_of(node)
    known = _BEFORE_PRODUCTS if before_product else _AFTER_PRODUCTS
    if not tensors or not (node.target in (CAST, IOTA) or is_view(node) or name in known):
        return False
    if name == "topk" and "recompute" in node.meta:  # both passes of a checkpoint must choose alike among ties
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
        return False
    for operand in node.all_input_nodes:
        if not tensors_of(operand) and not isinstance(operand.meta.get("val"), torch.SymInt | int):
            return False
        tensors += tensors_of(operand)
    return all(
        x.device == tensors[0].device and str(x.dtype).removeprefix("torch.") in DTYPES and has_hints(x)
        for x in tensors
    )


def has_hints(tensor: torch.Tensor) -> bool:
    return all(isinstance(n, int) or n.node.hint is not None for n in (*tensor.shape, *tensor.stride()))


def value_key(node: Node) -> Hashable:
    """Equal for two nodes that are the same views and casts of one tensor, as each use of it makes its own."""
    if node.target is CAST or (is_view(node) and node.target is not operator.getitem):
        return node.target, value_key(source(node)), repr((node.args[1:], node.kwargs))
    return node
