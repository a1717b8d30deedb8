"""`jit` and `fuse`, and the callable that they return."""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, overload

from postlude import _core
from postlude._call import Call
from postlude._dispatcher import Dispatcher
from postlude._dynamo import call_in_graph, hide_from_dynamo, traced_by_dynamo_as
from postlude._errors import ArgumentError, ObservedError
from postlude._exporter import Exporter
from postlude._options import Options
from postlude._parameters import SEED, is_module
from postlude._report import Report
from postlude._staging import NeedsCopiesError, restored
from postlude._text import Text


class Fused(Dispatcher):
    """A compiled function, ready to be called on arrays. Make one with `jit` or `fuse`."""

    def __init__(
        self, function: Callable[..., Any], is_epilogue: bool, options: Options, switches: Mapping[str, Any]
    ) -> None:
        for method in (Fused.__call__, Fused.explain):
            hide_from_dynamo(method)  # here, since PyTorch may be imported after Postlude
        functools.update_wrapper(self, function, updated=())
        if isinstance(function, types.MethodType) and hasattr(function, "__code__"):
            self.__code__ = function.__code__  # which torch.export reads, after `module.forward = jit(module.forward)`
        super().__init__(function, is_epilogue, options, switches)

    @traced_by_dynamo_as(call_in_graph)
    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Takes the function's arguments, or for an epilogue, `a` and `b` in the place of its first.

        `out` is an array, or a tuple with one for each result.
        """
        parameters = self._parameters
        if parameters.may_have_members:
            kwargs = self._with_members(args, kwargs)
        try:
            call = Call(parameters, args, kwargs, out, self._specialiser.constant_slots)
            if call.objects and not parameters.may_have_members and any(map(is_module, call.objects)):
                call = self._specialiser.call(args, self._with_members(args, kwargs), out)
            found, kernel_args = self._specialiser.find(call)
        except NeedsCopiesError:
            is_observed = False
        except ObservedError:
            is_observed = True
        else:
            if found.is_direct:
                return found.run(kernel_args, call.outputs)
            return self._call_with_seed(call, out) if found.symbolic.lacks_seed else found.run_layer(self, call)
        if is_observed:
            from postlude._torch.plain.call import call_observed

            return call_observed(self, args, kwargs, out, _call_text)
        copies = self._staged(call)
        found, kernel_args = self._specialiser.find(copies)
        if found.symbolic.lacks_seed:
            return self._call_with_seed(call, out)
        results = found.run(kernel_args, copies.outputs) if found.is_direct else found.run_layer(self, copies)
        originals, written = found.inputs(call), found.inputs(copies)
        return restored(call, results, [(originals[x.position], written[x.position]) for x in found.symbolic.writes])

    def _call_with_seed(self, call: Call, out: Any) -> Any:
        """From here on the seed is an argument like any other, which autograd saves and a CUDA graph reads."""
        return self(*call.args, out=out, **call.kwargs, **{SEED: call.framework.draw_seed(call.first)})

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Report:
        """Says what the call would do, and runs nothing. It takes PyTorch's meta tensors too.

        With a GPU target it takes host arrays, and needs no GPU.
        """
        arguments = args, self._with_members(args, kwargs), out
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                from postlude._torch.meta_tensors import without_meta_device
                from postlude._torch.observers import unobserved

                stack.enter_context(unobserved())
                arguments = without_meta_device(arguments, self._options.target)
            call, found, request = self._resolve(self._specialiser.call(*arguments))
            reason = found.why_writes_are_copied(call)
            copied = [f"stored: all of {write.name}: {reason}\n" for write in found.symbolic.writes if reason]
            return Report(request.explain(), "".join(copied), Exporter(self._function, call, request, found.symbolic))

    def with_options(self, **options: Any) -> "Fused":
        """Another `Fused`, with some of its options changed."""
        return Fused(self._function, self._parameters.is_epilogue, self._options.changed(**options), self._switches)

    def __set_name__(self, owner: type, name: str) -> None:
        """Leaves a true function in the place of a decorated method, since PyTorch's tracers expect one."""
        if not self._parameters.is_method:
            return

        @functools.wraps(self._function)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        method.explain = self.explain  # type: ignore[attr-defined]
        setattr(owner, name, method)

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
        return Fused, (self._function, self._parameters.is_epilogue, self._options, self._switches)


def _call_text(recipe: Hashable, args: Any, kwargs: Any, out: Any) -> Any:
    """What a module from `torch.fx.symbolic_trace` calls, as it can hold no object."""
    return _fused_from(recipe)(*args, out=out, **kwargs)


@functools.lru_cache(maxsize=256)
def _fused_from(recipe: Any) -> Fused:
    (text, file, first_line, is_epilogue), examples, options = recipe
    function = Text(text, file, first_line, is_epilogue, examples and dict(examples))
    return Fused(function, is_epilogue, Options(*options), {})


def _compiled(fn: Any, is_epilogue: bool, options: Options) -> Fused | Callable[[Callable[..., Any]], Fused]:
    def decorate(function: Callable[..., Any] | str) -> Fused:
        if isinstance(function, str):
            return Fused(
                Text(function, "<epilogue>" if is_epilogue else "<function>", 1, is_epilogue), is_epilogue, options, {}
            )
        if not callable(function):
            name = "fuse" if is_epilogue else "jit"
            raise ArgumentError(f"{name} takes a function or a string, not {type(function).__name__}")
        return Fused(function, is_epilogue, options, {})

    return decorate if fn is None else decorate(fn)


@overload
def jit(
    fn: Callable[..., Any] | str,
    *,
    target: str = ...,
    strict: bool = ...,
    tune: bool = ...,
    precise: bool = ...,
    tf32: bool = ...,
) -> Fused: ...


@overload
def jit(
    *, target: str = ..., strict: bool = ..., tune: bool = ..., precise: bool = ..., tf32: bool = ...
) -> Callable[[Callable[..., Any]], Fused]: ...


def jit(
    fn: Callable[..., Any] | str | None = None,
    *,
    target: str = "auto",
    strict: bool = False,
    tune: bool = False,
    precise: bool = False,
    tf32: bool = False,
) -> Fused | Callable[[Callable[..., Any]], Fused]:
    """Compiles `fn`, with the code around each of its matrix products in that product's kernel. Also a decorator.

    Args:
        fn: A plain PyTorch, NumPy or CuPy function, a PyTorch module or its method, or text.
        target: "auto" (from where the arrays live), "cpu", "sm80", "sm90" or "reference".
        strict: Refuse to store an accumulator-sized intermediate.
        tune: Time the candidate schedules, and remember the fastest.
        precise: Keep exp, erf and their kin within 4 ulp for narrow operands too.
        tf32: Let float32 operands use a GPU's tensor cores.
    """
    return _compiled(fn, False, Options(target, strict, tune, precise, tf32))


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
    """As `jit`, for an epilogue: `fn` takes `a @ b` in the place of a call's first two arguments.

    In text, the name `accum` stands for that product.
    """
    return _compiled(fn, True, Options(target, strict, tune, precise, tf32))


def stats() -> dict[str, int]:
    """Counts for this process: kernels compiled (`compiles`), and found in the disk cache (`disk_hits`)."""
    return dict(_core.stats())
