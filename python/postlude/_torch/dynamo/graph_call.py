"""One call to a `Fused` in one compiled graph: what it keeps alive, and when the graph is out of date."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from postlude._arguments import Missing
from postlude._call import Call
from postlude._dispatcher import Dispatcher
from postlude._errors import UnsupportedError
from postlude._specialisation import Specialisation
from postlude._torch import private
from postlude._torch.autocast import autocast_dtype
from postlude._torch.autograd.gradients import Gradients
from postlude._torch.dynamo.graph_constants import decoded
from postlude._torch.fake_calls import find_trace
from postlude._torch.meta_tensors import MetaTensor, hidden_from_tracers

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Modes:
    """The settings that compiled code may change around a call, and that the compiled graph then no longer sets."""

    device: str
    autocast: torch.dtype | None
    is_grad_enabled: bool

    @classmethod
    def now(cls, device: str) -> "Modes":
        return cls(device, autocast_dtype(device), torch.is_grad_enabled())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        # An operator runs with autograd's dispatch keys off, and the tracer needs them. Entering the mode resets them.
        with torch.inference_mode(torch.is_inference_mode_enabled()), torch.set_grad_enabled(self.is_grad_enabled):
            if autocast_dtype(self.device) == self.autocast:
                yield
            else:
                with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
                    yield


@dataclasses.dataclass
class _Example:
    """The call as it was compiled."""

    meta_tensors: Any  # (args, kwargs), encoded
    modes: Modes
    wanted: tuple[bool, ...]  # whether each tensor needs a gradient
    found: Specialisation
    outline: Any
    state: Hashable = dataclasses.field(default_factory=object)  # what the function had captured at the last check


class GraphCall:
    """The `Fused` owns it, and a graph knows only its number. Dynamo drops a graph when the `Fused` dies.

    The state that the function reads may change under a graph. The operator then runs the new trace with no
    recompiling, so long as the graph was compiled for such results. Otherwise `is_current` fails the graph's guard.
    """

    by_number: ClassVar["weakref.WeakValueDictionary[int, GraphCall]"] = weakref.WeakValueDictionary()

    def __init__(self, fused: Dispatcher, recipe: str = "") -> None:
        self.fused = fused
        self.recipe = recipe  # of a function that the back end has cut out
        self.number = next(_numbers)
        self.sites: list[Any] = []  # only so that they live
        self.is_frozen = False  # set where the graph cannot follow a change, so that any change must fail the guard
        self.takes_objects = False  # whose state is not part of the specialiser's `captured()`
        self._objects: list[Callable[[], Any]] = []
        self._example: _Example | None = None
        # The layers of a model share a `Fused`, and so one derivation of its gradients.
        self._gradients: weakref.WeakKeyDictionary[Specialisation, dict[tuple[bool, ...], Gradients]] = (
            fused._graph_calls[0]._gradients if fused._graph_calls else weakref.WeakKeyDictionary()
        )
        fused._graph_calls.append(self)
        self.by_number[self.number] = self

    def keep(self, value: Any, is_guarded: bool) -> int:
        """Returns its place. Dynamo drops a graph when an object that it guards dies, so that one is held weakly."""
        self.takes_objects |= value is not Missing
        self._objects.append(weakref.ref(value) if is_guarded else lambda: value)
        return len(self._objects) - 1

    def objects(self) -> list[Any]:
        return [reference() for reference in self._objects]

    def decoded(self, arguments: Any) -> Any:
        def object_at(place: int) -> Any:
            if (value := self._objects[place]()) is None:
                raise UnsupportedError("a compiled graph has outlived a function that it passes to a fused call")
            return value

        return decoded(arguments, object_at)

    def gradients(self, found: Specialisation, inputs: Sequence[Any], of_tensors: Sequence[bool]) -> Gradients:
        """`of_tensors` says which of the tensors among the trace's `inputs` need a gradient."""
        flags = iter(of_tensors)
        wanted = tuple(isinstance(x, torch.Tensor | MetaTensor) and next(flags) for x in inputs)
        known = self._gradients.setdefault(found, {})
        if wanted not in known:
            known[wanted] = Gradients(self.fused, found, wanted)
        return known[wanted]

    def set_example(self, meta_tensors: Any, modes: Modes, wanted: tuple[bool, ...]) -> None:
        found, call = find_trace(self.fused, self.decoded(meta_tensors))
        self._example = _Example(meta_tensors, modes, wanted, found, self._outline(found, call, wanted))

    def example_arguments(self) -> Any:
        return self._example and self.decoded(self._example.meta_tensors)

    def is_current(self) -> bool:
        example, captured = self._example, self.fused._specialiser.captured
        if example is None or (not self.takes_objects and captured() == example.state):
            return True
        try:
            # Dynamo turns torch functions off while it checks guards, and the tracer needs them.
            with private.EnableTorchFunction(), example.modes.restored():
                found, call = find_trace(self.fused, self.example_arguments())
                if found is not example.found and (
                    self.is_frozen or self._outline(found, call, example.wanted) != example.outline
                ):
                    return False
        except Exception:  # compiling again raises it where the user can see it
            return False
        example.found, example.state = found, captured()
        return True

    def _outline(self, found: Specialisation, call: Call, wanted: Sequence[bool]) -> Any:
        """All that a graph takes from a trace."""
        traced, differentiable, read = found.traced, [], []
        if any(wanted):
            with hidden_from_tracers():
                inputs = found.inputs(call)
                gradients = self.gradients(found, inputs, wanted)
            differentiable = gradients.differentiable
            read = [gradients.needs(at) for at, x in enumerate(inputs) if isinstance(x, MetaTensor)]
        count = len(traced.graph.results)
        results = traced.graph.results, repr(traced.pack(range(count)))
        return results, traced.writes, traced.lacks_seed, differentiable[:count], read
