"""A layer takes a call in the place of the kernels, as autograd and DTensor must, and runs graphs of its own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from postlude._options import Options
from postlude._trace.traced import Traced


class Compiler(Protocol):
    """What a layer needs of the `Fused` that was called."""

    _options: Options

    def _with_function(self, function: Callable[..., Any], **options: Any) -> "Compiler": ...

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any: ...

    def _repeated(self, args: Sequence[Any], out: Sequence[Any]) -> Callable[[list[Any], Sequence[Any]], Any]: ...


class SizedTrace(Protocol):
    """A trace at one call's sizes."""

    symbolic: Traced
    numbers: list[int]  # which give its symbols their values
    shared: dict[Hashable, Any]  # for what a layer makes once and uses at every size

    @property
    def traced(self) -> Traced:
        """With constant sizes. It takes some time to make."""


class Layered(Protocol):
    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results."""

    def saves(self, position: int) -> bool:
        """Whether it may hold an input for a backward pass."""


# Made from a call's trace and its inputs, and then called with those of each call like it.
Layer = Callable[[Compiler, SizedTrace, Sequence[Any]], Layered]
