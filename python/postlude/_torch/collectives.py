"""Differentiable collectives on a rank's own tensors, whose gradients are partial sums across the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh


def arrived(x: Tensor) -> Tensor:
    """A collective's result comes wrapped, and a kernel needs its memory."""
    return _Arrive.apply(x) if isinstance(x, functional.AsyncCollectiveTensor) else x  # type: ignore[no-any-return]


def summed(x: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
    for mesh_dim in mesh_dims:
        x = _Sum.apply(x, mesh, mesh_dim)
    return x


def stacked(rows: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
    """Every rank's rows, in the same order on each."""
    for mesh_dim in mesh_dims:
        rows = _Stack.apply(rows, mesh, mesh_dim)
    return rows


def leaving(x: Tensor, counts: bool) -> Tensor:
    """A result on its way out. Unless it `counts`, its gradient is zero, though it still joins the collectives."""
    return _Leave.apply(x, counts) if x.requires_grad else x  # type: ignore[no-any-return]


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: functional.AsyncCollectiveTensor) -> Tensor:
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
    def forward(ctx: Any, rows: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        ctx.group, ctx.own = (mesh, mesh_dim), (0, mesh.get_local_rank(mesh_dim) * len(rows), len(rows))
        return arrived(functional.all_gather_tensor(rows, 0, ctx.group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient.contiguous(), *ctx.group).narrow(*ctx.own), None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: bool) -> Tensor:
        ctx.counts = counts
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return arrived(gradient) if ctx.counts else torch.zeros_like(arrived(gradient)), None
