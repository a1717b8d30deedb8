"""Calls on arrays that are not where, or how, the kernels can address them. These go through copies."""

from collections.abc import Sequence, Set
from typing import Any

from postlude._arguments import Slot, substituted
from postlude._arrays import find_framework
from postlude._call import Call


class NeedsCopiesError(Exception):
    pass


def staged(call: Call, on_host: bool, constant_slots: Set[Slot]) -> Call:
    framework = call.framework
    gpu = None if on_host else framework.gpu(call.first)

    def copy(_: Slot, value: Any) -> Any:
        if find_framework(value) is not framework or (gpu is not None and call.is_host_scalar(value)):
            return value
        usable = framework.gpu(value) == gpu and framework.is_addressable(value)
        return value if usable else framework.moved(value, gpu)

    args, kwargs, outputs = substituted(0, (call.args, call.kwargs, tuple(call.outputs)), copy)
    return Call(call.parameters, args, kwargs, outputs or None, constant_slots)


def restored(call: Call, results: Any, written: Sequence[tuple[Any, Any]]) -> Any:
    """The staged call's results, where `call` asked for them. `written` pairs arguments with their changed copies."""
    framework, gpu = call.framework, call.framework.gpu(call.first)
    destinations = iter(call.outputs)
    originals = {id(copy): original for original, copy in written}
    for original, copy in written:
        if original is not copy:
            framework.assign(original, copy)

    def restore(_: Slot, result: Any) -> Any:
        if not call.outputs and (result is None or id(result) in originals):
            return originals.get(id(result))
        if not call.outputs:
            return result if gpu is None else framework.moved(result, gpu)
        if (destination := next(destinations)) is not result:
            framework.assign(destination, result)
        return destination

    return substituted(0, results, restore)
