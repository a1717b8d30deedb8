"""One walk over a call's arguments, for the key that picks its kernels and the words that they are run with."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from postlude._arguments import Attribute, Leaf, Missing, SameArray, Slot, argument_at, items_of
from postlude._arrays import FRAMEWORK_BY_TYPE, find_framework, framework_of, is_instance
from postlude._arrays.framework import dtype_name
from postlude._constants import constant_key, is_value
from postlude._errors import ArgumentError, UnsupportedError
from postlude._limits import MOST_ARGUMENTS, MOST_MATRICES, MOST_NESTING, MOST_RESULTS
from postlude._operands import Grouped, PerGroup, parts_of

_INT64 = range(-(2**63), 2**63)
# The walk stops here, however long the call is. A trace then holds the arguments alone to their limit.
_MOST_WORDS = 2 + MOST_MATRICES + MOST_ARGUMENTS
# The classes that have turned out to be no array, number, container or value. It takes microseconds to find that out.
_OBJECT_KINDS: set[type] = set()
_MOST_KINDS = 256


class Call:
    """Every call makes one, so the common arguments come first and take few steps. Only a trace needs `leaves`."""

    __slots__ = (
        "a",
        "args",
        "b",
        "constant_slots",
        "framework",
        "key",
        "kwargs",
        "leaves",
        "objects",
        "outputs",
        "words",
    )

    def __init__(
        self,
        a: Any,
        b: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        out: Any,
        constant_slots: Set[Slot],
        leaves: list[Leaf] | None = None,
    ) -> None:
        framework = self.framework = FRAMEWORK_BY_TYPE.get(type(a)) or framework_of(a)
        self.a, self.b = a, b = framework.operands(a, b)
        self.args = args
        self.kwargs = kwargs
        self.outputs: Sequence[Any] = () if out is None else _outputs(out)
        self.constant_slots = constant_slots
        self.leaves = leaves
        self.objects: tuple[Any, ...] = ()  # the arguments that may have state, which a trace's guard checks
        context = framework.context()
        layout, address = framework.describe(a)
        key: list[object] = [len(args), len(self.outputs), context, layout]
        words: list[int | float] = [address]
        self.key, self.words = key, words
        if leaves is not None:
            leaves.append(Leaf("a", a, True))
        # Most arrays have the class of `a`, and then need no check, and no call of `_add_array`.
        usual, describe = type(a) if leaves is None else None, framework.describe
        if type(b) is usual:
            layout, address = describe(b)
            key.append(layout)
            words.append(address)
        elif type(b) is tuple or type(b) is Grouped:
            self._add_parts(b)
        else:
            self._add_array("b", b)
        for slot, value in enumerate(args):
            if len(words) > _MOST_WORDS:
                raise _too_many_arguments()
            if type(value) is usual and value.ndim:
                layout, address = describe(value)
                key.append(layout)
                words.append(address)
            elif type(value) in FRAMEWORK_BY_TYPE and value.ndim:
                self._add_array(slot, value)
            else:
                self._add(slot, value)
        if kwargs:
            for name, value in kwargs.items():
                if len(words) > _MOST_WORDS:
                    raise _too_many_arguments()
                self.key.append(name)
                self._add(name, value)
        for watched in constant_slots:
            if type(watched) is Attribute:
                self.key.append((watched, constant_key(watched.read(argument_at(watched.slot, args, kwargs)))))
            elif type(watched) is SameArray:
                self.key.append((watched, watched.holds(args, kwargs)))
        if out is not None:
            for index, output in enumerate(self.outputs):
                self._add_array(f"out[{index}]" if len(self.outputs) > 1 else "out", output)

    def with_leaves(self, constant_slots: Set[Slot]) -> "Call":
        return Call(self.a, self.b, self.args, self.kwargs, self.outputs or None, constant_slots, [])

    def is_host_scalar(self, array: Any) -> bool:
        """A 0-d array on the host can join a call on a GPU, as it can an operation there."""
        return not array.ndim and framework_of(array).gpu(array) is None and self.framework.gpu(self.a) is not None

    def _add_parts(self, b: Any) -> None:
        matrices, ends = parts_of(b)
        if len(matrices) > MOST_MATRICES:
            raise UnsupportedError(f"b is past the limit of {MOST_MATRICES} matrices")
        self.key.append((len(matrices), ends is None))
        for index, matrix in enumerate(matrices):
            self._add_array(f"b[{index}]" if len(matrices) > 1 else "b", matrix)
        if ends is not None:
            self._add_array("ends", ends)

    def _add_array(self, slot: Slot, array: Any) -> None:
        framework = self.framework
        if FRAMEWORK_BY_TYPE.get(type(array)) is not framework and find_framework(array) is not framework:
            name = slot if isinstance(slot, str) else f"argument {slot}"
            kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
            advice = "; pass several matrices as a tuple" if slot == "b" and isinstance(array, list) else ""
            raise ArgumentError(f"a is a {framework.name} array, so {name} must be one too, and it is a {kind}{advice}")
        layout, address = framework.describe(array)
        self.key.append(layout)
        self.words.append(address)
        if self.leaves is not None:
            self.leaves.append(Leaf(slot, array, True))

    def _add(self, slot: Slot, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind is float or (kind is int and value in _INT64):
            self._add_number(slot, value, value, None)
        elif kind in _OBJECT_KINDS:
            self.key.append(kind)
            self.objects += (value,)
        elif kind is bool or kind is str or value is None:
            self.key.append((kind, value))
        elif (framework := FRAMEWORK_BY_TYPE.get(kind) or find_framework(value)) is not None:
            if value.ndim or not self.is_host_scalar(value):
                self._add_array(slot, value)
            elif framework.needs_gradient(value):
                self._add_array(slot, value.to(self.a.device))
            else:
                framework.check(value, f"argument {slot}", False)
                self._add_number(slot, value, value.item(), dtype_name(value.dtype))
        elif kind is PerGroup:
            self.key.append(kind)
            self._add_array(slot, value.values)
        elif (items := items_of(value)) is not None:
            if depth == MOST_NESTING:
                raise UnsupportedError(f"an argument is past the limit of nesting {MOST_NESTING}")
            self.key.append((kind, constant_key(tuple(value)) if kind is dict else len(value)))
            if kind is dict:
                self.objects += tuple(place for place in value if type(place) is not str and not is_value(place))
            for place, item in items:
                if len(self.words) > _MOST_WORDS:
                    raise _too_many_arguments()
                self._add((slot, place), item, depth + 1)
        elif is_instance(value, "numpy", "generic") and value.dtype.kind not in "bSU":
            dtype = dtype_name(value.dtype)
            self._add_number(slot, value, value.item(), dtype if self.framework.keeps_scalar_dtypes else None)
        elif kind is Missing:
            self.key.append((kind, value.dtype, value.default.hex()))
        elif is_value(value):
            self.key.append(constant_key(value))
        else:
            if len(_OBJECT_KINDS) == _MOST_KINDS:
                _OBJECT_KINDS.clear()
            if kind is not slice:  # which is a value or not by what it holds
                _OBJECT_KINDS.add(kind)
            self.key.append(kind)
            self.objects += (value,)

    def _add_number(self, slot: Slot, value: Any, number: int | float, dtype: str | None) -> None:
        if slot in self.constant_slots:
            self.key.append((dtype, type(value), constant_key(number)))
            return
        self.key.append((dtype, type(number)))
        self.words.append(number)
        if self.leaves is not None:
            self.leaves.append(Leaf(slot, value, False, dtype))


def _too_many_arguments() -> UnsupportedError:
    return UnsupportedError(f"the epilogue is past the limit of {MOST_ARGUMENTS} arguments")


def _outputs(out: Any) -> Sequence[Any]:
    if not isinstance(out, tuple | list):
        return (out,)
    if not out:
        raise ArgumentError("out is empty; it needs an array for each result")
    if len(out) > MOST_RESULTS:
        raise UnsupportedError(f"out has {len(out)} arrays, past the limit of {MOST_RESULTS} results")
    return out
