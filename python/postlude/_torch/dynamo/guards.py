"""What a fused call asks of Dynamo while it traces: guards, and graph breaks."""

from typing import Any

import torch

from postlude._dispatcher import LIVE
from postlude._torch import private
from postlude._torch.dynamo.graph_call import GraphCall
from postlude._torch.dynamo.pending_writes import first_pending_read, has_pending_writes
from postlude._torch.private import GlobalStateSource, GuardBuilder, InstructionTranslator, comptime, install_guard


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def add_call(identity: int) -> int:
    """Returns the number of a new `GraphCall` to the `Fused` of that id, and guards the graph on its being current."""
    number = GraphCall(LIVE[identity]).number

    def is_current() -> bool:
        call = GraphCall.by_number.get(number)
        return call is not None and call.is_current()

    def fused_state(builder: GuardBuilder, _: Any) -> None:
        reason = "the state that a fused function reads has changed"
        builder.add_python_lambda_leaf_guard_to_root(["is_current()"], [reason], {"is_current": is_current})

    install_guard(GlobalStateSource().make_guard(fused_state))
    return number


def keep(number: int, value: Any) -> int:
    """Dynamo traces this. Returns the place of a function or a class among the call's objects."""
    comptime(_keep)
    return _last_place(number)  # type: ignore[no-any-return]


def _keep(frame: Any) -> None:
    variable = private.variable_of(frame.get_local("value"))
    if not variable.is_python_constant():
        frame.graph_break("a function that is passed to a fused call has captured a value of the graph")
    value = variable.as_python_constant()
    # Dynamo tells functions apart by their code alone, which closures share.
    is_guarded = variable.source is not None
    if is_guarded:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    _call_in(frame).keep(value, is_guarded)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_place(number: int) -> int:
    return len(GraphCall.by_number[number].objects()) - 1


def break_for_pending_writes(frame: Any) -> None:
    """Dynamo puts off a write to a Python object until the graph has run, so the operator would read the old value."""
    output = private.output_of(frame)
    if name := first_pending_read(_call_in(frame), output):
        frame.graph_break(f"the compiled code changes {name}, and then calls a fused function that reads it")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Where Dynamo traces `torch.compiler.is_exporting` itself, some versions say yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_written() -> bool:
    return has_pending_writes(InstructionTranslator.current_tx().output)


def _call_in(frame: Any) -> GraphCall:
    return GraphCall.by_number[frame.get_local("number").as_python_constant()]
