"""What torch.compile does on meeting a fused call. None of it imports Dynamo, or costs an ordinary call anything."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def call_in_graph(self: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    from postlude._torch.dynamo import compiled_call

    return compiled_call.call_in_graph(self, args, kwargs, out)


def traced_by_dynamo_as(substitute: Callable[..., Any]) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        function._torchdynamo_inline = substitute  # type: ignore[attr-defined]
        return function

    return decorate


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Where the call does run, as after a graph break, Dynamo would try to compile it, tracer and all."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # it and its callees
