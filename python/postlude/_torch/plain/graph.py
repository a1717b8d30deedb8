"""An epilogue that is a graph and no Python function, as text is, in PyTorch's own operations."""

import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from postlude._arguments import substituted
from postlude._core import Fault, NodeKind, Reduction
from postlude._errors import UnsupportedError
from postlude._fused import Fused
from postlude._graphs.node import Node, ordered, placeholder, results_of
from postlude._graphs.rules import rule_of
from postlude._ops import torch as operations
from postlude._specialisation import Specialisation
from postlude._torch.autograd.products import compute_dtype
from postlude._torch.fake_calls import Description, symbolic_extents, traced
from postlude._torch.meta_tensors import sketching
from postlude._torch.observers import is_jit_tracing
from postlude._torch.plain.product import row_groups

_IN_THE_LANGUAGE = {
    Reduction.SUM: "sum",
    Reduction.PRODUCT: "prod",
    Reduction.MAX: "amax",
    Reduction.MIN: "amin",
    Reduction.LOGSUMEXP: "logsumexp",
    Reduction.ARGMAX: "argmax",
    Reduction.ARGMIN: "argmin",
}


def evaluate(fused: Fused, accumulator: Tensor, arguments: Any, rounds: bool) -> Any:
    """`arguments` are (a, b, args, kwargs). Values are held as in a kernel. If `rounds`, results are then rounded."""
    if is_jit_tracing():
        raise UnsupportedError(
            "torch.jit.trace would fix the sizes of text; write the epilogue as a function, or use torch.export"
        )

    def fixed(_: Hashable, x: Any) -> Any:
        return guard_scalar(x) if isinstance(x, torch.SymFloat | torch.SymBool) else x

    arguments = substituted(0, arguments, fixed)
    found, inputs = traced(fused, arguments)
    extents = iter(symbolic_extents(fused, arguments, _describe))
    results = results_of(found.traced.graph)
    values: dict[Node, Tensor] = {}
    for node in ordered(results):
        if node.kind is NodeKind.ACCUMULATOR:
            value = accumulator
        elif node.kind is NodeKind.ARGUMENT:
            assert isinstance(node.index, int)
            value = _as_tensor(inputs[found.traced.operand_count + node.index], _held(node), accumulator.device)
        elif node.kind is NodeKind.ROW_GROUP:
            value = row_groups(*arguments[:2])
        else:
            value = _compute(node, [values[x] for x in node.operands], extents, accumulator.device)
        values[node] = _converted(value, _held(node))
    return found.traced.pack([_converted(values[x], getattr(torch, x.dtype)) if rounds else values[x] for x in results])


def _extents_of(node: Node) -> Sequence[int]:
    """The numbers that `_compute` needs, and that may change with the call's sizes."""
    if node.kind in (NodeKind.CONSTANT, NodeKind.IOTA, NodeKind.RESHAPE, NodeKind.BROADCAST):
        return node.shape
    if node.kind is NodeKind.SLICE:
        return node.start, node.shape[node.dims[0]]
    return (node.bits,) if node.kind is NodeKind.SIZE else ()


def _describe(found: Specialisation) -> Description:
    nodes = ordered(results_of(found.traced.graph))
    places = {node: place for place, node in enumerate(nodes)}
    structure: list[Hashable] = []
    for x in nodes:
        value = x.bits if x.kind is NodeKind.CONSTANT else None  # a size's bits are among the extents
        fields = x.kind, x.dtype, x.op, x.reduction, x.dims, x.step, x.index, value
        structure.append((*fields, *(places[operand] for operand in x.operands)))
    return tuple(structure), [extent for node in nodes for extent in _extents_of(node)]


def _compute(node: Node, operands: Sequence[Tensor], all_extents: Iterator[Any], device: torch.device) -> Tensor:
    extents = [next(all_extents) for _ in _extents_of(node)]
    match node.kind:
        case NodeKind.CONSTANT:
            (number,) = struct.unpack("d" if node.is_floating else "q", struct.pack("Q", node.bits))
            return _as_tensor(number, torch.float64 if node.is_floating else torch.int64, device).expand(extents)
        case NodeKind.SIZE:
            return _as_tensor(extents[0], torch.int64, device)
        case NodeKind.IOTA:
            return torch.arange(extents[0], device=device)
        case NodeKind.POINTWISE:
            return operations.call(node.op, *operands)  # type: ignore[no-any-return]
        case NodeKind.CAST:
            return operands[0].to(getattr(torch, node.dtype))
        case NodeKind.RELABEL:
            return operands[0].detach() if node.is_detach else operands[0]
        case NodeKind.RESHAPE:
            return operands[0].reshape(extents)
        case NodeKind.PERMUTE:
            return operands[0].permute(node.dims)
        case NodeKind.SLICE:
            return _sliced(operands[0], node.dims[0], extents[0], extents[1], node.step)
        case NodeKind.CONCATENATE:
            return torch.cat(list(operands), node.dims[0])
        case NodeKind.BROADCAST:
            return operands[0].expand(extents)
        case NodeKind.GATHER:
            return operands[0].gather(node.dims[0], operands[1].long())
        case NodeKind.CHECK:
            return _checked(operands[1], node.fault)
        case NodeKind.COMPOSITE:
            return _composite(node, operands)
        case NodeKind.REDUCE:
            if not node.dims:  # which to PyTorch would mean all of them
                return _reduced(node, [x.unsqueeze(0) for x in operands], (0,)).squeeze(0)
            return _reduced(node, operands, node.dims)
    raise UnsupportedError(f"another tracer cannot be shown the epilogue's {node.kind.name.lower()}")


def _checked(condition: Tensor, fault: Fault) -> Tensor:
    if torch._C._are_functorch_transforms_active():  # vmap has no rule for an assertion, but it does check an index
        return torch.ones(1, dtype=torch.bool, device=condition.device)[(~condition).long()]
    torch._assert_async(condition.all(), f"the epilogue has met an invalid {fault.name.lower()}")
    return condition


def _composite(node: Node, operands: Sequence[Tensor]) -> Tensor:
    value, *others = operands
    wanted = [at for at, x in enumerate(others) if x.requires_grad and torch.is_grad_enabled()]
    seed, inputs = placeholder("seed", node.dtype, node.shape), node.operands[1:]
    with sketching():
        gradients = rule_of(node)(inputs, seed, wanted) if wanted else None
    return value if gradients is None else _ByRule.apply(value.detach(), [seed, *inputs], gradients, *others)


class _ByRule(torch.autograd.Function):
    """A value whose operands' `gradients` are graphs over `inputs`, which are its own gradient and the operands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, inputs: Sequence[Node], gradients: Mapping[int, Node], *operands: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, output: Any) -> None:
        _, ctx.inputs, ctx.gradients, *operands = arguments
        ctx.save_for_backward(*operands)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        values = dict(zip(ctx.inputs, (seed, *ctx.saved_tensors), strict=True))
        for node in ordered(ctx.gradients.values(), ctx.inputs):
            if node not in values:
                value = _compute(node, [values[x] for x in node.operands], iter(_extents_of(node)), seed.device)
                values[node] = _converted(value, _held(node))
        return None, None, None, *(values.get(ctx.gradients.get(at)) for at in range(len(ctx.inputs) - 1))


def _sliced(x: Tensor, dim: int, start: int, count: int, step: int) -> Tensor:
    if step < 0:  # which PyTorch's slices cannot have
        return _sliced(x, dim, start + step * (count - 1), count, -step).flip(dim)
    return x[(slice(None),) * dim + (slice(start, start + step * count, step),)]


def _reduced(node: Node, operands: Sequence[Tensor], dims: tuple[int, ...]) -> Tensor:
    x = operands[0]
    if node.reduction in _IN_THE_LANGUAGE:
        return operations.call(_IN_THE_LANGUAGE[node.reduction], x, dims, True)  # type: ignore[no-any-return]
    if node.reduction is Reduction.SQUARED_DEVIATION:
        terms = (x - x.mean(dims, keepdim=True)).square()
    else:
        peak = x.detach().amax(dims, keepdim=True)
        shifted = x - torch.where(peak.isinf(), 0, peak)
        terms = {Reduction.SHIFTED_EXP_SUM: torch.exp, Reduction.SHIFTED_DOT: operands[-1].mul}[node.reduction](shifted)
    return terms.sum(dims, keepdim=True, dtype=_held(node))


def _held(node: Node) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, node.dtype)
    return compute_dtype(dtype) if node.is_floating else dtype


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """torch.export records even a conversion that changes nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def _as_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.device == device else x.to(device)
    return torch.full((), x, dtype=dtype, device=device)
