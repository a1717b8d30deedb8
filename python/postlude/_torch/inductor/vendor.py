"""How Postlude's product compares with the vendor's, before any epilogue is counted."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from postlude import _core
from postlude._options import Options
from postlude._torch.inductor.nodes import aten, elements, has_hints, has_ragged_lines, nbytes, product_of, tensors_of
from postlude._torch.meta_tensors import hint

# Arithmetic that takes as long as moving a byte: an H100's tensor cores against its memory, and a core against DRAM.
_GPU_FLOPS_PER_BYTE, _CPU_FLOPS_PER_BYTE = 230, 30
_LEAST_GAIN = 0.03  # of the product's time; two kernels for one product can differ by this much
# A product this small cannot fill a GPU even with K split, if K is this many times the longer of M and N.
_FEW_ELEMENTS, _DEEP = 2**16, 4
_FLOAT32_ELEMENTS, _FLOAT32_LINES = 2**22, 256  # a few waves of tiles, since the kernel for float32 does not split K
_SHALLOW, _MANY_ELEMENTS = 1024, 2**25  # a K at which storing a tile takes a good part of its time, and enough tiles


def is_for_gpu(node: Node, options: Options) -> bool:
    return options.target.startswith("sm") or bool(node.meta["val"].is_cuda)


def is_hopper(device: torch.device) -> bool:
    """The only GPU whose mainloop is measured to match the vendor's. ROCm's devices have CUDA's name and numbers."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def can_match(device: torch.device) -> bool:
    """Whether Postlude's product is as fast as the vendor's there."""
    return device.type == "cpu" or is_hopper(device)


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
    k = _depth(node)
    if not elements(node) * k:
        return "it is empty"
    if is_for_gpu(node, options):
        if product.a.meta["val"].element_size() > 2:
            return _wide_obstacle(node, product.a.meta["val"], product.b.meta["val"])
        is_deep = k > _DEEP * max(map(hint, node.meta["val"].shape[-2:]))
        if is_deep and elements(node) < _FEW_ELEMENTS and not _padded_bytes(node):
            return f"K is {k}, which is too deep for so few tiles"
    return None


def least_saving(products: Sequence[Node], options: Options) -> float:
    """The bytes of traffic that are worth a change of kernel."""
    flops = sum(2 * elements(x) * _depth(x) for x in products)
    return _LEAST_GAIN * flops / (_GPU_FLOPS_PER_BYTE if is_for_gpu(products[0], options) else _CPU_FLOPS_PER_BYTE)


def is_slower(node: Node, options: Options) -> bool:
    """Whether the product is worth taking with no epilogue at all."""
    if not is_for_gpu(node, options):
        return False
    product = product_of(node)
    if product and product.a.meta["val"].dtype == torch.float32:  # only those that have no obstacle come here
        return True
    return _padded_bytes(node) + _hidden_bytes(node) >= least_saving([node], options)


def _wide_obstacle(node: Node, a: torch.Tensor, b: torch.Tensor) -> str | None:
    """Postlude multiplies float32 with the float64 tensor cores, which beats the vendor's FMAs."""
    if a.dtype != torch.float32:
        return "on a GPU, the vendor's kernels are faster for float64"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "the vendor's kernels may use TF32 for it"
    if not a.is_cuda or not _core.has_fast_float64(a.device.index):
        return "on this GPU, the vendor's kernels are faster for float32"
    if elements(node) < _FLOAT32_ELEMENTS or min(map(hint, node.meta["val"].shape[-2:])) < _FLOAT32_LINES:
        return "it is too small to be faster than the vendor's in float32"
    if hint(a.stride(-1)) != 1 or hint(b.stride(-2)) != 1 or _padded_bytes(node):
        return "its float32 operands would have to be repacked"
    return None


def _depth(node: Node) -> int:
    product = product_of(node)
    assert product
    return hint(product.a.meta["val"].shape[-1])


def _padded_bytes(node: Node) -> int:
    """The vendor's fast kernels need aligned lines, so each matrix without them would be read and written once more."""
    product = product_of(node)
    assert product
    return sum(2 * nbytes(x) for x in (product.a, product.b, node) if has_ragged_lines(x))


def _hidden_bytes(node: Node) -> int:
    """On Hopper one tile is stored while the next is multiplied. Half of the result is an estimate of the lead."""
    overlaps = is_hopper(node.meta["val"].device) and _depth(node) <= _SHALLOW and elements(node) >= _MANY_ELEMENTS
    return nbytes(node) // 2 if overlaps else 0
