"""What a call needs from a framework."""

import abc
import re
import types
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from postlude import _core
from postlude._dtypes import dtype_name
from postlude._forks import wait_for_imports_at_forks
from postlude._layers import Layer
from postlude._trace.tracer import Tracer

wait_for_imports_at_forks()  # each framework is imported by the first call on its arrays

ALIGNMENT_MASK = 15  # alignment beyond 16 bytes makes no difference to a kernel
SEEDS = 2**62  # how many there are to draw from

_MAKES_OR_SHOWS = re.compile(
    r"__(new|init|init_subclass|array_finalize|del|repr|str|format|hash|copy|deepcopy|reduce|reduce_ex|getstate"
    r"|setstate|module|doc|dict|slots|annotations|annotate|array_priority|firstlineno|static_attributes)__"
)
_NATIVE = (types.BuiltinFunctionType, types.GetSetDescriptorType)  # such as a `__torch_function__` that is switched off


def overrides(kind: type, *bases: type) -> set[str]:
    """The operations of the first of `bases` that a subclass has redefined, other than by deriving from the others."""
    own = [vars(base) for base in kind.__mro__ if not any(issubclass(known, base) for known in bases)]
    return {
        name
        for table in own
        for name, entry in table.items()
        if hasattr(bases[0], name) and not _MAKES_OR_SHOWS.fullmatch(name) and not isinstance(entry, _NATIVE)
    }


class Allocator(Protocol):
    def __call__(self, *, size: Sequence[int]) -> Any:
        """An uninitialised dense array. The shape has a keyword, without which torch.empty is slow to parse it."""


class Framework(abc.ABC):
    name: str
    keeps_scalar_dtypes = True  # whether a NumPy scalar promotes by its dtype, or as a Python number
    shows_captures = False  # whether a trace sees what an array was made from

    @abc.abstractmethod
    def describe(self, array: Any) -> tuple[Hashable, int]:
        """All that a plan may depend on, and the address. Every call does this to every array."""

    @abc.abstractmethod
    def split_layout(self, layout: Any) -> tuple[Hashable, Sequence[int], Sequence[int]]:
        """A description as the part that no new size changes, the extents, and the strides in elements."""

    @abc.abstractmethod
    def strides(self, array: Any) -> Sequence[int]:
        """In elements."""

    @abc.abstractmethod
    def gpu(self, array: Any) -> int | None:
        """The index of the array's GPU, or None on the host."""

    @abc.abstractmethod
    def allocator(self, dtype: str, like: Any) -> Allocator:
        """For the device of `like`, which it does not keep."""

    @abc.abstractmethod
    def tracer(self) -> type[Tracer]: ...

    @abc.abstractmethod
    def moved(self, array: Any, gpu: int | None) -> Any:
        """A dense copy on a device, in this framework if it has arrays there and else in NumPy."""

    @abc.abstractmethod
    def check_type(self, kind: type) -> None:
        """Refuses a subclass whose memory is not simply its elements."""

    @abc.abstractmethod
    def check(self, array: Any, name: str, written: bool) -> None:
        """Refuses an array for something that its description says."""

    @abc.abstractmethod
    def draw_seed(self, like: Any) -> Any:
        """A 0-d int64 array on the device of `like`, from the default generator there, which this advances."""

    def blank_seed(self, like: Any) -> Any:
        """The same with no value, for a call that is only planned."""
        return self.allocator("int64", like)(size=())

    def workspace_allocator(self, like: Any) -> Allocator:
        """For one call's bytes of workspace. It may give None, to let the library allocate them."""
        return self.allocator("uint8", like)

    def needs_gradient(self, array: Any) -> bool:
        return False

    def layer(self, arrays: Sequence[Any]) -> Layer | None:
        """What must take a call on these arrays in the place of the kernels, if anything."""
        return None

    def address(self, array: Any) -> int:
        return self.describe(array)[1]

    def is_addressable(self, array: Any) -> bool:
        """Whether a pointer and strides in elements say everything. If not, the call goes through a copy."""
        return True

    def stream(self, gpu: int) -> int:
        return 0

    def context(self) -> Hashable:
        """Global state that changes what a function computes."""
        return None

    def with_operands(self, args: Sequence[Any]) -> Sequence[Any]:
        """An epilogue's arguments, with `a` and `b` as matmul would take them."""
        return args

    def assign(self, destination: Any, source: Any, is_recorded: bool = True) -> None:
        """`is_recorded` is for autograd."""
        destination[...] = source

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tells the framework that a kernel has changed an array."""

    def mark_read(self, array: Any) -> None:  # noqa: B027
        """Tells the framework that work on the current stream reads an array of ours, which we may drop at any time."""

    def buffer(self, name: str, array: Any) -> _core.Buffer:
        return _core.Buffer(name, self.address(array), dtype_name(array.dtype), array.shape, self.strides(array))
