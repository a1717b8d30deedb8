"""Seeded random loop nests. Most are copies, and the rest are near misses."""

import random

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "i8": np.int8,
    "i32": np.int32,
}
SIZE = 1024  # indices start from the middle, and cannot reach either end


class RandomNest:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.source, self.destination = self.random.choices(list(DTYPES), k=2)
        self.variables = ["i", "j", "k"][: self.random.choice([0, 1, 1, 2, 2, 3])]
        heads = ["for outer in range(2):", 'with pragma("copy"):']
        for depth, variable in enumerate(self.variables):
            heads.append(f"for {variable} in range({self.bounds(depth)}):")
            if self.chance(0.2):
                heads.append(f"if {self.condition(self.variables[: depth + 1])}:")
        lines = [
            f"def nest(src: {self.source}[{SIZE}], dst: {self.destination}[{SIZE}], m: int, n: int, fill: float):",
            *heads,
            f"dst[{self.index(distinct=self.chance(0.9))}] = {self.value()}",
        ]
        self.text = "".join("    " * depth + line + "\n" for depth, line in enumerate(lines))

    def arguments(self, seed):
        """Every element is poisoned with a number that 16-bit floats round, and that no pad has."""
        generator = np.random.default_rng(seed)
        m, n = generator.integers(-1, 6, 2).tolist()
        src = generator.uniform(10, 60, SIZE).astype(DTYPES[self.source])
        dst = generator.uniform(-120, -70, SIZE).astype(DTYPES[self.destination])
        return {"src": src, "dst": dst, "m": m, "n": n, "fill": 2.7}

    def chance(self, probability):
        return self.random.random() < probability

    def number(self, low, high):
        return (
            self.random.choice(["m", "n", "outer", "(n - m)"]) if self.chance(0.25) else self.random.randint(low, high)
        )

    def bounds(self, depth):
        if depth > 0 and self.chance(0.03):
            return self.variables[0]
        return f"{self.number(-2, 2)}, {self.number(1, 5)}" if self.chance(0.3) else self.number(0, 5)

    def index(self, distinct):
        strides = [self.number(-6, 6) for _ in self.variables]
        if distinct:
            strides = [self.random.choice([x, x, -x]) for x in self.random.sample([1, 6, 36], len(strides))]
        terms = [f"{stride} * {variable}" for stride, variable in zip(strides, self.variables, strict=True)]
        if self.variables and self.chance(0.04):
            terms.append(self.random.choice(["i * i", "i % 3", "i // 2", "min(i, 1)"]))
        return " + ".join([str(SIZE // 2), *terms, str(self.number(-20, 20))])

    def comparison(self, variables):
        variable = self.random.choice(variables) if variables and self.chance(0.85) else "m"
        side = self.random.choice(
            [variable] * 6
            + [f"{self.random.randint(-3, 3)} * {variable}", f"{self.number(0, 4)} - {variable}"] * 2
            + [f"{variable} + {self.random.choice([*variables, 'n'])}"]
        )
        if self.chance(0.2):
            return f"{self.number(-1, 2)} <= {side} < {self.number(1, 7)}"
        operator = self.random.choice(["<", "<=", ">", ">="] * 2 + ["==", "!="])
        return f" {operator} ".join(self.random.sample([side, str(self.number(-2, 6))], 2))

    def condition(self, variables):
        joiner = " or " if self.chance(0.15) else " and "
        text = joiner.join(self.comparison(variables) for _ in range(self.random.choice([1, 1, 2, 3])))
        return f"not ({text})" if self.chance(0.15) else text

    def cast(self, value):
        if self.chance(0.7):
            return value
        return f"{self.destination if self.chance(0.7) else self.random.choice(list(DTYPES))}({value})"

    def value(self):
        value = self.cast(f"{'dst' if self.chance(0.1) else 'src'}[{self.index(distinct=False)}]")
        pad = self.random.choice(["0", "0.0", "-1.3", "300", "fill", "n", "outer"] * 4 + self.variables)
        for _ in range(self.random.choice([0, 1, 1, 1, 2])):
            condition = self.condition(self.variables)
            arms = (pad, f"not ({condition})", value) if self.chance(0.3) else (value, condition, pad)
            value = self.cast("({} if {} else {})".format(*arms))
        return f"{value} + 1" if self.chance(0.02) else value
