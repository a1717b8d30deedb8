"""What a node of Dynamo's graph does. Such a node is any call of PyTorch's, and may write to its arguments."""

import dataclasses
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate, map_arg

from postlude._torch import private
from postlude._torch.inductor.nodes import has_hints, tensors_of, value_of
from postlude._torch.meta_tensors import hint
from postlude._torch.private import TorchDispatchMode

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a DTensor or another subclass, not sparse or under torch.func, and of a shape that depends on no data."""
    is_dense = type(tensor) is private.FakeTensor and tensor.layout is torch.strided
    return is_dense and not private.is_transformed(tensor) and has_hints(tensor)


def memory_of(*nodes: Node) -> set[Hashable]:
    """The storages of their values. Dynamo's examples share a storage where the real tensors will."""
    return {x.untyped_storage() for node in nodes for x in tensors_of(node) if is_plain(x)}


def is_size_query(node: Node) -> bool:
    """Such as `x.size(0)`, which needs nothing that `x` holds."""
    value = value_of(node)
    numbers = value if isinstance(value, torch.Size) else [value]
    is_known = all(isinstance(n, int) or (isinstance(n, torch.SymInt) and n.node.hint is not None) for n in numbers)
    return is_known and node.target != "item" and any(map(tensors_of, node.all_input_nodes))


@dataclasses.dataclass(frozen=True)
class Effects:
    operations: tuple[Any, ...] = ()  # the operators that it comes to
    written: tuple[Node, ...] = ()  # the arguments that it changes


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []
        self.written: set[Hashable] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = private.schema_of(operation).arguments
        given = dict(zip((x.name for x in parameters), args, strict=False)) | (kwargs or {})
        changed = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        self.written |= {x.untyped_storage() for x in private.tree_leaves(changed) if isinstance(x, torch.Tensor)}
        self.operations += [operation] * (operation.namespace != "prim")  # which only asks for a device or a layout
        return operation(*args, **(kwargs or {}))


def effects_of(node: Node) -> Effects | None:
    """None if nothing may be moved past it, as when it switches gradients off, or is a function that is not PyTorch's.

    It is run on fake tensors of its own, since names do not tell: `F.silu(x, True)` writes to `x`.
    """
    if node.op in ("placeholder", "get_attr"):
        return Effects()
    if not _is_pytorch_call(node):
        return None
    values = value_of(node)
    if all(isinstance(x, _NUMBERS) for x in (values if isinstance(values, tuple) else [values])):
        return Effects()  # a question, such as `x.size()` or `torch.cuda.get_device_capability()`
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    if not tensors or not all(map(is_plain, tensors)):
        return None
    try:
        with private.FakeTensorMode(shape_env=ShapeEnv()), torch.inference_mode(False), torch.no_grad():
            stand_ins = {x: map_aggregate(value_of(x), _stand_in) for x in node.all_input_nodes}
            args, kwargs = map_arg((node.args, node.kwargs), stand_ins.__getitem__)
            function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            with _Recorder() as recorder:
                function(*args, **kwargs)
    except Exception:  # it needs more than its arguments' layouts, so what it does is not known
        return None
    if any(torch.Tag.inplace_view in x.tags for x in recorder.operations):
        return None

    def is_written(argument: Node) -> bool:
        leaves = private.tree_leaves(stand_ins[argument])
        return any(isinstance(x, torch.Tensor) and x.untyped_storage() in recorder.written for x in leaves)

    return Effects(tuple(recorder.operations), tuple(filter(is_written, stand_ins)))


def _is_pytorch_call(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    is_known = package in ("torch", "math", operator.add.__module__) or node.target is getattr
    return is_known and not isinstance(node.target, private.HigherOrderOperator)


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape, strides = [*map(hint, value.shape)], [*map(hint, value.stride())]
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
