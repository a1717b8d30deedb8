import ctypes
import dataclasses

import torch

import postlude
from peers import as_tuple, check_accuracy, relative_error

SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")

# How far eager PyTorch may be from the reference target before the two count as different functions.
LOOSE = {8: 1e-5, 4: 1e-4, 2: 4e-2, 1: 2e-1}


def to(device, x):
    """Keeps strides and alignment, which `.to` would not."""
    if not torch.is_tensor(x) or x.device.type == device:
        return x
    storage = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).to(device).untyped_storage()
    return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


def integers(*shape, dtype=torch.float32, bound=3):
    """Small enough that sums are exact in any order."""
    return torch.randint(-bound, bound + 1, shape).to(dtype)


def random_bytes(*shape, dtype=torch.uint8):
    """Elements of `dtype` whose bytes are uniform."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def random_q6_k(*shape):
    """GGUF's Q6_K blocks for a weight of this shape, whose elements are about 0.1."""
    blocks = *shape[:-1], shape[-1] // 256
    return torch.cat(
        [random_bytes(*blocks, 208), (torch.randn(*blocks, 1) * 1e-4).half().view(torch.uint8)], -1
    ).flatten(-2)


def plain_product(a, b):
    if a.dtype == torch.int8:
        return (a.double() @ b.double()).int()
    return a.float() @ b.float() if a.dtype.itemsize == 1 else a @ b


def stable_top_k(x, k, dim=-1, largest=True, sorted=True):
    """`topk` with Postlude's rule for ties, which PyTorch breaks in any order."""
    if x.dim() == 0:
        return x.topk(k, dim)
    indices = x.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return x.gather(dim, indices), indices


def assert_same(found, expected):
    """Equal, with NaN in the same places."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    wide = torch.float64 if found.is_floating_point() else torch.int64
    torch.testing.assert_close(found.cpu().to(wide), expected.cpu().to(wide), rtol=0, atol=0, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Target:
    name: str

    @property
    def device(self):
        return "cuda" if self.name.startswith("sm") else "cpu"

    @property
    def dtype(self):
        """The operands that take this target's main kernel."""
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def fuse(self, function, **options):
        return postlude.fuse(function, target=self.name, **options)

    def jit(self, function, **options):
        return postlude.jit(function, target=self.name, **options)

    def put(self, *values):
        return [to(self.device, x) for x in values]

    def normal(self, *shape, dtype=None):
        return torch.randn(shape).to(dtype or self.dtype)

    def operands(self, m=70, n=136, k=72, batch=(), exact=False, dtype=None):
        dtype = dtype or self.dtype
        if exact:
            return integers(*batch, m, k, dtype=dtype, bound=2), integers(n, k, dtype=dtype, bound=1).T
        return self.normal(*batch, m, k, dtype=dtype), (torch.randn(n, k) / max(k, 1) ** 0.5).to(dtype).T

    def run(self, function, *inputs, switches=None, **options):
        results = self.fuse(function, **options)._with_switches(**switches or {})(*self.put(*inputs))
        return tuple(x.cpu() for x in results) if isinstance(results, tuple) else results.cpu()

    def check(self, function, a, b, *arguments, switches=None, **options):
        """Holds the target to the accuracy promise, and the reference target to eager PyTorch."""
        found = as_tuple(self.run(function, a, b, *arguments, switches=switches, **options))
        plain = as_tuple(function(plain_product(a, b), *(x.clone() if torch.is_tensor(x) else x for x in arguments)))
        exact = tuple(torch.empty(x.shape, dtype=torch.float64 if x.is_floating_point() else x.dtype) for x in plain)
        postlude.fuse(function, target="reference")(a, b, *arguments, out=exact)
        for theirs, truth in zip(plain, exact, strict=True):
            size = min(theirs.dtype.itemsize, max(a.dtype.itemsize, 2))
            assert relative_error(theirs, truth) <= (LOOSE[size] if theirs.is_floating_point() else 0)
        check_accuracy(found, plain, exact)
        return found
