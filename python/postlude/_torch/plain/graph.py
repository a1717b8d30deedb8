"""A graph that has no Python function behind it, as text has none, in PyTorch's own operations."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from postlude import _core
from postlude._arguments import substituted
from postlude._arrays.torch import TORCH
from postlude._core import Fault, Graph, Node, NodeKind, Reduction
from postlude._derived import Derived
from postlude._dispatcher import Dispatcher
from postlude._errors import UnsupportedError
from postlude._ops import torch as operations
from postlude._parameters import SEED
from postlude._torch import private
from postlude._torch.fake_calls import symbolic_sizes, traced
from postlude._torch.meta_tensors import hidden_from_tracers
from postlude._torch.products import compute_dtype, k_grouped_matmul, product, row_groups
from postlude._trace.torch.derivatives import derivative_of

_PRODUCTS = (NodeKind.MATMUL, NodeKind.GROUPED_MATMUL, NodeKind.K_GROUPED_MATMUL)
_LAYOUTS = (NodeKind.RESHAPE, NodeKind.PERMUTE, NodeKind.SLICE, NodeKind.BROADCAST, NodeKind.CONCATENATE)
_IN_THE_LANGUAGE = {
    Reduction.SUM: "sum",
    Reduction.PRODUCT: "prod",
    Reduction.MAX: "amax",
    Reduction.MIN: "amin",
    Reduction.LOGSUMEXP: "logsumexp",
    Reduction.ARGMAX: "argmax",
    Reduction.ARGMIN: "argmin",
}


def evaluate(fused: Dispatcher, arguments: Any, rounds: bool) -> Any:
    """`arguments` are (args, kwargs). Values have their compute dtypes. If `rounds`, results are then rounded."""
    if private.is_jit_tracing():
        raise UnsupportedError(
            "torch.jit.trace would fix the sizes of text; write it as a function, or use torch.export"
        )

    def fixed(_: Hashable, x: Any) -> Any:
        return guard_scalar(x) if isinstance(x, torch.SymFloat | torch.SymBool) else x

    arguments = substituted(0, arguments, fixed)
    found, inputs = traced(fused, arguments)
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    first = next((x for x in tensors if x.dim() or x.is_cuda), tensors[0])
    if found.symbolic.lacks_seed:
        return evaluate(fused, (arguments[0], {**arguments[1], SEED: TORCH.draw_seed(first)}), rounds)
    sizes, device = symbolic_sizes(found, arguments, inputs), first.device
    graph = sizes.simplified(found.trace.plans, found.numbers)
    # A derived graph may meet a maximum that a kernel kept, and a rounded product could exceed that.
    values = _run(graph, inputs, sizes, device, widens_products=isinstance(fused._function, Derived))
    nodes = map(graph.__getitem__, graph.result_nodes)
    return found.symbolic.pack(
        [_converted(x, _declared(node) if rounds else _computed(node)) for x, node in zip(values, nodes, strict=True)]
    )


def _run(
    graph: Graph, inputs: Sequence[Any], sizes: _core.ForeignSizes, device: torch.device, widens_products: bool = False
) -> list[Tensor]:
    """A value is converted only once arithmetic needs that, so that other tracers see a product's own operands."""
    values: dict[int, Tensor] = {}
    widened: dict[int, Tensor] = {}

    def operand(number: int, user: Node) -> Tensor:
        if user.kind in _LAYOUTS:
            return values[number]
        if user.kind in _PRODUCTS or user.kind is NodeKind.BITCAST:
            x = _converted(values[number], _declared(graph[number]))
            return _converted(x, _computed(graph[number])) if widens_products and user.kind in _PRODUCTS else x
        if number not in widened:
            widened[number] = _converted(values[number], _computed(graph[number]))
        return widened[number]

    for number in graph.order():
        node = graph[number]
        if node.kind is NodeKind.ARGUMENT:
            values[number] = _as_tensor(inputs[node.index], _computed(node), device)
        elif node.kind is NodeKind.RELABEL and node.dtype == graph[node.operands[0]].dtype:
            values[number] = values[node.operands[0]].detach()
        elif node.kind is NodeKind.COMPOSITE:
            values[number] = _composite(graph, node, [operand(x, node) for x in node.operands])
        else:
            values[number] = _compute(node, [operand(x, node) for x in node.operands], sizes, device)
    return [values[number] for number in graph.result_nodes]


def _compute(node: Node, operands: Sequence[Tensor], sizes: _core.ForeignSizes, device: torch.device) -> Tensor:
    extents = sizes.shape(node)
    match node.kind:
        case NodeKind.CONSTANT:
            number = _as_tensor(node.value, torch.float64 if "float" in node.dtype else torch.int64, device)
            return _converted(number, _computed(node)).expand(extents)
        case NodeKind.MATMUL | NodeKind.GROUPED_MATMUL:
            with private.DisableAutocast():
                return product(operands[0], operands[1:2], *operands[2:])
        case NodeKind.K_GROUPED_MATMUL:
            with private.DisableAutocast():
                return k_grouped_matmul(operands[0][0], operands[1][0], operands[2])
        case NodeKind.ROW_GROUP:
            return row_groups(operands[0], extents[0])
        case NodeKind.BITCAST:
            return operands[0].view(_declared(node))
        case NodeKind.SIZE:
            return _as_tensor(sizes.size(node), torch.int64, device)
        case NodeKind.IOTA:
            return torch.arange(extents[0], device=device)
        case NodeKind.POINTWISE:
            return operations.call(node.op, *operands)  # type: ignore[no-any-return]
        case NodeKind.CAST:
            return operands[0].to(_declared(node))
        case NodeKind.RELABEL:
            return _converted(operands[0], _computed(node))
        case NodeKind.RESHAPE:
            return operands[0].reshape(extents)
        case NodeKind.PERMUTE:
            return operands[0].permute(node.dims)
        case NodeKind.SLICE:
            return _sliced(operands[0], node.dims[0], sizes.start(node), extents[node.dims[0]], node.step)
        case NodeKind.CONCATENATE:
            is_mixed = len({x.dtype for x in operands}) > 1
            return torch.cat([_converted(x, _computed(node)) if is_mixed else x for x in operands], node.dims[0])
        case NodeKind.BROADCAST:
            return operands[0].expand(extents)
        case NodeKind.GATHER:
            return operands[0].gather(node.dims[0], operands[1].long())
        case NodeKind.SCATTER | NodeKind.LAST_WRITER:
            return _scattered(node, operands, extents)
        case NodeKind.TOP_K:
            return operands[0].topk(extents[node.dims[0]], node.dims[0], node.reduction is Reduction.MAX).indices
        case NodeKind.CHECK:
            return _checked(operands[1], node.fault)
        case NodeKind.REDUCE:
            if not node.dims:  # which to PyTorch would mean all of them
                return _reduced(node, [x.unsqueeze(0) for x in operands], [0]).squeeze(0)
            return _reduced(node, operands, node.dims)
    raise UnsupportedError(f"another tracer cannot be shown the function's {node.kind.name.lower()}")


def _scattered(node: Node, operands: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    """Indices that are out of range go to a spare place at the end, which is then cut off."""
    dim, terms = node.dims[0], operands[0]
    count, indices = extents[dim], operands[-1].long()
    indices = torch.where((indices >= 0) & (indices < count), indices, count).expand(terms.shape)
    shape = [*extents[:dim], count + 1, *extents[dim + 1 :]]
    if node.kind is NodeKind.SCATTER:
        return terms.new_zeros(shape).scatter_add(dim, indices, terms).narrow(dim, 0, count)
    positions = torch.arange(terms.shape[dim], device=terms.device).reshape(-1, *[1] * (terms.dim() - dim - 1))
    return (
        indices.new_full(shape, -1)
        .scatter_reduce(dim, indices, positions.expand(terms.shape), "amax")
        .narrow(dim, 0, count)
    )


def _checked(condition: Tensor, fault: Fault) -> Tensor:
    if private.is_transforming():  # vmap has no rule for an assertion, but it does check an index
        return torch.ones(1, dtype=torch.bool, device=condition.device)[(~condition).long()]
    private.assert_async(condition.all(), f"the function has met an invalid {fault.name.lower()}")
    return condition


def _composite(graph: Graph, node: Node, operands: Sequence[Tensor]) -> Tensor:
    value, *others = operands
    wanted = [at for at, x in enumerate(others) if x.requires_grad and torch.is_grad_enabled()]
    if not wanted:
        return value
    derivative = None
    if node.value != _core.SURROGATE_RULE:
        with hidden_from_tracers():
            derivative = derivative_of(int(node.value), [*map(graph.__getitem__, node.operands[1:]), node], wanted)
        if derivative is None:
            return value
    return _ByRule.apply(value.detach(), derivative, wanted, *others)  # type: ignore[no-any-return]


class _ByRule(torch.autograd.Function):
    """A value whose `wanted` operands get their gradients from `derivative`, or get its own if there is none."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, derivative: Graph | None, wanted: Sequence[int], *operands: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, output: Any) -> None:
        _, ctx.derivative, ctx.wanted, *operands = arguments
        ctx.save_for_backward(*operands)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        graph, operands = ctx.derivative, ctx.saved_tensors
        constants = _core.ForeignSizes([], min, max)
        found = [seed] if graph is None else _run(graph, [*operands, seed], constants, seed.device)
        gradients = dict(zip(ctx.wanted, found, strict=True))
        return None, None, None, *map(gradients.get, range(len(operands)))


def _sliced(x: Tensor, dim: int, start: int, count: int, step: int) -> Tensor:
    if step < 0:  # which PyTorch's slices cannot have
        return _sliced(x, dim, start + step * (count - 1), count, -step).flip(dim)
    return x[(slice(None),) * dim + (slice(start, start + step * count, step),)]


def _reduced(node: Node, operands: Sequence[Tensor], dims: list[int]) -> Tensor:
    x = operands[0]
    if node.reduction in _IN_THE_LANGUAGE:
        return operations.call(_IN_THE_LANGUAGE[node.reduction], x, dims, True)  # type: ignore[no-any-return]
    if node.reduction is Reduction.SQUARED_DEVIATION:
        terms = (x - x.mean(dims, keepdim=True)).square()
    else:
        shifted = _shifted(x, dims)
        terms = shifted if node.reduction is Reduction.SHIFTED_DOT else shifted.exp()
        if node.reduction is Reduction.SHIFTED_EXP_MOMENT:
            terms = terms * torch.where(shifted.isneginf() & (operands[1] == 0), 0, shifted)
        terms = terms * operands[1] if len(operands) > 1 else terms
        if node.reduction is Reduction.SHIFTED_CROSS_MOMENT:
            terms = terms * _shifted(operands[2], dims)
    return terms.sum(dims, keepdim=True, dtype=_computed(node))


def _shifted(x: Tensor, dims: list[int]) -> Tensor:
    peak = x.detach().amax(dims, keepdim=True)
    return x - torch.where(peak.isinf(), 0, peak)


def _declared(node: Node) -> torch.dtype:
    return getattr(torch, node.dtype)  # type: ignore[no-any-return]


def _computed(node: Node) -> torch.dtype:
    return compute_dtype(_declared(node)) if "float" in node.dtype else _declared(node)


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch.export records even a conversion that changes nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def _as_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.device == device else x.to(device)
    return torch.full((), x, dtype=dtype, device=device)
