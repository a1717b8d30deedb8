"""`postlude.ops` in each framework's own operations, which serve real arrays and a trace's stand-ins alike."""

from typing import Any

from postlude._imported import is_instance


def call(name: str, *arguments: Any) -> Any:
    """`arguments` are all of the language's parameters for that function, in order."""
    flat = [item for x in arguments for item in (x if isinstance(x, tuple | list) else [x])]
    if any(is_instance(x, "torch", "Tensor") for x in flat):
        from postlude._ops import torch

        return torch.call(name, *arguments)
    if proxies := [x for x in flat if is_instance(x, "torch.fx", "Proxy")]:
        from postlude._torch.plain.proxies import record

        return record(proxies[0].tracer, call, name, *arguments)
    from postlude._ops import numpy

    result = numpy.call(name, *arguments)
    return result.item() if all(isinstance(x, int | float) for x in arguments) else result
