"""Differentiable collectives on a rank's own tensors, whose gradients are partial sums across the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from postlude._torch.private import all_gather
from postlude._torch.private import collectives as functional


def arrived(x: Tensor) -> Tensor:
    """A collective's result comes wrapped, and a kernel needs its memory."""
    return _Arrive.apply(x) if isinstance(x, functional.AsyncCollectiveTensor) else x  # type: ignore[no-any-return]


def summed(x: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
    for mesh_dim in mesh_dims:
        x = _Sum.apply(x, mesh, mesh_dim)
    return x


def stacked(tables: Sequence[Tensor], mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Sequence[Tensor]:
    """For each table, every rank's rows, in the same order on each. The tables travel together."""
    for mesh_dim in mesh_dims:
        tables = _Stack.apply(mesh, mesh_dim, *tables)
    return tables


def leaving(x: Tensor, counts: bool) -> Tensor:
    """A result on its way out. Unless it `counts`, its gradient is zero, though it still joins the collectives."""
    return _Leave.apply(x, counts) if x.requires_grad else x  # type: ignore[no-any-return]


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: functional.AsyncCollectiveTensor) -> Any:
        return x.wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        ctx.group = mesh, mesh_dim
        return arrived(functional.all_reduce(x, "sum", ctx.group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient.contiguous(), *ctx.group), None, None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, mesh_dim: int, *tables: Tensor) -> tuple[Tensor, ...]:
        rows = len(tables[0])
        ctx.group, ctx.own = (mesh, mesh_dim), (0, mesh.get_local_rank(mesh_dim) * rows, rows)
        sent = [_reinterpreted(table, torch.uint8) for table in tables]
        received = arrived(all_gather(torch.cat(sent, 1), 0, ctx.group))
        pieces = received.split([x.shape[1] for x in sent], 1)
        stacks = tuple(_reinterpreted(piece, table.dtype) for piece, table in zip(pieces, tables, strict=True))
        ctx.mark_non_differentiable(*(x for x, table in zip(stacks, tables, strict=True) if not table.requires_grad))
        ctx.set_materialize_grads(False)
        return stacks

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        sums = (None if x is None else _Sum.apply(x.contiguous(), *ctx.group).narrow(*ctx.own) for x in gradients)
        return None, None, *sums


def _reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The copy has the strides and the alignment that a view of another width needs."""
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: bool) -> Tensor:
        ctx.counts = counts
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return arrived(gradient) if ctx.counts else torch.zeros_like(arrived(gradient)), None
