"""Lines of any length are stored a whole number of cache lines apart, which the fastest copies need."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from postlude._options import Options
from postlude._torch.inductor.calls import insert_call
from postlude._torch.inductor.function import Function
from postlude._torch.inductor.nodes import aten, has_ragged_lines, is_supported, is_view, product_of, source
from postlude._torch.private import ExternKernel, detect_fake_mode, noop_registry, register_lowering

_LINE_BYTES = 128
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_NAMESPACES = ("aten", "prims", "postlude")
_SCATTERS = (aten.select_scatter.default, aten.slice_scatter.default, aten.diagonal_scatter.default)


def aligned_strides(node: Node) -> list[int] | None:
    """For a matrix whose rows are ragged."""
    value: Tensor = node.meta["val"]
    if (
        value.dim() != 2
        or not isinstance(value.shape[1], int)
        or not value.is_contiguous()
        or not has_ragged_lines(node)
    ):
        return None
    unit = _LINE_BYTES // value.element_size()
    return [-(-value.shape[1] // unit) * unit, 1]


def has_fixed_strides(node: Node) -> bool:
    """Whether the user can see its strides, or the graph addresses its memory by those that it was traced with."""
    output = node.graph.output_node()
    returned: Any = output.args[0]
    # The other outputs are saved for the backward graph, which is compiled for whatever strides they get.
    visible = [returned[at] for at in output.meta.get("user_visible_output_idxs", range(len(returned)))]
    sharing = {node}
    for user in node.graph.nodes:
        if user is not output and not sharing.isdisjoint(user.all_input_nodes):
            if user.target in _BY_STRIDES or not _is_known(user):
                return True
            if _may_keep_layout(user, node.meta["val"].dtype):
                sharing.add(user)
    return output in node.users or not sharing.isdisjoint(visible)


def _is_known(node: Node) -> bool:
    """A user's own operator or Triton kernel may count on eager's strides."""
    return node.target is operator.getitem or getattr(node.target, "namespace", None) in _NAMESPACES


def _may_keep_layout(node: Node, dtype: torch.dtype) -> bool:
    """A view, a change in place, or a copy that Inductor may drop."""
    target: Any = node.target
    if is_view(node) or getattr(target, "is_view", False) or target in _SCATTERS:
        return True
    return target in noop_registry and node.meta["val"].dtype == dtype


def align_operands(graph: Graph, products: Sequence[Node], options: Options) -> None:
    """Otherwise each product would copy a ragged operand for itself."""
    for node in products:
        product = product_of(node)
        assert product
        for operand in (product.a, product.b):
            while operand.target is aten.permute.default:
                operand = source(operand)
            if (strides := aligned_strides(operand)) and all(map(_takes_any_strides, operand.users)):
                _align(graph, operand, strides, options)


def _align(graph: Graph, node: Node, strides: list[int], options: Options) -> None:
    base = node
    while is_view(base):
        base = source(base)
    readers = list(node.users)
    with graph.inserting_before(next(x for x in graph.nodes if x in readers)):
        if is_supported(base):  # Inductor computes it, and can store it in any layout
            aligned = graph.call_function(_WITH_STRIDES, (node, strides))
        elif len(readers) > 1 and not product_of(base):
            aligned = _copy(graph, node, strides, options)
        else:
            return
    node.replace_all_uses_with(aligned, lambda user: user in readers)
    value: Tensor = node.meta["val"]
    with detect_fake_mode(value):  # type: ignore[union-attr]
        aligned.meta["val"] = _allocate(value, strides)
        pending = [aligned]
        while pending:
            for user in pending.pop().users:
                if user.target is aten.permute.default:
                    user.meta["val"] = source(user).meta["val"].permute(user.args[1])
                    pending.append(user)


def _copy(graph: Graph, node: Node, strides: list[int], options: Options) -> Node:
    """By a kernel of ours, since Inductor's is slower on lines that are not aligned."""
    function = Function([], [node], options, [node])
    (copy,) = insert_call(graph, function, [(node.meta["val"].shape, strides)], {})
    return copy


def _takes_any_strides(node: Node) -> bool:
    """A view may depend on them, and so may the graph's caller."""
    if node.target is aten.permute.default:
        return all(map(_takes_any_strides, node.users))
    return product_of(node) is not None or (node.target is aten.sum.dim_IntList and is_supported(node))


def _allocate(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x.new_empty_strided(x.shape, strides)


_LIBRARY = torch.library.Library("postlude", "FRAGMENT")
_LIBRARY.define("with_strides(Tensor x, int[] strides) -> Tensor", tags=[torch.Tag.flexible_layout])
_LIBRARY.impl("with_strides", lambda x, strides: _allocate(x, strides).copy_(x), "CompositeExplicitAutograd")
_WITH_STRIDES = torch.ops.postlude.with_strides.default


@register_lowering(_WITH_STRIDES, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _store_with_strides(x: Any, strides: Sequence[int]) -> Any:
    return ExternKernel.require_exact_strides(x, strides)
