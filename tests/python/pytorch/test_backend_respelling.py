"""torch.compile(backend="postlude") on convolutions of patches, and on attention whose heads share their keys."""

import pytest
import torch
import torch.nn.functional as F

import peers
from helpers import integers
from postlude._torch.inductor import vendor

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "on_any_gpu")


def compiled(function, **options):
    return torch.compile(function, backend=peers.backend(), fullgraph=True, **options)


def has(graphs, name):
    return any(name in str(node.target) for graph in graphs for node in graph.graph.nodes)


@pytest.mark.parametrize(
    ("image", "window", "settings", "is_product"),
    [
        ((2, 3, 8, 13), (4, 3), {"stride": (4, 3)}, True),
        ((2, 3, 8, 8), (2, 2), {"stride": 2, "channels_last": True}, True),
        ((2, 3, 4, 4, 6), (2, 2, 3), {"stride": (2, 2, 3)}, True),
        ((2, 1, 17), (4,), {"stride": 4}, True),
        ((2, 3, 8, 8), (4, 4), {"stride": 2}, False),
        ((2, 3, 8, 8), (4, 4), {"stride": 4, "padding": 1}, False),
        ((2, 3, 8, 8), (2, 2), {"stride": 2, "dilation": 2}, False),
        ((2, 8, 8, 8), (2, 2), {"stride": 2}, False),
    ],
)
def test_patches(target, image, window, settings, is_product, uncompiled, monkeypatch):
    def layer(*inputs):
        return (F.conv1d, F.conv2d, F.conv3d)[len(window) - 1](*inputs, **settings)

    monkeypatch.setattr(vendor, "is_for_gpu", lambda *_: True)
    x, weight, bias = (integers(*shape, bound=1).bfloat16() for shape in (image, (8, image[1], *window), (8,)))
    settings = dict(settings)
    x = x.to(memory_format=torch.channels_last) if settings.pop("channels_last", False) else x
    inputs = [each.to(target.device).requires_grad_() for each in (x, weight, bias)]
    found, expected = ((y := f(*inputs), *torch.autograd.grad(y.sum(), inputs)) for f in (compiled(layer), layer))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[0].stride() == expected[0].stride()
    assert has(uncompiled, "convolution") != is_product


def as_in_transformers(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 6 // heads, length, width).reshape(batch, 6, length, width)


@pytest.mark.parametrize(
    ("repeat", "heads", "queries", "mask_shape", "is_folded"),
    [
        (as_in_transformers, 2, 1, (32, 1, 1, 16), True),
        (as_in_transformers, 1, 1, (1, 16), True),
        (lambda x: x.repeat_interleave(2, dim=1), 3, 1, (32, 6, 1, 16), True),
        (as_in_transformers, 2, 4, (32, 1, 4, 16), False),
        (lambda x: x.repeat(1, 3, 1, 1), 2, 1, (1, 16), False),
        (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2), 2, 1, (1, 16), False),
    ],
)
def test_heads_that_share_keys(target, repeat, heads, queries, mask_shape, is_folded, log, uncompiled):
    def attend(query, cache, mask):
        keys, values = repeat(cache[0]), repeat(cache[1])
        cache.mul_(2)
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=0.3).view(32, 6, -1)

    query, cache, mask = (
        target.normal(*x).to(target.device) for x in ((32, 6, queries, 8), (2, 32, heads, 16, 8), mask_shape)
    )
    found, expected = (f(query, cache.clone(), mask) for f in (compiled(attend), attend))
    assert peers.relative_error(found, expected) < (1e-6 if target.device == "cpu" else 1e-2)
    assert any("each key once" in line for line in log("postlude")) == is_folded
