"""Trains an MLP and a vocabulary-parallel head across devices: torchrun --nproc-per-node 2 tensor_parallel.py"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import postlude

TOKENS, WIDTH, VOCABULARY = 256, 64, 1001


@postlude.fuse
def activate(accum: Tensor, bias: Tensor) -> Tensor:  # N is sharded: each rank has its own columns
    return F.gelu(accum + bias)


@postlude.fuse
def add_and_normalise(accum: Tensor, residual: Tensor) -> Tensor:  # K is sharded: the product is summed first
    return F.rms_norm(accum + residual, (WIDTH,))


@postlude.fuse
def loss_of(logits: Tensor, labels: Tensor) -> Tensor:  # the ranks swap two numbers a row, and store no logits
    return F.cross_entropy(logits, labels)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    x = distribute_tensor(torch.randn(TOKENS, WIDTH), mesh, [Replicate()])
    labels = distribute_tensor(torch.randint(VOCABULARY, (TOKENS,)), mesh, [Replicate()])
    layouts = ((4 * WIDTH, WIDTH), 0), ((4 * WIDTH,), 0), ((WIDTH, 4 * WIDTH), 1), ((VOCABULARY, WIDTH), 0)
    up, bias, down, head = parameters = [
        distribute_tensor(torch.randn(shape) / WIDTH, mesh, [Shard(dim)]).requires_grad_() for shape, dim in layouts
    ]

    optimiser = torch.optim.Adam(parameters, lr=0.02)
    for step in range(10):
        hidden = add_and_normalise(activate(x, up.T, bias), down.T, x)
        loss = loss_of(hidden, head.T, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # PyTorch keeps gloo's threads after their group is destroyed. One that frees a tensor while Python shuts down
    # aborts the process, so leave without shutting down.
    os._exit(0)
