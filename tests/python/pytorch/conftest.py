import pytest
from functorch.compile import make_boxed_func


@pytest.fixture
def uncompiled(monkeypatch):
    """The graphs that Inductor would be left with. They are run as they are, which saves it many seconds."""
    graphs = []
    monkeypatch.setattr(
        "postlude._torch.inductor.compile_fx_inner",
        lambda graph, *_, **__: graphs.append(graph) or make_boxed_func(graph),
    )
    return graphs
