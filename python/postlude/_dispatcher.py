"""A function with its options and its traces: all that a `Fused` is, but for the ways of calling it."""

import abc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from postlude import _core
from postlude._call import Call
from postlude._options import Options
from postlude._parameters import MEMBERS, SEED, Parameters
from postlude._specialisation import Specialisation
from postlude._specialiser import Specialiser
from postlude._staging import NeedsCopiesError, staged

_Self = TypeVar("_Self", bound="Dispatcher")

LIVE: "weakref.WeakValueDictionary[int, Dispatcher]" = weakref.WeakValueDictionary()  # by the id in a compiled graph


class Dispatcher(abc.ABC):
    def __init__(
        self, function: Callable[..., Any], is_epilogue: bool, options: Options, switches: Mapping[str, Any]
    ) -> None:
        LIVE[id(self)] = self
        self._function = function
        self._options = options
        self._switches = switches
        self._parameters = Parameters(function, is_epilogue)
        self._specialiser = Specialiser(function, self._parameters, options, switches)
        self._graph_calls: list[Any] = []  # what compiled graphs need of it, kept here so that it dies with it

    @abc.abstractmethod
    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any: ...

    def _with_switches(self: _Self, **switches: Any) -> _Self:
        """For tests and benchmarks: see `Switches` in src/codegen/target.hpp."""
        return type(self)(self._function, self._parameters.is_epilogue, self._options, {**self._switches, **switches})

    def _with_function(self: _Self, function: Callable[..., Any], **options: Any) -> _Self:
        return type(self)(function, False, self._options.changed(**options), self._switches)

    def _with_members(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Dynamo may trace this. A compiled graph's call has its own tensors for the members already."""
        members = MEMBERS not in kwargs and self._parameters.members(args, kwargs)
        return {**kwargs, MEMBERS: members} if members else kwargs

    def _repeated(self, args: Sequence[Any], out: Sequence[Any]) -> Callable[[list[Any], Sequence[Any]], Any]:
        """For a derived graph: what runs calls just like this one, from their kernels' arguments and their `out`."""
        found, kernel_args = self._specialiser.find(self._specialiser.call(args, {}, out))
        assert found.is_direct
        return found.repeated(kernel_args, len(out))

    def _request(self, /, *args: Any, out: Any = None, **kwargs: Any) -> _core.Request:
        return self._resolve(self._specialiser.call(args, self._with_members(args, kwargs), out))[2]

    def _resolve(self, call: Call) -> tuple[Call, Specialisation, _core.Request]:
        try:
            found, kernel_args = self._specialiser.find(call)
        except NeedsCopiesError:
            call = self._staged(call)
            found, kernel_args = self._specialiser.find(call)
        if found.symbolic.lacks_seed:
            kwargs = {**call.kwargs, SEED: call.framework.blank_seed(call.first)}
            return self._resolve(self._specialiser.call(call.args, kwargs, call.outputs or None))
        call = call.with_leaves(self._specialiser.constant_slots)
        return call, found, found.request(call, kernel_args)

    def _staged(self, call: Call) -> Call:
        return staged(call, self._options.target == "reference", self._specialiser.constant_slots)
