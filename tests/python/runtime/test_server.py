"""A server's life: calls at random sizes, from threads that come and go, each on a stream of its own."""

import contextlib
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import memory
import postlude
from helpers import assert_same, integers
from postlude import _specialiser

THREADS, ROUNDS, WIDTH = 4, 5, 64
ROWS = range(1, 161)  # so few that every sum is exact in bfloat16


def layer(x, w):
    return (x @ w).clamp(0, 2) @ w + x


def append(x, w, cache, positions):
    cache[positions] = x @ w


def rectified(x, w):
    return (x @ w).relu()


class Client:
    """Each kind of request gives a tensor. Plain functions on the host give what that should be."""

    def __init__(self, functions, device, dtype, x, w):
        self.functions = functions
        self.x, self.w = x.to(device, dtype), w.to(device, dtype)
        self.cache, self.positions = torch.zeros_like(self.x), torch.arange(len(x), device=device).flip(0)
        self.stream = torch.cuda.Stream() if device == "cuda" else None

    def infer(self, rows):
        return self.functions[layer](self.x[:rows], self.w)

    def write(self, rows):
        self.functions[append](self.x[:rows], self.w, self.cache.zero_(), self.positions[:rows])
        return self.cache

    def train(self, rows):
        w = self.w.detach().requires_grad_()
        y = self.functions[rectified](self.x[:rows], w)
        return torch.autograd.grad(y, w, self.x[:rows])[0]


def test_a_servers_life_leaves_memory_flat(target, pytestconfig, monkeypatch):
    monkeypatch.setattr(_specialiser, "_MEMOISED_SIZES", len(ROWS) // 2)  # so that sizes are always being forgotten
    on_gpu = target.device == "cuda"
    x, w = integers(ROWS[-1], WIDTH, bound=1), integers(WIDTH, WIDTH, bound=1)
    fused = {function: target.jit(function) for function in (layer, append, rectified)}
    clients = [Client(fused, target.device, target.dtype, x, w) for _ in range(THREADS)]

    def check(found, kind, rows):
        plain = Client({function: function for function in fused}, "cpu", torch.float32, x, w)
        assert_same(found.float(), kind(plain, rows))

    def serve(client, requests):
        with torch.cuda.stream(client.stream) if on_gpu else contextlib.nullcontext():
            for index, (kind, rows) in enumerate(requests):
                found = kind(client, rows)
                if index % 50 == 0:
                    check(found, kind, rows)
            check(target.jit(layer)(client.x[:rows], client.w), Client.infer, rows)  # one that is made and dropped

    def serve_all(requests):
        if on_gpu:
            torch.cuda.synchronize()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(serve, clients, [requests[first::THREADS] for first in range(THREADS)]))

    def held():
        gc.collect()
        device_bytes = 0
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            is_shared = "PYTEST_XDIST_WORKER" in os.environ  # other workers then change how much is free
            device_bytes = torch.cuda.memory_allocated() if is_shared else -torch.cuda.mem_get_info()[0]
        return memory.heap_bytes(), sys.getallocatedblocks(), sum(postlude.stats().values()), device_bytes

    kinds, draw = (Client.infer, Client.write, Client.train), random.Random(0)

    def at_random(count):
        return [(kind, draw.choice(ROWS)) for kind in draw.choices(kinds, (10, 5, 1), k=count)]

    serve_all([(kind, rows) for kind in kinds for rows in ROWS])  # which loads every kernel
    serve_all(at_random(1000))
    before = held()
    for _ in range(ROUNDS):
        serve_all(at_random(pytestconfig.getoption("--calls") // ROUNDS))
    heap_bytes, objects, kernels, device_bytes = (now - then for now, then in zip(held(), before, strict=True))
    print(f"grown by {heap_bytes} bytes of heap, {objects} objects, {kernels} kernels, {device_bytes} bytes of device")
    assert heap_bytes < 512 << 10
    assert objects < 2000
    assert kernels == 0
    assert device_bytes <= 0
