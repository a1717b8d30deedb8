"""`fuse`, and the callable that it returns."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, overload

from postlude import _core
from postlude._arrays import ObservedError, is_instance
from postlude._call import Call
from postlude._dynamo import LIVE, call_in_graph, hide_from_dynamo, traced_by_dynamo_as
from postlude._errors import ArgumentError
from postlude._exporter import Exporter
from postlude._options import Options
from postlude._report import Report
from postlude._specialisation import Specialisation
from postlude._specialiser import Specialiser
from postlude._staging import NeedsCopiesError, restored, staged
from postlude._text import Text


class Fused:
    """An epilogue, ready to be called on matrices. Make one with `fuse`."""

    def __init__(self, function: Callable[..., Any], options: Options, switches: Mapping[str, Any]) -> None:
        for method in (Fused.__call__, Fused.explain):
            hide_from_dynamo(method)  # here, since PyTorch may be imported after Postlude
        LIVE[id(self)] = self
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._switches = switches
        self._specialiser = Specialiser(function, options, switches)
        self._graph_calls: list[Any] = []  # what compiled graphs need of it, kept here so that it dies with it

    @traced_by_dynamo_as(call_in_graph)
    def __call__(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Returns the epilogue of `a @ b`. `out` is an array, or a tuple with one for each result."""
        try:
            call = Call(a, b, args, kwargs, out, self._specialiser.constant_slots)
            found, words = self._specialiser.find(call)
        except NeedsCopiesError:
            is_observed = False
        except ObservedError:
            is_observed = True
        else:
            return found.run(words, call.outputs) if found.is_direct else found.run_layer(self, call)
        if is_observed:
            from postlude._torch.plain.call import call_plainly

            return call_plainly(self, a, b, args, kwargs, out)
        copies = self._staged(call)
        found, words = self._specialiser.find(copies)
        results = found.run(words, copies.outputs) if found.is_direct else found.run_layer(self, copies)
        originals, written = found.inputs(call), found.inputs(copies)
        return restored(call, results, [(originals[x.position], written[x.position]) for x in found.traced.writes])

    def explain(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Report:
        """Says what the call would do, and runs nothing. With a GPU target it takes host arrays, and needs no GPU."""
        with _unobserved(a):
            call, found, request = self._resolve(Call(a, b, args, kwargs, out, self._specialiser.constant_slots))
            return Report(request.explain(), Exporter(self._function, call, request, found.traced))

    def with_options(self, **options: Any) -> "Fused":
        """Another `Fused`, with some of `fuse`'s options changed."""
        return Fused(self._function, self._options.changed(**options), self._switches)

    def __repr__(self) -> str:
        return f"<postlude.Fused {getattr(self, '__qualname__', self._function)}>"

    def __reduce__(self) -> Any:
        # As a decorator, this has taken its function's name, by which pickle would look for the function.
        name = getattr(self, "__qualname__", "")
        named = getattr(sys.modules.get(self.__module__), name, None)
        if named is self:
            return name
        if isinstance(named, Fused) and named._function is self._function:
            return functools.partial(Fused.with_options, **dataclasses.asdict(self._options)), (named,)
        return Fused, (self._function, self._options, self._switches)

    def _with_switches(self, **switches: Any) -> "Fused":
        """For tests and benchmarks: see `Switches` in src/codegen/target.hpp."""
        return Fused(self._function, self._options, {**self._switches, **switches})

    def _with_function(self, function: Callable[..., Any]) -> "Fused":
        return Fused(function, self._options, self._switches)

    def _request(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> _core.Request:
        return self._resolve(Call(a, b, args, kwargs, out, self._specialiser.constant_slots))[2]

    def _resolve(self, call: Call) -> tuple[Call, Specialisation, _core.Request]:
        try:
            found, words = self._specialiser.find(call)
        except NeedsCopiesError:
            call = self._staged(call)
            found, words = self._specialiser.find(call)
        words = found.in_kernel_order(words, found.constant_words, len(call.outputs))
        request = found.request.with_aliases(found.request.find_aliases(words) if call.outputs else [])
        return call.with_leaves(self._specialiser.constant_slots), found, request

    def _staged(self, call: Call) -> Call:
        return staged(call, self._options.target == "reference", self._specialiser.constant_slots)


def _unobserved(a: Any) -> contextlib.AbstractContextManager[None]:
    if not is_instance(a, "torch", "Tensor"):
        return contextlib.nullcontext()
    from postlude._torch.observers import unobserved

    return unobserved()


@overload
def fuse(
    fn: Callable[..., Any] | str,
    *,
    target: str = ...,
    strict: bool = ...,
    tune: bool = ...,
    precise: bool = ...,
    tf32: bool = ...,
) -> Fused: ...


@overload
def fuse(
    *, target: str = ..., strict: bool = ..., tune: bool = ..., precise: bool = ..., tf32: bool = ...
) -> Callable[[Callable[..., Any]], Fused]: ...


def fuse(
    fn: Callable[..., Any] | str | None = None,
    *,
    target: str = "auto",
    strict: bool = False,
    tune: bool = False,
    precise: bool = False,
    tf32: bool = False,
) -> Fused | Callable[[Callable[..., Any]], Fused]:
    """Compiles `fn`, whose first parameter is `a @ b`, into the product's own kernel. Also a decorator.

    Args:
        fn: A plain PyTorch, NumPy or CuPy function, or text in the epilogue language.
        target: "auto" (from where the arrays live), "cpu", "sm80", "sm90" or "reference".
        strict: Refuse to store an accumulator-sized intermediate.
        tune: Time the candidate schedules, and remember the fastest.
        precise: Keep exp, erf and their kin within 4 ulp for narrow operands too.
        tf32: Let float32 operands use a GPU's tensor cores.
    """
    options = Options(target, strict, tune, precise, tf32)

    def decorate(function: Callable[..., Any] | str) -> Fused:
        if isinstance(function, str):
            return Fused(Text(function), options, {})
        if not callable(function):
            raise ArgumentError(f"fuse takes a function or a string, not {type(function).__name__}")
        return Fused(function, options, {})

    return decorate if fn is None else decorate(fn)


def stats() -> dict[str, int]:
    """Counts for this process: kernels compiled (`compiles`), and found in the disk cache (`disk_hits`)."""
    return dict(_core.stats())
