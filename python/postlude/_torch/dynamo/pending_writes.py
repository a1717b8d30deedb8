"""Whether a fused function reads something that the code being compiled has just written.

It may have if the function can reach the object, and runs code that names the attribute or variable.
"""

import functools
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from postlude._imported import is_instance
from postlude._torch import private
from postlude._torch.dynamo.graph_call import GraphCall
from postlude._torch.fake_calls import find_trace
from postlude._torch.private import AttributeMutationExisting, FakeTensor, NewGlobalVariable, ValueMutationExisting

_CONTAINERS = (dict, list, tuple, set, frozenset)


def has_pending_writes(output: Any) -> bool:
    """`output` is Dynamo's record of the frame so far."""
    return bool(_written_objects(output) or _written_arrays(output))


def first_pending_read(call: GraphCall, output: Any) -> str | None:
    if not has_pending_writes(output) or (arguments := call.example_arguments()) is None:
        return None
    codes = _code_run_by(call, arguments)
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    reached = _reachable([call.fused._function, arguments], names, codes)
    if not _written_arrays(output).isdisjoint(map(_address, reached.values())):
        return "an array"
    for value, variable in _written_objects(output):
        attributes = output.side_effects.store_attr_mutations.get(variable, ())
        if isinstance(variable, NewGlobalVariable) or id(value) in reached:
            if isinstance(value, types.CellType):
                return "a closure variable"
            if read := names.intersection(attributes):
                return str(min(read))
            if not attributes:
                return f"a {type(value).__name__}"
    return None


def _written_objects(output: Any) -> list[tuple[Any, Any]]:
    """Each with Dynamo's variable for it."""
    return [
        (value, variable)
        for value in output.side_effects.keepalive
        if (variable := output.side_effects.id_to_variable.get(id(value))) is not None
        and isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
        and output.side_effects.is_modified(variable)
    ]


def _written_arrays(output: Any) -> set[int]:
    """Their addresses. An array is an input of the graph, and a write to one is put off too."""
    return {
        address
        for node in output.root_tracer.graph.find_nodes(op="placeholder")
        if isinstance(fake := node.meta.get("example_value"), FakeTensor)
        and not fake.is_inference()
        and private.version_of(fake)
        if (address := _address(node.meta["grapharg"].example))
    }


def _address(value: Any) -> int | None:
    if is_instance(value, "numpy", "ndarray"):
        return int(value.ctypes.data)
    return value.data_ptr() if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _code_run_by(call: GraphCall, arguments: Any) -> set[types.CodeType]:
    """The user's own code, and that of PyTorch's modules, which read their attributes."""
    codes: set[types.CodeType] = set()

    def note(frame: types.FrameType, event: str, _: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        is_library = module.partition(".")[0] in ("torch", "postlude", *sys.stdlib_module_names)
        if event == "call" and (not is_library or module.startswith("torch.nn.modules.")):
            codes.add(frame.f_code)

    fresh, profiler = call.fused._with_switches(), sys.getprofile()  # a new `Fused` has to run the function
    sys.setprofile(note)
    try:
        find_trace(fresh, arguments)
    finally:
        sys.setprofile(profiler)
    return codes


def _reachable(roots: Sequence[Any], names: set[str], codes: set[types.CodeType]) -> dict[int, Any]:
    reached: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(value := pending.pop()) not in reached:
            reached[id(value)] = value
            pending += _parts(value, names, codes)
    return reached


def _parts(value: Any, names: set[str], codes: set[types.CodeType]) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
        if value.__code__ in codes:
            yield from (value.__globals__.get(name) for name in names)
            yield sys.modules.get(value.__module__)  # Dynamo records some writes to globals as writes to the module
    elif isinstance(value, types.CellType):
        yield from [value.cell_contents] if value != types.CellType() else []
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, _CONTAINERS):
        yield from value.values() if isinstance(value, dict) else value
    if isinstance(value, torch.nn.Module):
        yield from (child for name, child in private.children_of(value).items() if name in names)
    if not isinstance(value, torch.Tensor) and type(value) not in (*_CONTAINERS, str, int, float):
        yield type(value)
        yield from (inspect.getattr_static(value, name, None) for name in (*names, "__call__", "__func__"))
