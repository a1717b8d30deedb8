"""Steers what a forward graph saves for its backward graph."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from postlude._options import Options
from postlude._torch.inductor import vendor
from postlude._torch.inductor.dropout import hash_masks
from postlude._torch.inductor.nodes import aten, is_supported, is_view, nbytes, product_of
from postlude._torch.private import CustomGraphPass, get_hash_for_files


class SaveLess(CustomGraphPass):  # type: ignore[misc]
    """Runs on the joint graph, before that is partitioned into the two."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def __call__(self, graph: Graph) -> None:
        hash_masks(graph, lambda x: product_of(x) is not None and not vendor.obstacle(x, self._options))
        _save_residual_sums(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))  # type: ignore[no-any-return]


def _save_residual_sums(graph: Graph) -> None:
    """The partitioner takes a product to be in memory anyway, so it saves that and adds the residual again later.

    Fused, only the sum is in memory, and saving it spares a store in the forward pass and a load in the backward pass.
    """
    for node in graph.nodes:
        is_forward = "backward" not in str(node.meta.get("partitioner_tag"))  # PyTorch 2.9 tags no other nodes
        may_fuse = is_forward and product_of(node) and vendor.can_match(node.meta["val"].device)
        if may_fuse and (total := _residual_sum(node)):
            total.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # the user's own checkpoints come first


def _residual_sum(product: Node) -> Node | None:
    node = product
    while len(node.users) == 1:
        (node,) = node.users
        if node.target is aten.add.Tensor:
            alike = [is_supported(node) and nbytes(x) == nbytes(product) for x in (node, *node.all_input_nodes)]
            return node if alike == [True] * 3 else None
        if not is_view(node) and node.target is not aten.clone.default:
            break
    return None
