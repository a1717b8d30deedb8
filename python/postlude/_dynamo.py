"""Keeps torch.compile out of a fused call, which it would otherwise try to trace, tracer and all."""

import sys
from collections.abc import Callable
from typing import Any


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """What torch.compiler.disable does, less the second that it takes to import Dynamo and its cost in each call."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # it and its callees
        function._torchdynamo_disable = True  # type: ignore[attr-defined]
