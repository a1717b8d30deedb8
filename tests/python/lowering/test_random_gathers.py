"""Seeded random products with gathered operands and groups, each at several sizes. `--graphs` chooses the seeds."""

import random

import torch

from helpers import assert_same
from lowering.test_experts import grouped
from lowering.test_gathered_rows import indices, small, widened
from lowering.test_k_groups import by_groups
from random_calls import seeds, steered

ROWS = ["x[at]", "x[at]", "x[at // 2]", "x[1:][at % 3]", "x[at].masked_fill((at % 3 == 0)[:, None], 0)", "(-x)[at]"]
ROWS += ["x[at.flip(0)]", "x.float()[at].to(x.dtype)", "x[at].flip(0)", "x[at].flip(1)", "x[at[at % len(at)]]"]
ENDINGS = ["y", "y", "y.mT", "y[..., 1::2, :]", "y[..., -1, :]", "y.flip(-2)", "y.amax(-2)", "y.amax(-1)", "y[-1]"]
ENDINGS += [
    "y[..., 1::2] - y[..., ::2].relu()",
    "torch.sub(*y.chunk(2, -1))",
    "y - y.amax(-1, keepdim=True)",
    "y.flip(-1)",
]


def along_k(a, b, ends):
    return by_groups(a, b, ends) if a.dtype == torch.float64 else torch._grouped_mm(a, b, offs=ends)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc.config, usual=6))


def test_each_target_agrees_with_pytorch(target, seed):
    rng = random.Random(seed)
    a, b = rng.choice(ROWS), rng.choice(ROWS).replace("x[", "g[").replace("x.", "g.").replace("-x", "-g")
    product = rng.choice(
        [
            f"{a} @ w[0]",
            f"{a} @ w",
            f"grouped({a}, w, ends)",
            f"grouped({a}, w, ends)",
            f"{a}.T @ {b}",
            f"along_k({a}.T, {b}, ends)",
            f"along_k({a}.T, dense, ends)",
            f"along_k(dense.T, {b}, ends)",
        ]
    )
    source = f"def layer(at, x, g, w, dense, ends):\n    y = {product}\n    return {rng.choice(ENDINGS)}"
    exec(source, scope := {"torch": torch, "grouped": grouped, "along_k": along_k})
    k, n, groups = rng.choice([1, 8, 17, 72, 200]), rng.choice([2, 8, 18, 136, 264]), rng.choice([1, 2, 7, 40])
    print(f"--graphs {seed}:{seed + 1}", source, (k, n, groups), sep="\n")
    x, g, w = (small(*shape, dtype=target.dtype) for shape in ((24, k), (24, n), (groups, k, n)))
    w = rng.choice([w, w.mT.contiguous().mT])
    fused = target.jit(scope["layer"])
    for turn, rows in enumerate(rng.sample([1, 2, 5, 24, 70, 257, 700], 3)):
        ends = torch.randint(-1, rows + 3, (groups,), dtype=torch.int32)
        ends = ends.sort().values if rng.random() < 0.8 else ends
        inputs = indices(rows, rows=24), x, g, w, small(rows, n, dtype=target.dtype), ends
        ours = target.put(*inputs)
        found = (fused if turn else steered(fused, rng, ours, None))(*ours)
        assert_same(found, scope["layer"](*widened(inputs)).to(found.dtype))
