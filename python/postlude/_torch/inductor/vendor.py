"""How Postlude's product compares with the vendor's, before any epilogue is counted."""

import torch
from torch.fx import Node

from postlude import _core
from postlude._options import Options
from postlude._torch.inductor.nodes import aten, elements, has_hints, has_ragged_lines, product_of, tensors_of, value_of
from postlude._torch.meta_tensors import hint

# The K at which storing and loading a result is 3% of a product's time, for an H100 and for a core. With few rows,
# a launch counts for more than either.
_LONGEST_ON_GPU, _LONGEST_ON_CPU, _FEW_ROWS = 2**14, 2**12, 256
# A product this small cannot fill a GPU even with K split, if K is this many times the longer of M and N.
_FEW_ELEMENTS, _DEEP = 2**16, 4
_FLOAT32_ELEMENTS, _FLOAT32_LINES = 2**22, 256  # a few waves of tiles, since the kernel for float32 does not split K
_SHALLOW, _MANY_ELEMENTS = 1024, 2**25  # a K at which storing a tile takes a good part of its time, and enough tiles


def is_for_gpu(node: Node, options: Options) -> bool:
    return options.target.startswith("sm") or bool(value_of(node).is_cuda)


def is_hopper(device: torch.device) -> bool:
    """The only GPU whose mainloop is measured to match the vendor's. ROCm's devices have CUDA's name and numbers."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def can_match(device: torch.device) -> bool:
    """Whether Postlude's product is as fast as the vendor's there. Only a preview plans for the meta device."""
    return device.type in ("cpu", "meta") or is_hopper(device)


def obstacle(node: Node, options: Options) -> str | None:
    """Why the vendor's product is to be kept, whatever follows it."""
    if node.target is aten._grouped_mm.default:
        return "a grouped product is fused only with its layer, before the graph is differentiated"
    if (product := product_of(node)) is None:
        return "the back end does not take this kind of product"
    if not all(tensors_of(x) and has_hints(*tensors_of(x)) for x in (node, *node.all_input_nodes)):
        return "its shape is not known, or depends on data"
    if not can_match(device := node.meta["val"].device):
        return f"the vendor's kernels may be faster on {device}, which is neither a CPU nor a Hopper GPU"
    if product.alpha == 0:
        return "alpha is 0, and the vendor's kernel decides whether an infinite product then counts"
    if product.a.meta["val"].element_size() == 1 and node.meta["val"].element_size() == 1:
        return "its sums have only 8 bits"
    if not elements(node) * _depth(node):
        return "it is empty"
    if is_for_gpu(node, options) and product.a.meta["val"].element_size() > 2:
        return _wide_obstacle(node, product.a.meta["val"], product.b.meta["val"], options)
    return None


def obstacle_alone(node: Node, options: Options) -> str | None:
    """Why it is to be kept, unless it joins an earlier product's call."""
    k = _depth(node)
    is_deep = k > _DEEP * max(map(hint, node.meta["val"].shape[-2:]))
    if is_for_gpu(node, options) and is_deep and elements(node) < _FEW_ELEMENTS and not _is_ragged(node):
        return f"K is {k}, which is too deep for so few tiles"
    return None


def dwarfs_epilogue(node: Node, options: Options) -> bool:
    """Whether a pass over its result is under 3% of its time, which two kernels for one product can differ by."""
    longest = _LONGEST_ON_GPU if is_for_gpu(node, options) else _LONGEST_ON_CPU
    return _depth(node) > longest and hint(value_of(node).shape[-2]) > _FEW_ROWS


def is_slower(node: Node, options: Options) -> bool:
    """Whether the product is worth taking with no epilogue at all."""
    product = product_of(node)
    assert product
    if not is_for_gpu(node, options):
        return product.has_bias  # which the vendor adds in a pass of its own
    if product.a.meta["val"].dtype == torch.float32:  # only those that have no obstacle come here
        return True
    # On Hopper one tile is stored while the next is multiplied.
    on_hopper = options.target == "sm90" or is_hopper(node.meta["val"].device)
    return _is_ragged(node) or (on_hopper and _depth(node) <= _SHALLOW and elements(node) >= _MANY_ELEMENTS)


def _wide_obstacle(node: Node, a: torch.Tensor, b: torch.Tensor, options: Options) -> str | None:
    """Postlude multiplies float32 with the float64 tensor cores, which beats the vendor's FMAs."""
    if a.dtype != torch.float32:
        return "on a GPU, the vendor's kernels are faster for float64"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "the vendor's kernels may use TF32 for it"
    if not (_core.has_fast_float64(a.device.index) if a.is_cuda else options.target == "sm90"):
        return "on this GPU, the vendor's kernels are faster for float32"
    if elements(node) < _FLOAT32_ELEMENTS or min(map(hint, node.meta["val"].shape[-2:])) < _FLOAT32_LINES:
        return "it is too small to be faster than the vendor's in float32"
    if hint(a.stride(-1)) != 1 or hint(b.stride(-2)) != 1 or _is_ragged(node):
        return "its float32 operands would have to be repacked"
    return None


def _depth(node: Node) -> int:
    product = product_of(node)
    assert product
    return hint(product.a.meta["val"].shape[-1])


def _is_ragged(node: Node) -> bool:
    """The vendor's fast kernels need aligned lines, so each matrix without them would be read and written once more."""
    product = product_of(node)
    assert product
    return any(map(has_ragged_lines, (product.a, product.b, node)))
