"""`fuse`, and the callable that it returns."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from postlude import _core
from postlude._arguments import Call, Parameters, Slot, slots_of, substituted
from postlude._arrays import Framework, find_framework, framework_of
from postlude._captures import Captures
from postlude._errors import ArgumentError, UnsupportedError
from postlude._report import Report
from postlude._specialisation import Specialisation
from postlude._tracing.number import NeedsConstants
from postlude._tracing.trace import trace

_MEMOISED_SIGNATURES = 1024


@dataclasses.dataclass(frozen=True)
class _Options:
    target: str = "auto"
    strict: bool = False
    tune: bool = False
    precise: bool = False
    tf32: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or self.target not in _core.Target.__members__:
            raise ArgumentError(f"target must be one of {', '.join(_core.Target.__members__)}, not {self.target!r}")
        for name in ("strict", "tune", "precise", "tf32"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def for_core(self) -> _core.Options:
        return _core.Options(_core.Target[self.target], self.strict, self.tune, self.precise, self.tf32)


class _NeedsCopiesError(Exception):
    """Some array is not where, or how, the kernels can address it."""


class Fused:
    """An epilogue, ready to be called on matrices. Make one with `fuse`."""

    def __init__(self, function: Callable[..., Any], options: _Options, switches: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._switches = switches
        self._parameters = Parameters(function)
        self._captures = Captures(function)
        self._constant_slots: frozenset[Slot] = frozenset()
        self._memo: dict[Hashable, Specialisation] = {}
        self._tracing = threading.RLock()

    def __call__(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Returns the epilogue of `a @ b`. `out` is an array, or a tuple with one for each result."""
        framework = framework_of(a)
        a, b = framework.operands(a, b)
        outputs = () if out is None else _outputs(out)
        call = self._walk(framework, a, b, args, kwargs, outputs, False)
        found = self._memo.get(tuple(call.key))
        if found is None:
            try:
                found, call = self._specialise(framework, a, b, args, kwargs, outputs)
            except _NeedsCopiesError:
                return self._call_on_copies(framework, a, b, args, kwargs, outputs)
        return found.pack(found.run(call.words, outputs))

    def explain(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Report:
        """Says what the call would do, and runs nothing. With a GPU target it takes host arrays, and needs no GPU."""
        return Report(self._request(a, b, *args, out=out, **kwargs).explain())

    def with_options(self, **options: Any) -> "Fused":
        """Another `Fused`, with some of `fuse`'s options changed."""
        known = [field.name for field in dataclasses.fields(_Options)]
        if unknown := options.keys() - known:
            raise ArgumentError(f"there is no option {', '.join(sorted(unknown))}; there are {', '.join(known)}")
        return Fused(self._function, dataclasses.replace(self._options, **options), self._switches)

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
        """For tests and benchmarks: see `Switches` in src/plan/target.hpp."""
        return Fused(self._function, self._options, {**self._switches, **switches})

    def _request(self, a: Any, b: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> _core.Request:
        framework = framework_of(a)
        a, b = framework.operands(a, b)
        outputs = () if out is None else _outputs(out)
        try:
            found, call = self._specialise(framework, a, b, args, kwargs, outputs)
        except _NeedsCopiesError:
            (a, b, *copied), copied_kwargs, copied_outputs = self._copies(framework, (a, b, *args), kwargs, outputs)
            return self._request(a, b, *copied, out=copied_outputs or None, **copied_kwargs)
        found.complete(call.words, len(outputs))
        return found.request.with_aliases(found.request.find_aliases(call.words) if outputs else [])

    def _walk(
        self,
        framework: Framework,
        a: Any,
        b: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Any],
        keeps_leaves: bool,
    ) -> Call:
        call = Call(framework, self._constant_slots, a, keeps_leaves)
        call.add_array("a", a)
        if type(b) is tuple:
            raise UnsupportedError("b as a tuple is not built yet; concatenate the matrices along N")
        call.add_array("b", b)
        for slot, value in enumerate(args):
            call.add(slot, value)
        for name, value in kwargs.items():
            call.key.append(name)
            call.add(name, value)
        call.key.append((len(args), len(outputs), framework.context(), self._captures.key()))
        for index, output in enumerate(outputs):
            call.add_array(f"out[{index}]" if len(outputs) > 1 else "out", output)
        return call

    def _specialise(
        self,
        framework: Framework,
        a: Any,
        b: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Any],
    ) -> tuple[Specialisation, Call]:
        self._parameters.check(args, kwargs)
        with self._tracing:
            self._captures = Captures(self._function)  # a helper function may have been rebound
            while True:
                call = self._walk(framework, a, b, args, kwargs, outputs, True)
                key = tuple(call.key)
                try:
                    found = self._memo.get(key) or self._trace(call, args, kwargs, len(outputs))
                    break
                except NeedsConstants as needed:
                    self._constant_slots |= needed.slots
            if len(self._memo) >= _MEMOISED_SIGNATURES:
                del self._memo[next(iter(self._memo))]
            self._memo[key] = found
        return found, call

    def _trace(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], output_count: int) -> Specialisation:
        framework, leaves = call.framework, call.leaves or []
        inputs, outputs = leaves[: len(leaves) - output_count], leaves[len(leaves) - output_count :]
        a = leaves[0].value
        gpu = framework.gpu(a)
        arrays = [(self._parameters.name(leaf.slot), leaf) for leaf in leaves if leaf.is_array]
        for name, leaf in arrays:
            framework.check(leaf.value, name, any(leaf is output for output in outputs))
            if framework.gpu(leaf.value) != gpu:
                raise ArgumentError(f"a is on {a.device} and {name} is on {leaf.value.device}; move them to one device")
        interpreted = self._options.target == "reference" and gpu is not None
        if interpreted or not all(framework.is_addressable(leaf.value) for _, leaf in arrays):
            raise _NeedsCopiesError

        captured = any(find_framework(value) for value in self._captures.values())
        traced = trace(self._function, framework, self._parameters, inputs, args, kwargs, captured)
        request = _core.Request(
            traced.graph,
            self._parameters.accumulator,
            traced.buffers,
            [framework.buffer(str(leaf.slot), leaf.value) for leaf in outputs],
            gpu,
            self._options.for_core(),
            _core.Switches(**self._switches),
        )
        return Specialisation(framework, a, traced, request, output_count > 0)

    def _copies(
        self, framework: Framework, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Any]
    ) -> tuple[list[Any], dict[str, Any], tuple[Any, ...]]:
        gpu = None if self._options.target == "reference" else framework.gpu(args[0])

        def copy(_: Slot, value: Any) -> Any:
            if find_framework(value) is not framework or (
                not value.shape and framework.gpu(value) is None and gpu is not None
            ):
                return value
            usable = framework.gpu(value) == gpu and framework.is_addressable(value)
            return value if usable else framework.moved(value, gpu)

        copies = {slot: substituted(slot, value, copy) for slot, value in slots_of(args, kwargs)}
        return (
            [copies[i] for i in range(len(args))],
            {k: copies[k] for k in kwargs},
            substituted(0, tuple(outputs), copy),
        )

    def _call_on_copies(
        self,
        framework: Framework,
        a: Any,
        b: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Any],
    ) -> Any:
        copied, copied_kwargs, copied_outputs = self._copies(framework, (a, b, *args), kwargs, outputs)
        results = self(*copied, out=copied_outputs or None, **copied_kwargs)
        destinations = iter(outputs)

        def restore(_: Slot, result: Any) -> Any:
            if not outputs:
                return result if framework.gpu(a) is None else framework.moved(result, framework.gpu(a))
            if (destination := next(destinations)) is not result:
                framework.assign(destination, result)
            return destination

        return substituted(0, tuple(results) if isinstance(results, tuple) else results, restore)


def _outputs(out: Any) -> Sequence[Any]:
    if not isinstance(out, tuple | list):
        return (out,)
    if not out:
        raise ArgumentError("out is empty; it needs an array for each result")
    return out


@overload
def fuse(
    fn: Callable[..., Any],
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
    fn: Callable[..., Any] | None = None,
    *,
    target: str = "auto",
    strict: bool = False,
    tune: bool = False,
    precise: bool = False,
    tf32: bool = False,
) -> Fused | Callable[[Callable[..., Any]], Fused]:
    """Compiles `fn`, whose first parameter is `a @ b`, into the product's own kernel. Also a decorator.

    Args:
        fn: A plain PyTorch, NumPy or CuPy function.
        target: "auto" (from where the arrays live), "cpu", "sm80", "sm90" or "reference".
        strict: Refuse to store an accumulator-sized intermediate.
        tune: Time the candidate schedules, and remember the fastest.
        precise: Keep exp, erf and their kin within 4 ulp for narrow operands too.
        tf32: Let float32 operands use a GPU's tensor cores.
    """
    options = _Options(target, strict, tune, precise, tf32)

    def decorate(function: Callable[..., Any]) -> Fused:
        if isinstance(function, str):
            raise UnsupportedError("the epilogue language is not built yet; pass a function")
        if not callable(function):
            raise ArgumentError(f"fuse takes a function, not {type(function).__name__}")
        return Fused(function, options, {})

    return decorate if fn is None else decorate(fn)


def stats() -> dict[str, int]:
    """Counts for this process: kernels compiled (`compiles`), and found in the disk cache (`disk_hits`)."""
    return dict(_core.stats())
