"""How a function takes a call's arguments, and what reports and errors call them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from postlude._arguments import Slot, substituted
from postlude._errors import ArgumentError
from postlude._imported import is_instance

# The keyword under which a module's parameters and buffers join a call. No function can have a parameter of this name.
MEMBERS = "<module>"
SEED = "<seed>"  # likewise, for the seed of its random numbers
_OPERANDS: dict[Slot, str] = {0: "a", 1: "b", (1, "b"): "b", (1, "ends"): "ends"}


class Parameters:
    """An epilogue takes `a @ b` in the place of a call's first two arguments. Any other function takes them all."""

    def __init__(self, function: Callable[..., Any], is_epilogue: bool) -> None:
        self.is_epilogue = is_epilogue
        try:
            self._signature: inspect.Signature | None = inspect.signature(
                function.forward if is_module(function) and not is_epilogue else function  # type: ignore[attr-defined]
            )
        except (TypeError, ValueError):
            self._signature = None
        parameters = self._signature.parameters.values() if self._signature else ()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.accumulator = self._positional[0] if self._positional else "accum"
        owner = getattr(function, "__self__", function)
        self._module: Any = owner if is_module(owner) and not is_epilogue else None
        self.is_method = not is_epilogue and self._positional[:1] == ["self"]
        self.may_have_members = self._module is not None or self.is_method

    def modules(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those whose tensors join a call, each by the prefix of those tensors' names. Dynamo may trace this."""
        found = {} if self._module is None else {"": self._module}

        def note(slot: Slot, value: Any) -> None:
            if is_module(value):
                found["" if self.is_method and slot == 0 else f"{self.name(slot)}."] = value

        for slot, value in () if self.is_epilogue else (*enumerate(args), *without_hidden(kwargs).items()):
            substituted(slot, value, note)
        return found

    def members(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Their present parameters and buffers."""
        return {
            prefix + name: tensor
            for prefix, module in self.modules(args, kwargs).items()
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.is_epilogue and len(args) < 2:
            raise ArgumentError("an epilogue's call starts with two arrays, a and b")
        try:
            if self._signature:
                self._signature.bind(*args[self.is_epilogue :], **without_hidden(kwargs))
        except TypeError as error:
            whose = "the epilogue's" if self.is_epilogue else "the function's"
            first = ", the first being a @ b" if self.is_epilogue else ""
            advice = f"; a call's out= is Postlude's own, so pass {whose} by position" if "'out'" in str(error) else ""
            raise ArgumentError(f"{whose} parameters are {self._signature}{first}: {error}{advice}") from None

    def name(self, slot: Slot) -> str:
        if self.is_epilogue and slot in _OPERANDS:
            return _OPERANDS[slot]
        if isinstance(slot, tuple):
            return str(slot[1]) if slot[0] == MEMBERS else f"{self.name(slot[0])}[{slot[1]!r}]"
        if not isinstance(slot, int):
            return "seed" if slot == SEED else str(slot)
        position = slot - self.is_epilogue
        return (
            self._positional[position]
            if position < len(self._positional)
            else f"argument {position - self.is_epilogue}"
        )


def without_hidden(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != MEMBERS and name != SEED}


def is_module(value: Any) -> bool:
    return is_instance(value, "torch.nn", "Module")
