"""Seeded random epilogues over random views. Values are small integers, so sums are exact in any order."""

import dataclasses
import math
import random

import torch

EXTENTS = [1, 2, 3, 6, 8, 17, 24, 48, 64, 70, 128, 192, 264, 520]
OPERANDS = (
    [torch.bfloat16] * 4 + [torch.float16] * 2 + [torch.float32] * 2 + [torch.float64, torch.float8_e4m3fn, torch.int8]
)
ARGUMENTS = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.float8_e5m2,
    torch.int8,
    torch.int64,
    torch.bool,
]
RESULTS = [torch.bfloat16, torch.float16, torch.float32, torch.float32, torch.float64, torch.int32, torch.int8]
EXACT_BELOW = 2**22
POISON = 0xFF  # NaN in every floating dtype


@dataclasses.dataclass
class Placement:
    """Where a tensor lies within a larger buffer of poison."""

    shape: tuple
    dtype: torch.dtype
    strides: list
    offset: int
    size: int

    @classmethod
    def draw(cls, rng, shape, dtype):
        order = list(reversed(range(len(shape))))
        awkward = rng.random() < 0.4
        if rng.random() < 0.3:
            rng.shuffle(order)
        strides, size = [0] * len(shape), rng.choice([1, 1, 2]) if awkward else 1
        for dim in order:
            strides[dim] = size
            size = size * shape[dim] + (rng.choice([0, 1, 8]) if awkward else 0)
        offset = 64 + (rng.randrange(8) if awkward else 0)
        return cls(tuple(shape), dtype, strides, offset, offset + size + 64)

    def allocate(self, device):
        memory = torch.full((self.size * self.dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
        return memory, memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def holding(self, values, device):
        return self.allocate(device)[1].copy_(values)


class RandomGraph:
    """`source` is the function's text, which a failure prints."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        m, n, k = rng.choice(EXTENTS), rng.choice(EXTENTS), rng.choice([1, 5, 16, 40, 136])
        batch = rng.choice([(), (), (), (2,), (3,), (2, 3)])
        dtype = rng.choice(OPERANDS)
        self.inputs = [self.draw((*batch, m, k), dtype), self.draw((*rng.choice([(), batch]), k, n), dtype)]
        self.lines = []
        self.values = {"x0": self.inputs[0].double() @ self.inputs[1].double()}  # each value's own example
        for _ in range(rng.randint(1, 9)):
            rng.choice([self.pointwise] * 3 + [self.layout] * 3 + [self.reduction] * 2)()
        names = list(self.values)
        results = [names[-1], *rng.sample(names, min(len(names), rng.randint(0, 2)))]
        self.rounded = rng.random() < 0.25 and self.values[names[-1]].dim() > 0
        if self.rounded:
            dim = rng.randrange(self.values[names[-1]].dim())
            tail = rng.choice([f"softmax({dim})", f"logsumexp({dim})", f"var({dim}, correction=0)"])
            results.append(f"({names[-1]}.clamp(-64, 64) / 8).{tail}")
        parameters = "".join(f", t{i}" for i in range(len(self.inputs) - 2))
        body = ["x0 = accum + 0.0", *self.lines, f"return {', '.join(results)},"]
        self.source = f"def epilogue(accum{parameters}):\n" + "".join(f"    {line}\n" for line in body)
        scope = {"torch": torch}
        exec(self.source, scope)
        self.function = scope["epilogue"]
        self.expected = self.function(self.values["x0"], *self.inputs[2:])
        self.placements = [Placement.draw(rng, x.shape, x.dtype) for x in self.inputs]
        dtypes = [rng.choice(RESULTS) for _ in self.expected]
        dtypes[-1] = torch.float32 if self.rounded else dtypes[-1]
        self.outputs = [Placement.draw(rng, x.shape, dtype) for x, dtype in zip(self.expected, dtypes, strict=True)]

    def draw(self, shape, dtype):
        return torch.randint(-2, 3, shape, generator=self.generator).to(dtype)

    def pick(self):
        name = self.rng.choice(list(self.values)[-3:])
        return name, self.values[name]

    def add(self, expression):
        """Keeps a statement if it is valid, and its values are still exact."""
        scope = {"torch": torch, **self.values, **{f"t{i}": x for i, x in enumerate(self.inputs[2:])}}
        try:
            value = eval(expression, scope)
        except (RuntimeError, IndexError):
            return
        if 0 < value.numel() <= 1 << 20 and value.dim() <= 6 and value.abs().max() < EXACT_BELOW:
            self.lines.append(f"x{len(self.values)} = {expression}")
            self.values[f"x{len(self.values)}"] = value

    def partner(self, x):
        """Something that broadcasts with `x`."""
        rng = self.rng
        fitting = [
            name
            for name, y in self.values.items()
            if y.dim() <= x.dim() and all(p in (1, q) for p, q in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if rng.random() < 0.4:
            return rng.choice(fitting)
        if x.dim() and rng.random() < 0.2:
            return f"torch.arange({x.shape[-1]}, device=x0.device).float()"
        shape = [extent if rng.random() < 0.6 else 1 for extent in x.shape]
        self.inputs.append(self.draw(shape[rng.randint(0, 1) :], rng.choice(ARGUMENTS)))
        return f"t{len(self.inputs) - 3}.float()"

    def pointwise(self):
        name, x = self.pick()
        other = self.partner(x)
        forms = [
            "{} + {}",
            "{} - {}",
            "{} * {}",
            "torch.maximum({}, {})",
            "torch.where({0} > {1}, {0}, -{1})",
            "{}.relu() + {}.abs()",
        ]
        self.add(self.rng.choice(forms).format(name, other))

    def layout(self):
        rng, (name, x) = self.rng, self.pick()
        if x.dim() == 0:
            return self.add(f"{name}[None]")
        dim = rng.choice([x.dim() - 1, rng.randrange(x.dim())])
        extent, lead = x.shape[dim], ":, " * dim
        factor = rng.choice([f for f in range(1, extent + 1) if extent % f == 0])
        parts = rng.choice([2, 2, 3, 4])
        return self.add(
            rng.choice(
                [
                    f"{name}.unflatten({dim}, ({factor}, -1))",
                    f"{name}.unflatten({dim}, ({factor}, -1))",
                    f"{name}.flatten({max(dim - 1, 0)}, {dim})",
                    f"{name}.reshape({x.shape[::-1]})",
                    f"{name}.permute({rng.sample(range(x.dim()), x.dim())})",
                    f"{name}[{lead}{rng.randrange(extent)} : {rng.randint(extent // 2, extent)} : {rng.randint(1, 3)}]",
                    f"{name}.flip({dim})",
                    f"{name}.chunk({parts}, {dim})[0] - {name}.chunk({parts}, {dim})[-1]",
                    f"{name}[{lead}::2] * {name}[{lead}1::2]",
                    f"torch.cat([{name}[{lead}{extent // parts} :], -{name}[{lead}: {extent // parts}]], {dim})",
                    f"torch.cat([{name}, {self.pick()[0]}], {dim})",
                    f"torch.stack([{name}, {name} + 1], {rng.randint(0, x.dim())})",
                    f"{name}.expand({rng.choice([2, 11])}, *{name}.shape)",
                    f"{name}.index_select({dim}, torch.arange(5, device=x0.device) * 7 % {extent})",
                ]
            )
        )

    def reduction(self):
        rng, (name, x) = self.rng, self.pick()
        if x.dim() == 0:
            return
        dims = rng.choice([[x.dim() - 1], rng.sample(range(x.dim()), rng.randint(1, x.dim()))])
        keep = f"keepdim={rng.random() < 0.6}"
        forms = [
            f"{name}.amax({dims}, {keep})",
            f"{name}.amin({dims}, {keep})",
            f"{name}.argmax({dims[0]}, {keep}).float()",
        ]
        forms += [f"({name} > 1).any({dims}, {keep}).float()", f"{name} - {name}.amax({dims}, keepdim=True)"]
        if x.abs().max() * math.prod(x.shape[dim] for dim in dims) < EXACT_BELOW:
            forms += [f"{name}.sum({dims}, {keep})"] * 2
        self.add(rng.choice(forms))
