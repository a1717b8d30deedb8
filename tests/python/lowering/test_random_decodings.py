"""Random layouts and spellings of a quantised weight give exactly what running them plainly gives."""

import random

import torch

from helpers import assert_same, integers
from random_calls import seeds


class RandomDecoding:
    """A layer over small integers and powers of two, so that its sums are exact in any order."""

    def __init__(self, seed, dtype):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.bits = rng.choice([2, 4, 4, 8])
        self.word = rng.choice([torch.uint8, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
        self.order = list(range(8 * self.word.itemsize // self.bits))
        if rng.random() < 0.5:
            rng.shuffle(self.order)
        self.spelling = rng.choice(["shifts", "stack", "division", "indices"])
        self.block = rng.choice([1, 1, 1, 4, 16])  # of words, whose first fields all come before their second ones
        self.is_signed = rng.random() < 0.3
        self.packs_k = rng.random() < 0.6
        self.group = rng.choice([16, 32, 48, 64, 128])
        self.groups_k = rng.random() < 0.8
        self.grouping = rng.choice(["repeat", "indices", "expand"])
        self.arithmetic = rng.choice(["scale", "constant", "zeros", "bias", "divide"])
        self.on_left = rng.random() < 0.2

        unit = len(self.order) * self.block
        fields, lines = unit * rng.randint(2, max(2, 320 // unit)), rng.choice([7, 32, 64, 100, 192])
        n, k = (lines, fields) if self.packs_k else (fields, lines)
        self.window = tuple(self.random_slice(rng, size) for size in (n, k))
        words, (before, after) = fields // len(self.order), rng.choice([(0, 0), (0, 0), (0, 3), (1, 0), (16, 16)])
        self.words = slice(before, before + words)
        packed = torch.randint(256, (lines, (before + words + after) * self.word.itemsize), dtype=torch.uint8)
        packed = packed.view(self.word)
        groups = (n, -(-k // self.group)) if self.groups_k else (k, -(-n // self.group))
        self.inputs = (
            integers(rng.choice([1, 3, 8, 16, 32, 70]), len(range(k)[self.window[1]]), dtype=dtype),
            packed.T.contiguous().T if rng.random() < 0.3 else packed,
            (2.0 ** torch.randint(-2, 2, groups)).to(dtype),
            torch.randint(4, groups, dtype=torch.uint8),
        )

    @staticmethod
    def random_slice(rng, size):
        if rng.random() < 0.8:
            return slice(None)
        start = rng.choice([x for x in (0, 0, 1, 8, 32, size // 2) if x < size])
        return slice(start, rng.choice([size, rng.randint(start + 1, size)]), rng.choice([1, 1, 1, 2, 3]))

    def unpack(self, words):
        mask, count = 2**self.bits - 1, len(self.order)
        shifts = self.bits * torch.tensor(self.order, device=words.device)
        if self.spelling == "stack":
            fields = torch.stack([(words >> self.bits * i).long() & mask for i in self.order], -1)
        elif self.spelling == "division":
            fields = torch.stack([words.long() // 2 ** (self.bits * i) % (mask + 1) for i in self.order], -1)
        elif self.spelling == "shifts":
            fields = (words[..., None] >> shifts) & mask
        else:
            place = torch.arange(words.shape[1] * count, device=words.device)
            fields = ((words[:, place // count] >> shifts[place % count]) & mask).unflatten(1, (-1, count))
        fields = fields.unflatten(1, (-1, self.block)).mT.flatten(1)
        half = 2 ** (self.bits - 1)
        return (fields ^ half) - half if self.is_signed else fields

    def spread(self, factors, shape):
        size = shape[1] if self.groups_k else shape[0]
        if self.grouping == "repeat":
            factors = factors.repeat_interleave(self.group, 1)[:, :size]
        elif self.grouping == "indices":
            factors = factors[:, torch.arange(size, device=factors.device) // self.group]
        else:
            factors = factors[..., None].expand(-1, -1, self.group).flatten(1)[:, :size]
        return factors if self.groups_k else factors.T

    def layer(self, x, packed, scales, zeros):
        fields = self.unpack(packed[:, self.words])
        fields = fields if self.packs_k else fields.T
        scales, zeros = self.spread(scales, fields.shape), self.spread(zeros, fields.shape)
        if self.arithmetic == "zeros":
            fields = fields - zeros
        elif self.arithmetic == "constant":
            fields = 3 - fields
        weight = fields.to(x.dtype) / scales if self.arithmetic == "divide" else fields.to(x.dtype) * scales
        if self.arithmetic == "bias":
            weight = weight - zeros.to(x.dtype) * scales
        weight = weight[self.window]
        return (weight @ x.T).T if self.on_left else x @ weight.T

    def expected(self):
        x, packed, scales, zeros = self.inputs
        return self.layer(x.double(), packed, scales.double(), zeros).to(x.dtype)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc.config, usual=24))


def test_a_random_decoding(seed, target):
    case = RandomDecoding(seed, target.dtype)
    assert_same(target.jit(case.layer)(*target.put(*case.inputs)), case.expected())
