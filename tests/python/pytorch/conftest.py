import pytest
import torch
from functorch.compile import make_boxed_func


@pytest.fixture
def uncompiled(monkeypatch):
    """The graphs that Inductor would be left with. They are run as they are, which saves it many seconds."""
    graphs = []
    monkeypatch.setattr(
        "postlude._torch.inductor.compile_fx_inner",
        lambda graph, *_, **__: graphs.append(graph) or make_boxed_func(graph),
    )
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield graphs


@pytest.fixture
def on_any_gpu(request, monkeypatch):
    """The back end would leave every product to the vendor on a GPU other than Hopper."""
    if {"target", "gpu"} & set(request.fixturenames):
        monkeypatch.setattr("postlude._torch.inductor.vendor.can_match", lambda _: True)
