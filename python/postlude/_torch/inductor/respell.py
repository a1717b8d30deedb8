"""Respells operators of Dynamo's graph whose usual spelling hides a cheaper product."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from postlude._options import Options
from postlude._torch.inductor import vendor
from postlude._torch.inductor.layers.effects import is_plain, memory_of
from postlude._torch.inductor.log import log
from postlude._torch.inductor.nodes import name_of, tensors_of, value_of
from postlude._torch.meta_tensors import hint

_CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_ATTENTION = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# On a GPU, each folded head has a block that reads all of its keys alone. With fewer, copying the cache is faster.
_FEWEST_HEADS = 32
_ProxyOf = Callable[[Node | None], Any]  # operations on a proxy add their nodes to the graph


def respell(module: GraphModule, options: Options) -> None:
    """The new nodes have no example values, so this comes after whatever needs those."""
    rules: dict[Any, Callable[[Node, _ProxyOf, Options], Any]] = {F.scaled_dot_product_attention: _fold_query_heads}
    rules |= dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _multiply_patches)
    tracer = GraphAppendingTracer(module.graph)
    for node in [x for x in module.graph.nodes if x.op == "call_function" and x.target in rules]:
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
        if not all(value_of(x) is not None for x in node.all_input_nodes) or not all(map(is_plain, tensors)):
            continue
        if not tensors or not vendor.can_match(tensors[0].device):
            continue
        with module.graph.inserting_before(node):
            result = rules[node.target](node, lambda x: x and Proxy(x, tracer), options)
        if result is not None:
            result.node.meta = dict(node.meta)
            node.replace_all_uses_with(result.node)
            module.graph.erase_node(node)
    module.recompile()


def _arguments(node: Node, names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _are_constants(*numbers: Any) -> bool:
    return all(isinstance(n, int) for n in numbers)


def _multiply_patches(node: Node, proxy: _ProxyOf, options: Options) -> Any:
    """A convolution whose windows tile its input is a linear layer on the patches, as at the start of a ViT.

    cuDNN's fast kernels need a multiple of 16 bytes of channels, which an image does not have.
    """
    given = _arguments(node, _CONVOLUTION)
    image, weight, result = value_of(given["input"]), value_of(given["weight"]), value_of(node)
    _, channels, *window = weight.shape

    def is_all(name: str, default: int, wanted: list[int]) -> bool:
        value = given.get(name, default)
        values = [*value] if isinstance(value, tuple | list) else [value]
        return _are_constants(*values) and values * (len(wanted) // len(values)) == wanted

    rank = len(window)
    if not _are_constants(channels, *window) or image.dim() != rank + 2 or math.prod(window) == 1:
        return None
    is_tiling = is_all("stride", 1, window) and is_all("padding", 0, [0] * rank) and is_all("dilation", 1, [1] * rank)
    is_slow = vendor.is_for_gpu(node, options) and result.itemsize == 2 and channels * result.itemsize % 16
    if not (is_tiling and is_all("groups", 1, [1]) and is_slow):
        return None
    x = proxy(given["input"])
    for dim, extent in enumerate(window, 2):
        x = x.narrow(2 * dim - 2, 0, x.size(2 * dim - 2) // extent * extent).unflatten(2 * dim - 2, (-1, extent))
    patches = x.permute(0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2)).flatten(rank + 1)
    y = F.linear(patches, proxy(given["weight"]).flatten(1), proxy(given.get("bias")))
    log(f"postlude: {node.name} is a product of patches")
    y = y.permute(0, rank + 1, *range(1, rank + 1))
    return y.contiguous() if result.is_contiguous() else y  # the other layout is channels last, which y has


def _fold_query_heads(node: Node, proxy: _ProxyOf, options: Options) -> Any:
    """When one token attends, the heads that share a key can be its rows of queries. No copy of the cache is made."""
    given = _arguments(node, _ATTENTION)
    query, mask = value_of(given["query"]), given.get("attn_mask")
    if query.dim() != 4 or not _are_constants(*query.shape[1:3]) or query.shape[2] != 1:
        return None
    heads = [_distinct_heads(given[name], query.shape[1]) for name in ("key", "value")]
    if given.get("dropout_p") or given.get("is_causal") or not heads[0] or heads[0] != heads[1]:
        return None
    if vendor.is_for_gpu(node, options) and hint(query.shape[0]) * heads[0] < _FEWEST_HEADS:
        return None
    keys, values = (_unrepeated(given[name], proxy) for name in ("key", "value"))
    has_head_masks = mask is not None and value_of(mask).dim() > 2 and value_of(mask).shape[-3] != 1

    def folded(x: Any) -> Any:
        return x.squeeze(-2).unflatten(-2, (heads[0], -1))

    mask = folded(proxy(mask)) if has_head_masks else proxy(mask)
    y = F.scaled_dot_product_attention(folded(proxy(given["query"])), keys, values, mask, scale=given.get("scale"))
    log(f"postlude: {node.name} reads each key once for the heads that share it")
    return y.flatten(1, 2).unsqueeze(2).contiguous()


def _distinct_heads(node: Node, heads: int) -> int | None:
    """How many heads a copy is made from, if it repeats each in turn and nothing else can have changed it."""
    if len(node.users) != 1 or not node.args or not isinstance(node.args[0], Node) or not tensors_of(node.args[0]):
        return None
    source, copy = value_of(node.args[0]), value_of(node)
    if copy.dim() != 4 or source.dim() < 4 or not _are_constants(source.shape[1], copy.shape[1]):
        return None
    if name_of(node) == "repeat_interleave":
        settings = _arguments(node, ("input", "repeats", "dim"))
        repeats = _are_constants(settings["repeats"]) and settings.get("dim") in (1, -3)
    else:
        is_broadcast = name_of(node) in ("reshape", "flatten") and source.dim() == 5 and source.stride(2) == 0
        repeats = is_broadcast and (source.shape[0], *source.shape[3:]) == (copy.shape[0], *copy.shape[2:])
    return source.shape[1] if repeats and source.shape[1] < copy.shape[1] == heads else None


def _unrepeated(repeated: Node, proxy: _ProxyOf) -> Any:
    """Where a copy was made, a clone is, as the cache may be written after that. Inductor drops it if it is not."""
    source = repeated.all_input_nodes[0]
    with repeated.graph.inserting_before(repeated):
        heads = proxy(source).select(2, 0) if value_of(source).dim() == 5 else proxy(source)
        return heads if memory_of(source) == memory_of(repeated) else heads.clone()
