"""Seeded random epilogues. Values are small integers, so sums are exact in any order."""

import math
import random

import torch
import torch.nn.functional as F

from random_inputs import (
    BF16,
    DTYPES,
    F16,
    F32,
    FLOAT8,
    InputPlacement,
    Placement,
    count_groups,
    draw_argument,
    draw_operands,
    plain_argument,
    plain_product,
    small_integers,
)

EXACT_BELOW = 2**22
MODULES = {"torch": torch, "F": F}


def widened(x):
    """Postlude does not round a narrow value between operations, and PyTorch would."""
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


class RandomGraph:
    """A function with its inputs, and what PyTorch makes of them. Printing it says all that a failure needs.

    If it is `rounded`, its last result is not exact. `overwritten` maps a result to the input that it is stored over.
    """

    def __init__(self, seed):
        self.seed, self.rng = seed, (rng := random.Random(seed))
        a, b = self.inputs = list(draw_operands(rng))
        declared = torch.int32 if a.dtype == torch.int8 else F32 if a.dtype in FLOAT8 else a.dtype
        product = plain_product(a, b)
        self.lines, self.results, self.arguments = [], [], {}
        self.values = {"x0": product if declared.is_floating_point else product.int()}  # each value's own example

        # Few long mixtures of layouts and reductions fuse, so most graphs have only one or two.
        plain = [self.pointwise] * 3 + [self.conversion]
        structural = [self.layout] * 4 + [self.reduction] * 3 + [self.idiom] * 3 + [self.indexing] * 2
        steps = rng.choices(plain, k=rng.randint(0, 4)) + rng.choices(
            structural, k=rng.choice([0, 1, 1, 1, 2, 2, 3, 6])
        )
        for step in rng.sample(steps, len(steps)):
            step(*self.pick())
        if seed % 8 == 7:
            self.top_k(*self.pick())
        names = list(self.values)
        self.results += [names[-1], *rng.sample(names, min(len(names), rng.choice([0, 0, 1, 2])))]
        last = self.values[names[-1]]
        self.rounded = rng.random() < 0.3 and last.dim() > 0 and last.numel() > 0
        if self.rounded:
            self.results.append(self.inexact(names[-1], last))

        body = [*self.lines, f"return {', '.join(self.results)},"]
        self.source = f"def epilogue({', '.join(['x0', *self.arguments])}):\n" + "".join(f"    {x}\n" for x in body)
        exec(self.source, scope := dict(MODULES))
        self.function = scope["epilogue"]
        self.expected = self.function(self.values["x0"], *map(widened, self.arguments.values()))
        aligned = rng.random() < 0.5
        self.placements = [InputPlacement(rng, x, aligned) for x in self.inputs]
        self.place_outputs(self.function(product.to(declared), *self.arguments.values()), aligned)

    def __str__(self):
        inputs = [f"{name}: {x}" for name, x in zip(["a", "b", *self.arguments], self.placements, strict=True)]
        outputs = [f"out: {x}" for x in self.outputs] if self.takes_out else []
        replay = f"seed {self.seed}: --graphs {self.seed}:{self.seed + 1}"
        return "\n".join([replay, self.source, *inputs, *outputs, f"overwritten: {self.overwritten}"])

    def place_outputs(self, plain_results, aligned):
        rng = self.rng
        self.takes_out, self.outputs, self.overwritten = self.rounded or rng.random() < 0.7, [], {}
        for index, x in enumerate(plain_results):
            dtype = rng.choice(DTYPES + [F32, BF16, F16] * 4) if self.takes_out else x.dtype
            is_exact = index < len(plain_results) - self.rounded
            self.outputs.append(Placement.draw(rng, x.shape, dtype if is_exact else F32, aligned))
            for position, y in list(enumerate(self.inputs))[2:]:
                fits = torch.is_tensor(y) and y.shape == x.shape and 0 not in y.stride()
                if fits and self.takes_out and is_exact and not self.overwritten and rng.random() < 0.5:
                    self.overwritten[index], self.outputs[index] = position, self.placements[position].places[0]

    def pick(self):
        name = self.rng.choice([*list(self.values)[-3:], list(self.values)[-1]])
        return name, self.values[name]

    def add(self, *expressions, may_round=False):
        """Keeps the first of them, in a random order, that is valid and whose values are still exact."""
        scope = {**MODULES, **self.values, **{name: widened(x) for name, x in self.arguments.items()}}
        for expression in self.rng.sample(expressions, len(expressions)):
            try:
                value = eval(expression, scope)
            except (RuntimeError, IndexError, TypeError, AttributeError):
                continue
            if value.numel() > 1 << 20 or value.dim() > 6 or not (value.double().abs() < EXACT_BELOW).all():
                continue
            if may_round and not self.survives_rounding(value):
                continue
            if value.numel() > 0 or self.values["x0"].numel() == 0:
                self.values[name := f"x{len(self.values)}"] = value
                self.lines.append(f"{name} = {expression}")
                return name
        return None

    def survives_rounding(self, value):
        """Rows that are gathered or scattered may be stored in 16 bits, and so may anything on the way to them."""
        has_16_bits = any(getattr(x, "dtype", None) in (BF16, F16) for x in [self.inputs[0], *self.arguments.values()])
        return not has_16_bits or all(
            (x.bfloat16().double() == x.double()).all() for x in [*self.values.values(), value]
        )

    def argument(self, value):
        self.inputs.append(value)
        self.arguments[name := f"t{len(self.arguments)}"] = plain_argument(*self.inputs[:2], value)
        return name

    def indices(self, shape, extent):
        return self.argument(small_integers(self.rng, shape, torch.int64, 0, extent - 1))

    def partner(self, shape):
        """Something that broadcasts to `shape`."""
        rng = self.rng
        fitting = [
            name
            for name, y in self.values.items()
            if y.dim() <= len(shape) and all(p in (1, q) for p, q in zip(y.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and rng.random() < 0.25:
            return rng.choice(fitting)
        if shape and rng.random() < 0.12:
            dim = rng.randrange(len(shape))
            return f"torch.arange({shape[dim]}, device=x0.device)[:{', None' * (len(shape) - 1 - dim)}]"
        has_rows = shape[:1] == self.values["x0"].shape[:1]
        name = self.argument(draw_argument(rng, shape, count_groups(self.inputs[1]) if has_rows else 0))
        dtype = getattr(self.arguments[name], "dtype", None)
        return f"{name}.float()" if dtype in (*FLOAT8, torch.bool) or (dtype and rng.random() < 0.3) else name

    def dim_of(self, x):
        return self.rng.choice([x.dim() - 1, self.rng.randrange(x.dim())])

    def factor_of(self, extent):
        return self.rng.choice([f for f in range(1, extent + 1) if extent % f == 0] or [1])

    def pointwise(self, x, value):
        y = self.partner(value.shape)
        self.add(
            f"{x} + {y}",
            f"{y} - {x}",
            f"{x} * {y}",
            f"torch.maximum({x}, {x} * 0 + {y})",
            f"torch.where({x} > {y}, {x}, -{x})",
            f"{x}.relu() + {y} * {x}.abs()",
            f"{x}.masked_fill({x} <= {y}, 3)",
            f"{x}.clamp(-4.5, 6.5) * 2 * {y}",
        )

    def conversion(self, x, _):
        # PyTorch would round the gradient of a narrowing cast.
        narrowed = f"{x}.detach().float()"
        self.add(
            f"{narrowed}.bfloat16().float()",
            f"{narrowed}.clamp(-448, 448).to(torch.float8_e4m3fn).float()",
            f"{narrowed}.clamp(-60000, 60000).half().float() - {x}",
            f"{x}.double()",
            f"{x}.long()",
            f"{x}.int().to(torch.{self.rng.choice(['int8', 'int16'])})",
            f"{x}.int() // 3 + {x}.int() % 5",
            f"({x}.int() >> 1) ^ ({x}.int() & 6)",
            f"({x} / 4).{self.rng.choice(['floor', 'ceil', 'round', 'trunc'])}()",
            f"(({x} > 0) | ({x} == -2)) * {x}.sign()",
        )

    def layout(self, x, value):
        if value.dim() == 0:
            return self.add(f"{x}[None]")
        rng, dim = self.rng, self.dim_of(value)
        extent, lead, parts = value.shape[dim], ":, " * dim, rng.choice([2, 2, 3, 4, 6])
        start, cut = rng.randint(0, extent // 2), extent // parts
        return self.add(
            *[f"{x}.unflatten({dim}, ({self.factor_of(extent)}, -1))"] * 3,
            f"{x}.flatten({max(dim - 1, 0)}, {dim})",
            f"{x}.reshape({tuple(value.shape[::-1])})",
            *[f"{x}.permute({rng.sample(range(value.dim()), value.dim())})"] * 2,
            f"{x}[{lead}{start} : {rng.randint(extent // 2, extent)} : {rng.randint(1, 3)}]",
            f"{x}.select({dim}, {start})",
            f"{x}.flip({dim})",
            f"{x}.roll({start}, {dim})",
            f"{x}.chunk({parts}, {dim})[0] - {x}.chunk({parts}, {dim})[-1]",
            f"{x}[{lead}::2] * {x}[{lead}1::2]",
            f"torch.cat([{x}[{lead}{cut} :], -{x}[{lead}: {cut}]], {dim})",
            f"torch.cat([{x}, {self.pick()[0]}], {dim})",
            f"torch.stack([{x}, {x} + 1], {rng.randint(0, value.dim())})",
            f"{x}.expand({rng.choice([2, 11])}, *{x}.shape)",
            f"{x}.repeat({[rng.randint(1, 2) for _ in value.shape]})",
            f"{x}.repeat_interleave(2, {dim})",
            f"F.pad({x}, ({rng.randint(0, 3)}, {rng.randint(-1, 9)}), value=1)",
            f"{x}.{rng.choice(['tril', 'triu'])}({rng.randint(-2, 2)})",
            f"{x}.slice_scatter({x}[{lead}{start} :] * 2, {dim}, {start})",
        )

    def indexing(self, x, value):
        if value.dim() == 0 or value.numel() == 0:
            return
        rng, dim = self.rng, self.dim_of(value)
        extent, kind = value.shape[dim], rng.randrange(7)
        moves_rows = dim < value.dim() - 1
        if kind == 0:
            self.add(f"{x}.index_select({dim}, torch.arange(5, device=x0.device) * 7 % {extent})", may_round=moves_rows)
        elif kind == 1:
            self.add(f"{x}[{':, ' * dim}{self.indices([rng.choice([1, 9, extent])], extent)}]", may_round=moves_rows)
        elif kind == 2:
            shape = [*value.shape[:dim], rng.choice([1, 1, 3]), *value.shape[dim + 1 :]]
            self.add(f"{x}.gather({dim}, {self.indices(shape, extent)})")
        elif kind == 3:
            places = rng.choice([1, 5, extent])
            zeros = f"{x}.new_zeros({[*value.shape[:dim], places, *value.shape[dim + 1 :]]})"
            self.add(f"{zeros}.index_add({dim}, {self.indices([extent], places)}, {x})", may_round=True)
        elif kind == 4:
            self.add(
                f"torch.zeros_like({x}).scatter_add({dim}, {self.indices(value.shape, extent)}, {x})", may_round=True
            )
        elif kind == 5:
            count = rng.randint(1, extent)
            places = f"(torch.arange({count}, device=x0.device).flip(0) + {rng.randrange(extent)}) % {extent}"
            self.add(f"{x}.index_copy({dim}, {places}, {x}.narrow({dim}, 0, {count}) * 2)", may_round=True)
        else:
            table = self.argument(small_integers(rng, (7, value.shape[-1]), rng.choice([F32, BF16])))
            self.add(f"{x} + {table}[{self.indices(value.shape[-2:-1], 7)}]")

    def reduction(self, x, value):
        if value.dim() == 0:
            return
        rng = self.rng
        dims = rng.choice([[value.dim() - 1], rng.sample(range(value.dim()), rng.randint(1, value.dim()))])
        keep = f"keepdim={rng.random() < 0.6}"
        sums = [f"{x}.sum({dims}, {keep})"] * 3 + [f"{x} - {x}.sum({dims}, keepdim=True)"]
        self.add(
            *(sums if (value.double().abs().sum(dims) < EXACT_BELOW).all() else []),
            f"{x}.amax({dims}, {keep})",
            f"{x}.amin({dims}, {keep})",
            f"{x}.argmax({dims[0]}, {keep})",
            f"{x}.argmin({rng.choice([None, dims[0]])})",
            f"({x} > 1).any({dims}, {keep}).float()",
            f"({x} > -9).all({dims}, {keep}).int()",
            f"({x} > 0).sum({dims}, {keep})",
            f"torch.where({x} > 0, 1.0, -1.0).prod({dims[0]}, {keep})",
            f"{x} - {x}.amax({dims}, keepdim=True)",
            f"({x} == {x}.amin({dims}, keepdim=True)).sum({dims}, {keep})",
        )

    def top_k(self, x, value):
        """PyTorch breaks ties in any order, so each element's position is added in."""
        if value.dim() == 0 or value.numel() == 0:
            return
        rng, dim = self.rng, self.dim_of(value)
        extent = value.shape[dim]
        positions = f"torch.arange({extent}, device=x0.device)[:{', None' * (value.dim() - 1 - dim)}]"
        if distinct := self.add(f"{x}.double() * {4 * extent} + {positions}", f"{x}.long() * {extent} - {positions}"):
            call = f"{distinct}.topk({min(extent, rng.choice([1, 2, 8, 9, 64, 65]))}, {dim}, {rng.random() < 0.5})"
            self.results.append(self.add(f"{call}.indices"))
            values = self.add(f"{call}.values")
            rng.choice([self.pointwise, self.layout, self.reduction])(values, self.values[values])

    def idiom(self, x, value):
        """What models do, which single steps would seldom add up to."""
        if value.dim() == 0 or value.numel() == 0:
            return
        rng, width = self.rng, value.shape[-1]
        span, kind = self.factor_of(width), rng.randrange(4)
        heads = f"{x}.unflatten(-1, (-1, {span}))"
        if kind == 0:  # gates
            self.add(
                f"{x}[..., : {width // 2}].relu() * {x}[..., {width // 2} :]",
                f"{x}[..., ::2].relu() * {x}[..., 1::2]",
                f"sum({x}.chunk({rng.choice([2, 3, 4])}, -1))",
            )
        elif kind == 1 and span % 2 == 0:  # rotations
            turn = self.partner((*value.shape[:-1], 1, span // 2))
            pair = self.add(f"{heads}.unflatten(-1, (2, -1))", f"{heads}.unflatten(-1, (-1, 2)).mT")
            low, high = f"{pair}[..., 0, :]", f"{pair}[..., 1, :]"
            if pair:
                joined = f"torch.stack([{low} * {turn} - {high}, {high} * {turn} + {low}], {rng.choice([-1, -2])})"
                self.add(f"{joined}.flatten(-3)")
        elif kind == 2 and width > 2:  # segments, each with an epilogue of its own
            first, second = sorted(rng.sample(range(1, width), 2))
            for piece in f":{first}", f"{first}:{second}", f"{second}:":
                if name := self.add(f"{x}[..., {piece}]"):
                    rng.choice([self.pointwise, self.layout, self.reduction])(name, self.values[name])
                    self.results.append(list(self.values)[-1])
        else:  # a scale for each group of columns
            peaks = f"{heads}.abs().amax(-1, keepdim=True)"
            self.add(f"({heads} - {peaks}).flatten(-2)", f"({heads} * {peaks}).transpose(0, -2)", peaks)

    def inexact(self, name, value):
        rng, dim = self.rng, self.dim_of(value)
        x, width = f"({name}.clamp(-64, 64) / 8)", value.shape[-1]
        if rng.random() < 0.2:
            labels = small_integers(rng, [math.prod(value.shape[:-1])], torch.int64, -1, width - 1)
            how = f"ignore_index=-1, label_smoothing={rng.choice([0, 0, 0.1])}, reduction='none'"
            return f"F.cross_entropy({x}.reshape(-1, {width}), {self.argument(labels)}, {how})"
        return rng.choice(
            [
                f"{x}.softmax({dim})",
                f"{x}.log_softmax({dim})",
                f"{x}.logsumexp({dim})",
                f"{x}.var({dim}, correction=0)",
                f"{x}.mean({dim})",
                f"F.layer_norm({x}, [{width}], eps=1.0)",
                f"F.rms_norm({x}.unflatten(-1, (-1, {(span := self.factor_of(width))})), [{span}], eps=1.0)",
                f"F.{rng.choice(['gelu', 'silu', 'tanh', 'softplus'])}({x})",
            ]
        )
