"""One walk over a call's arguments, for the key that picks its kernels and the arguments that those are run with."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import Any

from postlude._arguments import Attribute, Leaf, Missing, SameArray, Slot, argument_at, items_of
from postlude._arrays import FRAMEWORK_BY_TYPE, find_framework, framework_of
from postlude._constants import constant_key, is_value
from postlude._dtypes import dtype_name
from postlude._errors import ArgumentError, UnsupportedError
from postlude._imported import is_instance
from postlude._limits import MOST_ARGUMENTS, MOST_MATRICES, MOST_NESTING, MOST_RESULTS
from postlude._operands import PerGroup, parts_of
from postlude._parameters import Parameters

_INT64 = range(-(2**63), 2**63)
# The walk stops here, however long the call is. A derived graph may need this many; a trace holds users to the limits.
_LONGEST_WALK = 4 * MOST_ARGUMENTS
# The classes that have turned out to be no array, number, container or value. It takes microseconds to find that out.
_OBJECT_KINDS: set[type] = set()
_MOST_KINDS = 256


class Call:
    """Every call makes one, so the common arguments come first and take few steps. Only a trace needs `leaves`."""

    __slots__ = (
        "args",
        "array_places",
        "constant_slots",
        "first",
        "framework",
        "kernel_args",
        "key",
        "kwargs",
        "leaves",
        "objects",
        "outputs",
        "parameters",
        "values",
    )

    def __init__(
        self,
        parameters: Parameters,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        out: Any,
        constant_slots: Set[Slot],
        leaves: list[Leaf] | None = None,
    ) -> None:
        first: Any = args[0] if args else None  # the array that decides the framework and the device
        framework = FRAMEWORK_BY_TYPE.get(type(first))
        if framework is None or not first.ndim:
            first = _first_array(parameters, args, kwargs)
            framework = framework_of(first)
        if parameters.is_epilogue:
            args = framework.with_operands(args)
        self.parameters, self.framework, self.first = parameters, framework, first
        self.args = args
        self.kwargs = kwargs
        self.outputs: Sequence[Any] = () if out is None else _outputs(out)
        self.constant_slots = constant_slots
        self.leaves = leaves
        self.objects: tuple[Any, ...] = ()  # the arguments that may have state, which a trace's guard checks
        key: list[object] = [len(args), len(self.outputs), framework.context()]
        kernel_args: list[int | float] = []
        array_places: list[int] = []  # in the key
        values: list[Any] = []  # the array or number behind each of the kernels' arguments
        self.key, self.kernel_args, self.array_places, self.values = key, kernel_args, array_places, values
        # Most arrays have the class of the first, and then need no check, and no call of `_add_array`.
        usual, describe = type(first) if leaves is None else None, framework.describe
        if len(args) + len(kwargs) > _LONGEST_WALK:
            raise too_many_arguments()
        for slot, value in enumerate(args):
            if type(value) is usual and value.ndim:
                layout, address = describe(value)
                array_places.append(len(key))
                key.append(layout)
                kernel_args.append(address)
                values.append(value)
            elif slot < 2 and parameters.is_epilogue:
                self._add_operand(slot, value)
            elif type(value) is tuple and len(kernel_args) + len(value) <= _LONGEST_WALK:  # as of a layer's weights
                key.append((tuple, len(value)))
                for place, item in enumerate(value):
                    if type(item) is usual and item.ndim:
                        layout, address = describe(item)
                        array_places.append(len(key))
                        key.append(layout)
                        kernel_args.append(address)
                        values.append(item)
                    else:
                        self._add_item((slot, place), item, 1)
            elif type(value) in FRAMEWORK_BY_TYPE and value.ndim:
                self._add_array(slot, value)
            else:
                self._add(slot, value)
        if kwargs:
            for name, value in kwargs.items():
                key.append(name)
                self._add(name, value)
        for watched in constant_slots:
            if type(watched) is Attribute:
                key.append((watched, constant_key(watched.read(argument_at(watched.slot, args, kwargs)))))
            elif type(watched) is SameArray:
                key.append((watched, watched.holds(args, kwargs)))
        if out is not None:
            for index, output in enumerate(self.outputs):
                self._add_array(f"out[{index}]" if len(self.outputs) > 1 else "out", output)

    def with_leaves(self, constant_slots: Set[Slot]) -> "Call":
        return Call(self.parameters, self.args, self.kwargs, self.outputs or None, constant_slots, [])

    def outline(self) -> tuple[Hashable, list[int]]:
        """The key without the arrays' extents and strides, and then those numbers."""
        key, split = self.key.copy(), self.framework.split_layout
        numbers: list[int] = []
        for place in self.array_places:
            key[place], shape, strides = split(key[place])
            numbers += shape
            numbers += strides
        return tuple(key), numbers

    def is_host_scalar(self, array: Any) -> bool:
        """A 0-d array on the host can join a call on a GPU, as it can an operation there."""
        return _is_scalar_on_host(array) and self.framework.gpu(self.first) is not None

    @property
    def first_name(self) -> str:
        return (
            self.parameters.name(0)
            if self.args and self.first.__class__ is self.args[0].__class__
            else "the first array"
        )

    def _add_operand(self, slot: Slot, operand: Any) -> None:
        matrices, ends = parts_of(operand)
        if len(matrices) > MOST_MATRICES:
            raise UnsupportedError(f"b is past the limit of {MOST_MATRICES} matrices")
        place, is_tuple = (slot, type(operand) is tuple) if ends is None else ((slot, "b"), type(operand.b) is tuple)
        if is_tuple or ends is not None:
            self.key.append((len(matrices), ends is None))
        for index, matrix in enumerate(matrices):
            self._add_array((place, index) if is_tuple else place, matrix)
        if ends is not None:
            self._add_array((slot, "ends"), ends)

    def _add_array(self, slot: Slot, array: Any) -> None:
        framework = self.framework
        if FRAMEWORK_BY_TYPE.get(type(array)) is not framework and find_framework(array) is not framework:
            name = self.parameters.name(slot)
            kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
            advice = "; pass several matrices as a tuple" if name == "b" and isinstance(array, list) else ""
            raise ArgumentError(
                f"{self.first_name} is a {framework.name} array, so {name} must be one too, and it is a {kind}{advice}"
            )
        layout, address = framework.describe(array)
        self.array_places.append(len(self.key))
        self.key.append(layout)
        self.kernel_args.append(address)
        self.values.append(array)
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
                self._add_array(slot, value.to(self.first.device))
            else:
                framework.check(value, self.parameters.name(slot), False)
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
                self._add_item((slot, place), item, depth + 1)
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

    def _add_item(self, slot: Slot, item: Any, depth: int) -> None:
        if len(self.kernel_args) > _LONGEST_WALK:
            raise too_many_arguments()
        self._add(slot, item, depth)

    def _add_number(self, slot: Slot, value: Any, number: int | float, dtype: str | None) -> None:
        if slot in self.constant_slots:
            self.key.append((dtype, type(value), constant_key(number)))
            return
        self.key.append((dtype, type(number)))
        self.kernel_args.append(number)
        self.values.append(value)
        if self.leaves is not None:
            self.leaves.append(Leaf(slot, value, False, dtype))


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if find_framework(value) is not None:
        yield value
    elif depth <= MOST_NESTING:
        for _, item in items_of(value) or ():
            yield from arrays_in(item, depth + 1)


def _is_scalar_on_host(array: Any) -> bool:
    return not array.ndim and framework_of(array).gpu(array) is None


def _first_array(parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if parameters.is_epilogue and args:
        return args[0]
    scalar = None  # which may be the only array, or may join others on a GPU
    for array in arrays_in((tuple(args), dict(kwargs))):
        if not _is_scalar_on_host(array):
            return array
        scalar = array if scalar is None else scalar
    if scalar is None:
        parameters.check(args, kwargs)
        raise ArgumentError("a call needs at least one PyTorch, NumPy or CuPy array")
    return scalar


def too_many_arguments(has_members: bool = False) -> UnsupportedError:
    members = ", counting each of its module's parameters and buffers; compile the layers one by one" * has_members
    return UnsupportedError(f"the function is past the limit of {MOST_ARGUMENTS} arguments{members}")


def _outputs(out: Any) -> Sequence[Any]:
    if not isinstance(out, tuple | list):
        return (out,)
    if not out:
        raise ArgumentError("out is empty; it needs an array for each result")
    if len(out) > _LONGEST_WALK:
        raise UnsupportedError(f"out has {len(out)} arrays, past the limit of {MOST_RESULTS} results")
    return out
