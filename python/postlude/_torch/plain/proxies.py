"""torch.fx.symbolic_trace knows no dtype or shape, so a step that needs those is recorded whole, as one node."""

from collections.abc import Callable
from typing import Any

from torch.fx import Proxy
from torch.fx.proxy import TracerBase


def record(tracer: TracerBase, function: Callable[..., Any], *arguments: Any) -> Proxy:
    proxy: Proxy = tracer.create_proxy("call_function", function, arguments, {})
    proxy.node.meta["is_wrapped"] = True  # as by torch.fx.wrap. Loading a saved module traces it again
    return proxy
