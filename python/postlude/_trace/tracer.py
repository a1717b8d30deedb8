"""What tracing needs from each framework, and what it offers them."""

import abc
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from postlude._core import Value
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, UnsupportedError
from postlude._trace.views import View

_ALTERNATIVES = {
    **dict.fromkeys(
        ("sort", "argsort", "partition", "argpartition"), "use postlude.ops.topk, or sort outside the function"
    ),
    "multinomial": "to draw one index from each row of p, write (p / torch.empty_like(p).exponential_()).argmax(-1)",
    "_is_all_true": "torch.distributions calls it to check its arguments, so pass validate_args=False",
}


def captured_array() -> UnsupportedError:
    return UnsupportedError(
        "the function uses a tensor that it captured; pass that tensor as an argument, "
        "or give jit a module that has it as a parameter or buffer"
    )


def escaped_stand_in() -> UnsupportedError:
    return UnsupportedError(
        "a traced tensor cannot enter a fused call. Inside a compiled function, call the plain function "
        "(a Fused's __wrapped__); and return a tensor instead of keeping it for later"
    )


def needs_data(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs a tensor's values, which do not exist until the kernel runs; use where")


def what_to_write(refused: str) -> str:
    """The end of the message that refuses a function, if there is a usual way round it."""
    return f"; {_ALTERNATIVES[refused]}" if refused in _ALTERNATIVES else ""


def mixed_frameworks(user: str, owner: str) -> UnsupportedError:
    return UnsupportedError(
        f"frameworks are mixed: {user} cannot take the {owner} arrays of this call; "
        f"use the functions of {owner} or of postlude.ops"
    )


def dtype_in_function(dtype: Any) -> str:
    """A dtype that the function asks for, which is no fault of the call's if it is refused."""
    try:
        return dtype_name(dtype)
    except ArgumentError as error:
        raise UnsupportedError(str(error)) from None


class Tracer(abc.ABC):
    """One run of a function. `embed` turns an array that the function itself made into a value."""

    default_float = "float64"

    def __init__(self, like: Any, embed: Callable[[Any], Value]) -> None:
        self.like = like
        self.embed = embed
        # Why the graph cannot show what the gradients should be, and of which values. None stands for all.
        self.obstacles: dict[str, list[Value | None]] = {}
        # The function finds a module's own tensors in the module, so each is swapped for its stand-in as it is used.
        self.members: list[tuple[Any, Any]] = []

    def stand_in_for(self, array: Any) -> Any:
        return next((stand_in for member, stand_in in self.members if member is array), array)

    def member_for(self, array: Any) -> Any:
        return next((member for member, stand_in in self.members if stand_in is array), array)

    @abc.abstractmethod
    def wrap(self, value: Value | View) -> Any:
        """A stand-in for an array."""

    def needs_gradient(self, value: Value) -> None:  # noqa: B027
        """Marks an input, before the function runs."""

    @abc.abstractmethod
    def unwrap(self, result: Any) -> Value | None:
        """None if `result` is not an array."""

    @abc.abstractmethod
    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def protecting(self, modules: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Keeps the run from harming the call's modules, which are given by the prefixes of their members' names."""
        return contextlib.nullcontext()

    def check_temporaries(self) -> None:  # noqa: B027
        """Once the function has returned, refuses any embedded array that turns out to be captured."""
