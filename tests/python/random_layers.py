"""Seeded random functions of several products, with every kind of operand, ending and write, in any combination.

A function and its arguments are both source text, so printing a layer gives all that a failure needs.
"""

import math
import random
import types

import torch
import torch.nn.functional as F

from helpers import random_bytes, stable_top_k
from lowering.test_experts import grouped
from lowering.test_k_groups import by_groups

# The long ones reach several tiles, split K and rows that no tile holds.
WIDTHS = [1, 8, 17, 24, 32, 64, 64, 64, 96, 128, 128, 136, 256, 256, 384, 520, 1024, 2112]
ROWS = [1, 2, 5, 6, 16, 24, 64, 70, 72, 128, 257, 700]
MOST_ELEMENTS = 1 << 18  # in a weight or a value, which keeps the oracle quick

# What a layer calls when it is compiled, and the same in plain float64.
COMPILED = {
    "grouped": lambda a, b, ends: torch._grouped_mm(a, b, offs=ends),
    "along_k": lambda a, b, ends: torch._grouped_mm(a, b, offs=ends),
    "int_mm": torch._int_mm,
    "topk": torch.topk,
    "wide": torch.Tensor.float,
}
PLAIN = {
    "grouped": grouped,
    "along_k": by_groups,
    "int_mm": lambda a, b: a.double() @ b.double(),
    "topk": stable_top_k,
    "wide": torch.Tensor.double,
}


def makers(density):
    """What the arguments' expressions call."""

    def small(*shape, bound=1):
        x = torch.randint(-bound, bound + 1, shape, dtype=torch.float64)
        return x if density == 1 else x.masked_fill_(torch.rand(shape) >= density, 0)

    def ends(groups, rows):
        return torch.cat([torch.randint(rows + 1, (groups - 1,)).sort().values, torch.tensor([rows])]).int()

    def indices(extent, *shape):
        return torch.randint(extent, shape)

    def distinct(extent, *shape):
        return torch.randperm(extent)[: math.prod(shape)].view(shape)

    return {f.__name__: f for f in (small, ends, indices, distinct, random_bytes)} | {"torch": torch}


class RandomLayer:
    """Each value has the shape (*batch, rows, width), and holds integers that bfloat16 can, so it is exact.

    Only the results at `rounded` are not. The function writes to the arguments in `written`.
    """

    def __init__(self, seed):
        self.seed, self.rng = seed, (rng := random.Random(seed))
        self.batch = rng.choice(["", "", "", "2, "])
        self.arguments, self.lines, self.widths, self.results = {}, [], {}, []
        self.features, self.written, self.rounded, self.products = set(), [], [], 0
        self.density, width = 1, rng.choice(WIDTHS)
        self.widths[self.like_value(width)] = width
        blocks = [self.multiply, self.sum_products, self.meet, self.experts, self.attend, self.multiply_bytes]
        steps = [self.combine, self.rearrange, self.normalise, self.top_k, self.index, self.write, self.write_at]
        if rng.random() < 0.3:
            rng.choice(steps)(*self.latest())
        for block in rng.choices(blocks, [12, 3, 3, 4, 1, 1], k=rng.choice([1, 1, 2, 2, 3])):
            block(*rng.choice(list(self.widths.items())[-2:] + [self.latest()] * 3))
            for step in rng.choices(steps, k=rng.choice([0, 1, 1, 2])):
                step(*self.latest())
        values = list(self.widths.items())[1:]
        for name, width in dict([values[-1], *rng.sample(values, rng.random() < 0.4)]).items():
            self.finish(name, width)
        if self.products > 1:
            self.features.add("several products")

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(self.results)},"])
        return f"def layer({', '.join(self.arguments)}):\n{body}"

    def __str__(self):
        arguments = [f"{name} = {expression}" for name, expression in self.arguments.items()]
        return "\n".join([f"--graphs {self.seed}:{self.seed + 1}", self.source, *arguments])

    def function(self, dtype):
        exec(self.source, scope := {"torch": torch, "F": F, "dtype": dtype, **COMPILED})
        return scope["layer"]

    def plainly(self, inputs):
        """The results, the written arguments afterwards, and whether bfloat16 holds every value on the way."""
        scope = {"torch": torch, "F": F, "dtype": torch.float64, **PLAIN}
        scope |= {name: x.clone() if name in self.written else x for name, x in inputs.items()}
        exec("\n".join(self.lines), scope)
        values = [x for name, x in scope.items() if torch.is_tensor(x) and (name[0] == "x" or name in self.written)]
        return types.SimpleNamespace(
            results=[eval(result, scope) for result in self.results],
            written=[scope[name] for name in self.written],
            is_exact=all(x.min() >= -256 and x.max() <= 256 for x in values),
        )

    def inputs(self, rows, density=1):
        """Real ones are float64, and all but `density` of their elements are zero."""
        scope = {"rows": rows, **makers(density)}
        return [eval(expression, scope) for expression in self.arguments.values()]

    def example(self, rows, trained):
        """Inputs with as few zeros as will keep every value exact, and what the function plainly makes of them."""
        torch.manual_seed(self.seed * 1000 + rows)
        for _ in range(16):
            inputs = dict(zip(self.arguments, self.inputs(rows, self.density), strict=True))
            for name in trained:
                inputs[name].requires_grad_()
            if (expected := self.plainly(inputs)).is_exact:
                return inputs, expected
            self.density /= 3
        raise AssertionError("no inputs keep this layer exact")

    def sizes(self, count):
        """Some numbers of rows."""
        return self.rng.sample([n for n in ROWS if n * max(self.widths.values()) <= MOST_ELEMENTS], count)

    def argument(self, expression):
        self.arguments[name := f"t{len(self.arguments)}"] = expression
        return name

    def small(self, *shape):
        return self.argument(f"small({', '.join(map(str, shape))})")

    def like_value(self, width):
        return self.small(f"{self.batch}rows", width)

    def let(self, expression, width=None):
        """With a width, it is a value that later steps may use."""
        self.lines.append(f"{(name := f'x{len(self.lines)}')} = {expression}")
        if width:
            self.widths[name] = width
        return name

    def one_of(self, *makers):
        """Only the chosen one adds its arguments."""
        return self.rng.choice(makers)()

    def latest(self):
        return list(self.widths.items())[-1]

    def partner(self, width):
        fitting = [name for name, own in self.widths.items() if own == width]
        return self.rng.choice(fitting) if fitting and self.rng.random() < 0.5 else self.like_value(width)

    def width_after(self, k, groups=1):
        return self.rng.choice([n for n in [*WIDTHS, k, k, k] if n * k * groups <= MOST_ELEMENTS] or [8])

    def bounded(self, x):
        if x in self.arguments:
            return x
        return self.rng.choice([f"{x}.clamp(-2, 2)", f"{x}.clamp(-1, 3)", f"{x}.fmod(3)"])

    def flat(self, x):
        return f"{x}.flatten(0, 1)" if self.batch else x

    def unflat(self, x):
        return f"{x}.unflatten(0, (2, -1))" if self.batch else x

    @property
    def all_rows(self):
        return "2 * rows" if self.batch else "rows"

    # Operands

    def fields(self, lead, lines, count):
        """Small integers, `count` to a line, as a checkpoint packs them."""
        rng = self.rng

        def packed(bits, word="uint8"):
            words = count * bits // (8 * getattr(torch, word).itemsize)
            return self.argument(f"random_bytes({lead}{lines}, {words}, dtype=torch.{word})")

        def shifted(bits, word, size):
            shifts = f"torch.arange(0, {size}, {bits}, dtype=torch.{word}, device=t0.device)"
            return f"(({packed(bits, word)}[..., None] >> {shifts}) & {2**bits - 1}).flatten(-2)"

        def halves():
            x = packed(4)
            pair = f"[{x} & 15, {x} >> 4]"
            return rng.choice([f"torch.stack({pair}, -1).flatten(-2)", f"torch.cat({pair}, -1)"])

        def whole(dtype):
            return self.argument(f"small({lead}{lines}, {count}, bound=3).to(torch.{dtype})") + ".to(dtype)"

        if count % 8:
            return whole(rng.choice(["int8", "float8_e4m3fn"]))
        return self.one_of(
            lambda: f"({halves()}.to(dtype) - 8)",
            lambda: f"({shifted(4, 'int32', 32)} - 8).to(dtype)",
            lambda: f"({shifted(2, 'uint8', 8)}.to(dtype) - 1)",
            lambda: f"{self.argument('small(16, bound=4)')}[{halves()}.long()]",
            lambda: whole(rng.choice(["int8", "float8_e4m3fn"])),
        )

    def decoded(self, k, n, lead=""):
        self.features.add("decoded")
        rng = self.rng
        fields = self.fields(lead, n, k) if rng.random() < 0.7 else f"{self.fields(lead, k, n)}.mT"
        group = rng.choice([size for size in (16, 32, 64, 128, k) if k % size == 0])

        def factors():
            return f"{self.small(f'{lead}{n}', k // group)}.repeat_interleave({group}, -1)"

        return self.one_of(
            lambda: f"({fields} * {factors()}).mT",
            lambda: f"({fields} * {factors()}).mT",
            lambda: f"(({fields} - {factors()}) * {factors()}).mT",
            lambda: f"({fields} * {factors()} + {factors()}).mT",
        )

    def weight(self, k, n):
        small, kind = self.small, self.rng.random()
        if kind < 0.25:
            return self.decoded(k, n)
        if kind < 0.75:
            return self.one_of(lambda: small(k, n), lambda: f"{small(n, k)}.T")
        if kind < 0.8:
            self.features.add("gathered")
            return self.one_of(
                lambda: f"{small(40, n)}[{self.argument(f'indices(40, {k})')}]",
                lambda: f"{small(40, k)}[{self.argument(f'indices(40, {n})')}].T",
            )
        return self.one_of(
            lambda: small(f"{self.batch}{k}", n),
            lambda: f"{small(k, 2 * n + 1)}[:, 1::2]",
            lambda: f"({small(k, n)} * {small(n)})",
            lambda: f"F.pad({small(k - k // 3, n - n // 4)}, (0, {n // 4}, 0, {k // 3}))",
            lambda: f"torch.cat([{small(k, n - n // 2)}, {small(k, n)}[:, :{n // 2}]], 1)",
            lambda: f"({small(k, 8)} @ {small(8, n)})",
            lambda: f"{small(k, 1)}.repeat_interleave({n}, 1)",
        )

    def operand(self, x, k):
        a, kind = self.bounded(x), self.rng.random()
        if kind < 0.08:
            return f"F.pad({a}, (0, 8))", k + 8
        if kind < 0.25:
            self.features.add("gathered")
            at = self.argument(f"indices({self.all_rows}, {self.batch}rows)")
            return self.rng.choice([f"{self.flat(a)}[{at}]", f"F.embedding({at}, {self.flat(a)})"]), k
        if kind < 0.4:
            return self.normalised(a, k), k
        return a, k

    def normalised(self, x, width):
        """As an RMS norm is spelled, but with a factor of 1 or 2."""
        self.features.add("norm")
        rows = self.let(f"wide({x})")
        scaled = f"({rows} * (({rows} * {rows}).sum(-1, keepdim=True).fmod(2) + 1))"
        return self.one_of(
            lambda: f"{scaled}.to(dtype)",
            lambda: f"({scaled}.to(dtype) * {self.small(width)})",
            lambda: f"({scaled} * {self.small(width)}).to(dtype)",
        )

    # Products

    def product(self, a, k, n):
        self.products += 1
        return self.let(f"{a} @ {self.weight(k, n)}")

    def multiply(self, x, width):
        a, k = self.operand(x, width)
        n = self.width_after(k)
        self.widths[self.product(a, k, n)] = n

    def pair(self, x, width):
        """Two products of one width: siblings, an adapter beside its layer, or strangers."""
        a, k = self.operand(x, width)
        a, n, kind = self.let(a), min(self.width_after(k), 520), self.rng.randrange(3)
        first = self.product(a, k, n)
        if kind == 1:
            rank = self.rng.choice([8, 16])
            a, k = self.product(a, k, rank), rank
        elif kind == 2:
            a, k = self.operand(*self.rng.choice(list(self.widths.items())))
        return first, self.product(a, k, n), n

    def sum_products(self, x, width):
        first, second, n = self.pair(x, width)
        self.let(f"{first} {self.rng.choice(['+', '-', '+ 2 *'])} {second}", n)

    def meet(self, x, width):
        first, second, n = self.pair(x, width)
        self.let(self.rng.choice([f"{first}.relu() - {second}", f"{first}.clamp(0, 2) * {second}.clamp(-9, 9)"]), n)

    def multiply_bytes(self, x, k):
        self.products += 1
        n = self.width_after(k)
        weight = self.argument(f"small({n}, {k}).to(torch.int8)")
        sums = self.let(f"int_mm({self.flat(self.bounded(x))}.to(torch.int8), {weight}.T).to(dtype)")
        self.let(f"{self.unflat(sums)} * {self.small(n)}", n)

    def attend(self, x, width):
        self.products += 2
        values, own = self.rng.choice(list(self.widths.items()))
        scores = self.let(f"{self.bounded(x)} @ {self.bounded(self.partner(width))}.mT")
        self.let(f"{self.bounded(scores)}{self.rng.choice(['', '.tril()'])} @ {self.bounded(values)}", own)

    def experts(self, x, k):
        self.features |= {"experts", "gathered"}
        rng, rows = self.rng, self.all_rows
        groups, top = rng.choice([1, 3, 8, 33]), rng.choice([1, 2, 4])
        tokens = self.argument(f"indices({rows}, {top} * {rows})")
        ends = self.argument(f"ends({groups}, {top} * {rows})")

        def multiply(a, k, n):
            self.products += 1
            weight = self.one_of(
                lambda: self.small(groups, k, n),
                lambda: f"{self.small(groups, n, k)}.mT",
                lambda: self.decoded(k, n, f"{groups}, "),
            )
            return self.let(f"grouped({a}, {weight}, {ends})")

        n = min(self.width_after(k, groups), 520)
        y = multiply(f"{self.flat(self.bounded(x))}[{tokens}]", k, n)
        if rng.random() < 0.3:
            y = self.let(f"{y} + {self.small(groups, n)}[{self.argument(f'indices({groups}, {top} * {rows})')}]")
        if n % 2 == 0 and rng.random() < 0.6:
            gate, up = rng.choice([("::2", "1::2"), (f":{n // 2}", f"{n // 2}:")])
            hidden, k = f"({y}[:, {gate}].clamp(0, 2) * {y}[:, {up}].clamp(-2, 2))", n // 2
            n = min(self.width_after(k, groups), 520)
            y = multiply(hidden, k, n)
        if rng.random() < 0.5:
            weighted = f"{y} * {self.small(f'{top} * {rows}')}[:, None]"
            combined = f"{y}.new_zeros(len({self.flat(x)}), {n}).index_add(0, {tokens}, {weighted})"
        else:
            inverse, weights = self.argument(f"distinct({top} * {rows}, {top} * {rows})"), self.small(rows, top)
            combined = f"({y}[{inverse}].unflatten(0, {weights}.shape) * {weights}[..., None]).sum(1)"
        self.let(self.unflat(combined), n)

    # Steps between products

    def combine(self, x, width):
        other = self.small(width) if self.rng.random() < 0.3 else self.partner(width)
        choices = [f"{x} + {other}", f"{x} * {other}.sign()", f"{x} - {other}.sum(-1, True).sign()"]
        self.let(self.rng.choice([*choices, f"{x} - {x}.amax(-1, True)", f"torch.maximum({x}, {other})"]), width)

    def rearrange(self, x, width):
        other, own = self.rng.choice(list(self.widths.items()))
        half = width // 2
        choices = [
            (f"{x}[..., {half}:]", width - half),
            (f"{x}.flip(-2)", width),
            (f"torch.cat([{x}, {other}], -1)", width + own),
            (f"{x} - {x}[..., :1]", width),
            (f"torch.cat([-{x}[..., {half}:], {x}[..., :{half}]], -1)", width),
        ]
        if half > 1 and self.rng.random() < 0.4:  # ranges of columns with their own endings, as Q, K and V have
            self.features.add("ranges")
            cut = self.rng.choice([half, half, width // 4])
            self.rng.choice([self.finish, self.write, self.write_at])(self.let(f"{x}[..., :{cut}]"), cut)
            choices = [(f"{x}[..., {cut}:]", width - cut)]
        self.let(*self.rng.choice(choices))

    def normalise(self, x, width):
        self.let(self.normalised(self.bounded(x), width), width)

    def top_k(self, x, width):
        self.features.add("top-k")
        rng = self.rng
        k = min(width, rng.choice([1, 2, 4, 8, 8, 9, 16, 64]))
        top = self.let(f"topk({x}, {k}, -1, {rng.random() < 0.8})")
        if rng.random() < 0.5:
            self.results.append(f"{top}[1]")
        self.let(
            *self.one_of(
                lambda: (f"{top}[0]", k),
                lambda: (f"{top}[0] - {top}[0][..., :1]", k),
                lambda: (f"{self.partner(width)}.gather(-1, {top}[1]) + {top}[0]", k),
                lambda: (f"torch.zeros_like({x}).scatter(-1, {top}[1], {top}[0])", width),
                lambda: (f"{x}.masked_fill({x} < {top}[0][..., -1:], 0)", width),
                lambda: (f"{self.small(width, 24)}[{top}[1][..., 0]]", 24),
            )
        )

    def index(self, x, width):
        self.features.add("indexing")
        count, argument = self.rng.choice([1, 8, 24]), self.argument
        shape = f"{self.batch}rows"
        self.let(
            *self.one_of(
                lambda: (f"{x}[..., {argument('indices(rows, rows)')}, :]", width),
                lambda: (f"{x}[..., {argument(f'indices({width}, {count})')}]", count),
                lambda: (f"{x}.gather(-1, {argument(f'indices({width}, {shape}, {count})')})", count),
                lambda: (f"{x} + {self.small(7, width)}[{argument(f'indices(7, {shape})')}]", width),
                lambda: (f"{self.partner(width)}.index_add(-2, {argument('indices(rows, rows)')}, {x})", width),
                lambda: (f"{self.partner(width)}.index_copy(-2, {argument('distinct(rows, rows)')}, {x})", width),
                lambda: (f"{x}.scatter_add(-1, {argument(f'indices({width}, {shape}, 1)')}, {x}[..., :1])", width),
            )
        )

    def write(self, x, width):
        self.features.add("in place")
        rng, is_argument = self.rng, self.rng.random() < 0.8
        extra = rng.choice([0, 0, 8])
        whole = self.like_value(width + extra)
        if is_argument:
            self.written.append(whole)
        else:
            whole = self.let(f"{whole} * 2")
        view = f"{whole}[..., {extra}:]" if extra else whole
        choices = [f"{view}.add_({x})", f"{view}.copy_({x})", f"{view}.sub_({x}).clamp_(-3, 3)"]
        self.lines.append(
            rng.choice([*choices, f"{view}.masked_fill_({x} > 0, 2)", f"{view}[..., ::2, :] = {x}[..., ::2, :]"])
        )
        if not is_argument or rng.random() < 0.6:
            self.let(f"{whole} + 0", width + extra)

    def write_at(self, x, width):
        self.features.add("indexed write")
        rng, rows, argument = self.rng, self.all_rows, self.argument
        heads = rng.choice([n for n in (1, 2, 4) if width % n == 0])
        kind, places = rng.randrange(6), f"4 * ({rows} + 1)"
        shape = [(f"{rows} + 1", 4, width), (heads, places, width // heads), (2, places, width)][kind:]
        cache = self.small(*(shape[0] if shape else (places, width)))
        self.written.append(cache)
        at, values = argument(f"{'indices' if kind == 5 else 'distinct'}({places}, {rows})"), self.flat(x)
        line, as_rows = [
            (f"{cache}[{at} // 4, {at} % 4] = {values}", f"{cache}.flatten(0, 1)"),
            (
                f"{cache}.index_copy_(1, {at}, {values}.unflatten(1, ({heads}, -1)).transpose(0, 1))",
                f"{cache}.transpose(0, 1).flatten(1)",
            ),
            (f"{cache}[0][{at}] = {values}; {cache}[1, {at}] = -{values}", f"{cache}[1]"),
            (f"{cache}[{at}] = {values}", cache),
            (f"{cache}.scatter_(0, {at}[:, None].expand(-1, {width}), {values})", cache),
            (f"{cache}.index_add_(0, {at}, {values})", cache),
        ][kind]
        self.lines.append(line)
        if rng.random() < 0.25:
            self.let(f"{as_rows}[{argument(f'indices({places}, {self.batch}rows)')}]", width)

    # Results

    def finish(self, x, width):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.2:
            self.features.add("softmax or norm ending")
            self.rounded.append(len(self.results))
            self.results.append(self.inexact(f"(wide({self.flat(x)}) / 8)", width))
        elif kind < 0.3:
            self.products += 1
            a, b = (self.flat(self.bounded(name)) for name in (x, rng.choice(list(self.widths))))
            if rng.random() < 0.5:
                self.results.append(f"{a}.T @ {b}")
            else:
                self.features.add("experts")
                self.results.append(f"along_k({a}.T, {b}, {self.argument(f'ends(3, {self.all_rows})')})")
        else:
            reduced = [f"{x}.sum(-2)", f"{x}.abs().sum(-1)", f"{x}.amax(-1)", f"{x}.argmax(-1)"]
            self.results.append(rng.choice([x, x, x, x, f"{x}.mT", *reduced]))

    def inexact(self, x, width):
        def other():
            return f"wide({self.flat(self.partner(width))}) / 8"

        return self.one_of(
            lambda: f"F.cross_entropy({x}, {self.argument(f'indices({width}, {self.all_rows})')}, reduction='none')",
            lambda: f"F.cross_entropy({x}, {self.argument(f'indices({width}, {self.all_rows})')})",
            lambda: f"({x}.softmax(-1) * {x}.log_softmax(-1)).sum(-1)",
            lambda: f"({x}.softmax(-1) * ({x}.log_softmax(-1) - ({other()}).log_softmax(-1))).sum(-1)",
            lambda: f"topk({x}, {min(width, 4)})[0].softmax(-1)",
            lambda: f"{x}.softmax(-1)",
            lambda: f"{x}.logsumexp(-1)",
            lambda: f"F.layer_norm({x}, [{width}], eps=1.0)",
            lambda: f"F.rms_norm({x}, [{width}], eps=1.0)",
        )
