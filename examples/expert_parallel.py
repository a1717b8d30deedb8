"""Trains a mixture of experts that are sharded over ranks: torchrun --nproc-per-node 2 expert_parallel.py

Each rank has its own tokens and its own experts. A token goes to its experts' ranks, and their results come back.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import postlude

TOKENS, WIDTH, INNER, LOCAL_EXPERTS, CHOSEN = 96, 32, 64, 4, 2


@postlude.jit
def run_experts(rows: Tensor, order: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The rows arrive sorted by rank. `order` sorts them by expert, and the results are put back as they came."""
    gate, up = (rows[order] @ postlude.grouped(gate_up.mT, ends)).chunk(2, -1)
    results = (F.silu(gate) * up) @ postlude.grouped(down.mT, ends)
    return torch.empty_like(results).index_copy_(0, order, results)


@postlude.jit
def combine(x: Tensor, rows: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    return x.index_add(0, tokens, rows * weights[:, None])


class AllToAll(torch.autograd.Function):
    """The gradients travel back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.splits = received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(gradient, *ctx.splits), None, None


def layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights, chosen = F.linear(x, router).softmax(-1).topk(CHOSEN)
    by_expert = chosen.flatten().argsort(stable=True)
    tokens = by_expert // CHOSEN

    # Both are (rank, local expert). The all-to-all needs its sizes on the host.
    counts = chosen.flatten().bincount(minlength=len(router)).view(-1, LOCAL_EXPERTS)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = torch.stack([counts, arriving]).sum(-1).tolist()

    rows = AllToAll.apply(x[tokens], sent, received)
    experts = torch.arange(len(router), device=x.device) % LOCAL_EXPERTS
    order = experts.repeat_interleave(arriving.flatten(), output_size=len(rows)).argsort(stable=True)
    results = run_experts(rows, order, arriving.sum(0).cumsum(0).int(), gate_up, down)
    y: Tensor = combine(x, AllToAll.apply(results, received, sent), tokens, weights.flatten()[by_expert])
    return y


def check(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, mine: slice) -> None:
    """Against one device that has every expert, and runs each on every token."""
    inputs = [t.clone().requires_grad_() for t in (x, router, gate_up, down)]
    weights, chosen = F.linear(*inputs[:2]).softmax(-1).topk(CHOSEN)
    gate, up = (inputs[0] @ inputs[2].mT).chunk(2, -1)
    results = ((F.silu(gate) * up) @ inputs[3].mT)[chosen, torch.arange(len(x), device=x.device)[:, None]]
    expected = inputs[0] + (results * weights[..., None]).sum(1)
    gradients = [t.contiguous() for t in torch.autograd.grad(expected.square().sum(), inputs)]
    for gradient in gradients[2:]:  # an expert learns from every rank's tokens
        dist.all_reduce(gradient)

    inputs = [t.clone().requires_grad_() for t in (x, router, gate_up[mine], down[mine])]
    found = layer(*inputs)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found.square().sum(), inputs)],
        [expected, *gradients[:2], gradients[2][mine], gradients[3][mine]],
        rtol=1e-4,
        atol=1e-4,
    )


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), "cuda" if has_gpus else "cpu"
    experts, mine = ranks * LOCAL_EXPERTS, slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    torch.manual_seed(0)
    shapes = (experts, WIDTH), (experts, 2 * INNER, WIDTH), (experts, WIDTH, INNER)
    router, gate_up, down = (torch.randn(shape).to(device) / shape[-1] ** 0.5 for shape in shapes)
    x, wanted = torch.randn(2, ranks, TOKENS, WIDTH)[:, rank].to(device)
    check(x, router, gate_up, down, mine)

    parameters = [t.clone().requires_grad_() for t in (router, gate_up[mine], down[mine])]
    optimiser = torch.optim.Adam(parameters, lr=0.02)
    for step in range(10):
        loss = F.mse_loss(layer(x, *parameters), wanted)
        loss.backward()
        dist.all_reduce(parameters[0].grad)  # each rank has a copy of the router
        optimiser.step()
        optimiser.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # PyTorch keeps gloo's threads after their group is destroyed. One that frees a tensor while Python shuts down
    # aborts the process, so leave without shutting down.
    os._exit(0)
