"""Seeded random functions of several products, each at several sizes. `--graphs` chooses the seeds."""

import random

import torch
import torch.nn.functional as F

import postlude
from helpers import assert_same, integers
from peers import relative_error
from postlude._torch.autograd.gradients import CHUNK_SIZES
from random_calls import assert_symbols_cost_nothing, seeds, steered

WIDTHS = [1, 8, 17, 24, 64, 136]


class RandomLayer:
    """Values are small integers, and are clamped before each product, so every sum and every operand is exact."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.batch = rng.choice([(), (), (2,)])
        self.shapes, self.lines, self.widths = {}, [], {}  # a shape has None in the place of the rows
        width = rng.choice(WIDTHS)
        self.widths[self.argument(*self.batch, None, width)] = width
        for _ in range(rng.randint(2, 4)):
            self.multiply()
            for step in rng.choices([self.combine, self.rearrange], k=rng.randint(0, 2)):
                step(*list(self.widths.items())[-1])
        names = list(self.widths)[1:]
        results = [self.ending(x) for x in {names[-1]: None, rng.choice(names): None}]
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(results)},"])
        self.source = f"def layer({', '.join(self.shapes)}):\n{body}"
        exec(self.source, scope := {"torch": torch, "F": F})
        self.function = scope["layer"]

    def inputs(self, rows, dtype):
        """Some matrices are stored by columns. They are the same ones at each size, so that traces are used again."""
        rng = random.Random(self.source)
        made = [integers(*(n or rows for n in shape), dtype=dtype, bound=1) for shape in self.shapes.values()]
        return [x.mT.contiguous().mT if x.dim() > 1 and rng.random() < 0.3 else x for x in made]

    def argument(self, *shape):
        self.shapes[name := f"t{len(self.shapes)}"] = shape
        return name

    def add(self, expression, width):
        self.widths[name := f"x{len(self.lines)}"] = width
        self.lines.append(f"{name} = {expression}")

    def weight(self, k, n):
        choices = [
            lambda: self.argument(k, n),
            lambda: f"{self.argument(n, k)}.T",
            lambda: self.argument(*self.batch, k, n),
            lambda: f"{self.argument(k, 2 * n + 1)}[:, 1::2]",
            lambda: f"({self.argument(k, n)} * {self.argument(n)})",
            lambda: f"F.pad({self.argument(k - k // 3, n - n // 4)}, (0, {n // 4}, 0, {k // 3}))",
            lambda: f"torch.cat([{self.argument(k, n - n // 2)}, {self.argument(k, n)}[:, :{n // 2}]], 1)",
            lambda: f"({self.argument(k, 8)} @ {self.argument(8, n)})",
            lambda: f"{self.argument(k, 1)}.repeat_interleave({n}, 1)",
        ]
        return self.rng.choices(choices, [4, 4, 1, 1, 1, 1, 1, 1, 1])[0]()

    def multiply(self):
        name, k = self.rng.choice(list(self.widths.items())[-2:])
        a = name if name in self.shapes else f"{name}.clamp(-2.5, 2.5)"
        if self.rng.random() < 0.15:
            a, k = f"F.pad({a}, (0, 8))", k + 8
        n = self.rng.choice([*WIDTHS, k, k])
        self.add(f"{a} @ {self.weight(k, n)}", n)
        if self.rng.random() < 0.3:
            self.add(f"x{len(self.lines) - 1}.relu() - {a} @ {self.weight(k, n)}", n)

    def combine(self, name, width):
        fitting = [other for other, own in self.widths.items() if own == width]
        other = (
            self.rng.choice(fitting)
            if self.rng.random() < 0.5
            else self.argument(*self.rng.choice([(width,), (None, width)]))
        )
        self.add(
            self.rng.choice(
                [f"{name} + {other}", f"{name} * {other}.sign()", f"{name} - {other}.sum(-1, True).sign()"]
            ),
            width,
        )

    def rearrange(self, name, width):
        other, own = self.rng.choice(list(self.widths.items()))
        self.add(
            *self.rng.choice(
                [
                    (f"{name}[..., {width // 2}:]", width - width // 2),
                    (f"{name}.flip(-2)", width),
                    (f"torch.cat([{name}, {other}], -1)", width + own),
                    (f"{name} - {name}[..., :1]", width),
                ]
            )
        )

    def ending(self, name):
        return self.rng.choice(
            [name, name, f"{name}.mT", f"{name}.sum(-2)", f"{name}.abs().sum(-1)", f"{name}.mT.clamp(-1.5, 1.5) @ t0"]
        )


def pytest_generate_tests(metafunc):
    chosen = seeds(metafunc.config)
    # Each has several kernels to compile, so the usual run takes fewer of them than of the epilogues.
    metafunc.parametrize("seed", chosen[:8] if chosen == range(40) else chosen)


def gradients(results, inputs):
    seeds = [(torch.arange(x.numel()).view(x.shape) % 3 - 1).to(x) for x in results]
    return torch.autograd.grad(results, inputs, seeds, materialize_grads=True)


def test_each_target_agrees_with_pytorch(any_target, seed, monkeypatch):
    monkeypatch.setattr(CHUNK_SIZES, "smallest", 1024)
    layer = RandomLayer(seed)
    print(f"--graphs {seed}:{seed + 1}", layer.source, layer.shapes, sep="\n")
    fused = any_target.jit(layer.function)
    for turn, rows in enumerate(layer.rng.sample([1, 5, 6, 64, 70, 72, 257], 4)):
        inputs = any_target.put(*layer.inputs(rows, any_target.dtype))
        wide = [x.cpu().double().requires_grad_() for x in inputs]
        expected = layer.function(*wide)
        run = fused if turn or any_target.name == "reference" else steered(fused, layer.rng, inputs, None)
        found = run(*(x.requires_grad_(turn > 0) for x in inputs))
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs.to(ours.dtype))
        for ours, theirs in zip(gradients(found, inputs), gradients(expected, wide), strict=True) if turn else ():
            assert relative_error(ours.cpu(), theirs) <= 4 * torch.finfo(any_target.dtype).eps


def test_symbols_cost_no_fusion(seed):
    layer = RandomLayer(seed)
    inputs = layer.inputs(layer.rng.choice([24, 64, 70]), torch.bfloat16)
    assert_symbols_cost_nothing(lambda: postlude.jit(layer.function, target="sm90").explain(*inputs))
