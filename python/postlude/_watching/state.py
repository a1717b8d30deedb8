"""The objects that a function has reached, and the guard on what it has read from them.

A read that is seen whole, such as `config.scale` or `table["scale"]`, guards that one value. An object that goes where
it cannot be followed, such as into C code, *escapes*. From then on all of its items are guarded, and so is each
attribute whose name the function uses on an object that is not known. A guard may thus check more than was read.

Objects are guarded by their type and by what was read from them, and not by identity. A guard therefore keeps none of
them alive, and holds for a new object that is like the old one.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import hashlib
import keyword
import operator
import os
import re
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from postlude._constants import constant_key, is_value
from postlude._imported import is_instance
from postlude._watching import kinds
from postlude._watching.guard import ABSENT, Guard, GuardWriter

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_SEQUENCES = (list, tuple, collections.deque)
_COLLECTIONS: tuple[type, ...] = (
    *_MAPPINGS,
    *_SEQUENCES,
    set,
    frozenset,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_TRANSPARENT = (object, type, types.ModuleType, types.SimpleNamespace, types.GenericAlias, types.UnionType)
# The attributes that hold all the state of some types that are written in C.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.CellType: ("cell_contents",),
    slice: ("start", "stop", "step"),
}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # where `torch.nn.Module.__getattr__` looks
_CACHE = type(functools.cache(len))


@dataclasses.dataclass(eq=False, slots=True)
class Ref:
    """An object, and its name in the guard. It has none if it is immutable, or was made during the trace."""

    value: Any
    name: str | None = None
    getter_of: "Ref | None" = None  # this is the `get` method of that mapping or context variable


UNKNOWN = Ref(object())


class State:
    def __init__(self, objects: Sequence[Any], reads_tensors: bool) -> None:
        """`reads_tensors` says whether the function can get at the elements of a PyTorch tensor that it captured."""
        self.unwatchable: Any = ABSENT  # the first thing of that kind that the function used
        self.holds_arrays = False
        self.functions: dict[int, list[Ref]] = {}  # by the id of their code, and of any code inside that
        self._writer = GuardWriter(objects)
        self._reads_tensors = reads_tensors
        self._refs: dict[int, Ref] = {}  # by the id of the object
        self._reads: dict[str, Ref] = {}  # by expression
        self._dict_names: dict[Ref, str] = {}
        self._escaped: set[Ref] = set()
        self._escaping: list[Ref] = []
        self._open: dict[Ref, None] = {}  # the escaped objects that have attributes
        self._names = {"__call__": None}  # an ordered set, so that a guard's text is the same each time
        self._uses_any_name = False
        self._missing: dict[tuple[Ref, str], None] = {}  # the attributes that were looked for and not found
        self._afterwards: list[str] = []  # expressions to which a tracer would give another answer

    def known(self, value: Any) -> Ref:
        """For what a variable holds."""
        return self._refs.get(id(value)) or (self.root(value) if kinds.is_permanent(value) else Ref(value))

    def has_attributes(self, value: Any) -> bool:
        """Whether it is an instance that existed before the trace, and is no array."""
        return self._refs.get(id(value)) in self._open and not kinds.is_permanent(value) and not kinds.is_array(value)

    def root(self, value: Any) -> Ref:
        """For an object that the guard may keep."""
        name = self._writer.constant(value)
        ref = self._refs.get(id(value)) or self._add(value, name)
        if ref.name != name:  # it was reached by a read first
            self._writer.require(f"{ref.name} is {name}")
        return ref

    def read(self, expression: str) -> Ref:
        """Guards what `expression` gives. UNKNOWN if the function has changed that since it first read it."""
        value = self._writer.evaluate(expression)
        if kinds.is_stand_in(value):  # put there for this run alone, as `torch.func.functional_call` does
            return Ref(value)
        if (ref := self._reads.get(expression)) is None:
            ref = self._reads[expression] = self._guard(expression, value)
            if self._writer.evaluate(expression) is not value:  # the function gets another, such as a view or a slice
                self.escape(ref)
        elif not _is_same(ref.value, value):
            self.escape(ref)
            return UNKNOWN
        return ref

    def attribute(self, owner: Ref, name: str, skips_hook: bool = False) -> Ref:
        """Runs none of the user's code: a property or a `__getattribute__` gives UNKNOWN, and is watched as it runs."""
        if owner.name is None:
            if not kinds.is_array(owner.value):
                self.use_names([name])
            return UNKNOWN
        kind = type(owner.value)
        if name == "get" and (kind in (*_MAPPINGS, contextvars.ContextVar) or owner.value is os.environ):
            return Ref(UNKNOWN.value, getter_of=owner)
        if kind in _COLLECTIONS:
            self.escape(owner)
            return UNKNOWN
        if kinds.is_array(owner.value):
            if is_instance(owner.value, "numpy", "ndarray") and name in ("shape", "dtype", "ndim", "size"):
                return self.read(f"{owner.name}.{name}")
        elif isinstance(owner.value, types.ModuleType) and kinds.is_library(kinds.module_of(owner.value)):
            getattr(owner.value, name, None)  # `numpy.random` is imported at its first use
        if (found := self._look_up(owner, name, skips_hook)) is None:
            self.use_names([name])
            found = UNKNOWN
        if found is UNKNOWN:
            self.escape(owner)
        return found

    def item(self, owner: Ref, key: Ref) -> Ref | None:
        """Holds ABSENT for a key that is missing. None if one item cannot be read without running other code."""
        value, kind = owner.value, type(owner.value)
        if owner.name is None or not is_value(key.value):
            return None
        index = self._writer.constant(key.value, True)
        if value is os.environ and type(key.value) is str:
            self.read(f"{owner.name}._data.get({os.fsencode(key.value)!r})")  # ten times as fast as its own `get`
            return Ref(value.get(key.value, ABSENT))
        if kind in _MAPPINGS and type(key.value) is not slice:
            text = repr(key.value) if type(key.value) is str else index
            return self.read(f"{owner.name}[{text}]" if key.value in value else f"{owner.name}.get({text}, ABSENT)")
        is_sequence = any(getattr(kind, "__getitem__", None) is base.__getitem__ for base in _SEQUENCES)
        if is_sequence or is_instance(value, "numpy", "ndarray"):
            try:
                return self.read(f"{owner.name}[{index}]")
            except (IndexError, TypeError, ValueError):
                return None
        return None

    def context_value(self, owner: Ref) -> Ref:
        """What a context variable holds."""
        return self.read(f"{self._writer.constant(_current)}({owner.name})")

    def measure(self, function: str, owner: Ref) -> None:
        """Guards the `len` or the `bool` of an object, and no more if it is a plain collection."""
        if owner.name is None or type(owner.value) not in _COLLECTIONS:
            self.escape(owner)
        elif function == "len":
            self._writer.require_unchanged(f"len({owner.name})")
        else:
            self._writer.require(owner.name if owner.value else f"not {owner.name}")

    def compare_identities(self, left: Ref, right: Ref) -> None:
        if left.name is not None and right.name is not None:
            self._writer.require_unchanged(f"{left.name} is {right.name}")

    def setting(self, function: Ref) -> None:
        self._afterwards.append(f"{function.name}()")

    def use_names(self, names: Iterable[str]) -> None:
        """Says that the function reads these attributes of objects that are not known."""
        for name in names:
            if name not in self._names:
                self._names[name] = None
                for owner in [*self._open]:
                    self._look_up_loosely(owner, name)

    def use_any_name(self, owner: Ref) -> None:
        """Says that the function reads attributes of `owner` whose names are not known."""
        if owner.name is not None:
            self.escape(owner)
            self._look_up_all(owner)
        elif not self._uses_any_name:
            self._uses_any_name = True
            for escaped in [*self._open]:
                self._look_up_all(escaped)

    def escape(self, *refs: Ref | None) -> None:
        is_nested = bool(self._escaping)  # a list of work, since a chain of objects may be longer than the stack
        for ref in refs:
            ref = ref and (ref.getter_of or ref)
            if ref and ref.name is not None and ref not in self._escaped:
                self._escaped.add(ref)
                self._escaping.append(ref)
        if not is_nested:
            try:
                for ref in self._escaping:
                    self._read_whole(ref)
            finally:
                self._escaping.clear()

    def finish(self) -> Guard:
        writer = self._writer
        for expression in dict.fromkeys(self._afterwards):
            with contextlib.suppress(Exception):  # then the function did not get an answer either
                if is_value(writer.evaluate(expression)):
                    writer.require_unchanged(expression)
        # A name that was missing must stay so. If the function has added it, the guard fails at once.
        for owner, name in self._missing:
            for key in [key for key, table in self._own_tables(owner).items() if name in table]:
                writer.require(f"{name!r} not in {key}")
        for owner in [*self._open]:
            namespaces = self._namespaces(owner)
            absent = frozenset(self._names).difference(*namespaces.values(), *map(vars, type(owner.value).__mro__))
            for key, table in namespaces.items() if absent else ():
                is_disjoint = f"{key}.keys().isdisjoint({writer.constant(absent, True)})"
                writer.require(is_disjoint if table else f"not {key} or {is_disjoint}")
        # Objects that were distinct must stay so, as the function may have compared their identities.
        alike = collections.defaultdict(list)
        for ref in self._refs.values():
            kind = type(ref.value)
            if not kinds.is_permanent(ref.value) and kind not in (*_COLLECTIONS, *_PARTS, types.BuiltinFunctionType):
                alike[id(ref.value.__code__ if kind is types.FunctionType else kind)].append(f"id({ref.name})")
        for ids in alike.values():
            if len(ids) > 1:
                writer.require(f"len({{{', '.join(ids)}}}) == {len(ids)}")
        return writer.finish()

    def _guard(self, expression: str, value: Any) -> Ref:
        writer = self._writer
        if value is ABSENT or is_value(value):
            writer.require_value(expression, value)
            return Ref(value)
        if id(value) in self._refs or kinds.is_permanent(value):
            ref = self.known(value)
            writer.require(f"{expression} is {ref.name}")
            return ref
        name = writer.variable(expression, value)
        if type(value) is types.FunctionType:
            writer.require(f"{name}.__globals__ is {writer.constant(value.__globals__)}")
        else:
            writer.require(f"type({name}) is {writer.constant(type(value))}")
        if kinds.bound_object(value) is not None:
            writer.require_unchanged(f"{name}.__name__")
        return self._add(value, name)

    def _add(self, value: Any, name: str) -> Ref:
        ref = self._refs[id(value)] = Ref(value, name)
        if type(value) is types.FunctionType and not kinds.is_permanent(value):
            self._writer.require(f"{name}.__code__ is {self._writer.constant(value.__code__)}")
            for code in nested_code(value.__code__):
                self.functions.setdefault(id(code), []).append(ref)
        return ref

    def _look_up(self, owner: Ref, name: str, skips_hook: bool = False) -> Ref | None:
        """Follows Python's rules for an attribute. None if there is none, though `__getattr__` may yet supply one."""
        value, kind = owner.value, type(owner.value)
        is_class = isinstance(value, type)
        inherited = _class_attribute(kind, name)
        own = _class_attribute(value, name) if is_class else _instance_dict(value).get(name, ABSENT)
        if inherited is ABSENT and (own is ABSENT or is_instance(value, "torch.nn", "Module")):
            tables = self._own_tables(owner)
            if tables and not any(name in table for table in tables.values()):
                self._missing[owner, name] = None
            return next((self.read(f"{key}[{name!r}]") for key, table in tables.items() if name in table), None)
        if kinds.is_array(value) and own is ABSENT:
            return UNKNOWN
        if _runs_code(inherited) and (own is ABSENT or hasattr(type(inherited), "__set__")):
            self._require_inherited(owner, name)
            self.escape(owner, self._class_entry(kind, name))
            return UNKNOWN
        if is_class and _runs_code(own):
            self.escape(self._class_entry(value, name))
            return UNKNOWN
        if type(inherited) is types.FunctionType and own is ABSENT and not is_class:
            self._require_inherited(owner, name)  # which is quicker to check than a bound method
            self.escape(owner, self.read(self._stored_as(self.root(kind), name)))
            found = Ref(types.MethodType(inherited, value))
        else:
            found = self.read(self._stored_as(owner, name))
        if found.value is ABSENT or (_is_hooked(kind) and not skips_hook):
            self.escape(found)
            return UNKNOWN
        return found

    def _stored_as(self, owner: Ref, name: str) -> str:
        """The quickest expression that gives what `_stored` does."""
        if _stored(owner.value, name) is ABSENT:  # an empty slot
            return f"{self._writer.constant(_stored)}({owner.name}, {name!r})"
        if _is_hooked(type(owner.value)):
            getter = kinds.native_base(type(owner.value)).__getattribute__
            return f"{self._writer.constant(getter)}({owner.name}, {name!r})"
        is_plain = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        return f"{owner.name}.{name}" if is_plain else f"getattr({owner.name}, {name!r})"

    def _require_inherited(self, owner: Ref, name: str) -> None:
        """An instance's own attribute would hide its class's, as the value of a `cached_property` does."""
        for key, table in [*self._own_tables(owner).items()][:1]:
            self._writer.require(f"{name!r} {'in' if name in table else 'not in'} {key}")

    def _class_entry(self, kind: type, name: str) -> Ref:
        return self.read(f"{self._writer.constant(_class_attribute)}({self.root(kind).name}, {name!r})")

    def _look_up_loosely(self, owner: Ref, name: str) -> None:
        """Leaves out what C code computes, and a class's or a module's `__dict__`, as those can lead anywhere."""
        entry = _class_attribute(type(owner.value), name)
        if name in ("__dict__", "__class__"):
            self.escape(None if kinds.is_permanent(owner.value) else self._look_up(owner, name))
        elif type(entry) not in (types.GetSetDescriptorType, types.WrapperDescriptorType):
            self.escape(self._look_up(owner, name))

    def _look_up_all(self, owner: Ref) -> None:
        for expression, namespace in self._namespaces(owner).items():
            self._writer.require_unchanged(f"(*{expression},)")
            for name in [*namespace]:
                if type(name) is str and not name.startswith("__"):
                    found = self._look_up(owner, name)
                    # Following a module's imports would lead to every object in the process.
                    if found and not (isinstance(owner.value, types.ModuleType) and kinds.is_permanent(found.value)):
                        self.escape(found)

    def _own_tables(self, owner: Ref) -> dict[str, Mapping[str, Any]]:
        """The tables that hold an instance's own attributes, each under its name in the guard."""
        if (own := _instance_dict(owner.value)) is _NO_DICT:
            return {}
        if owner not in self._dict_names:
            self._dict_names[owner] = self._writer.variable(self._stored_as(owner, "__dict__"), own)
        name = self._dict_names[owner]
        tables = _MODULE_TABLES if is_instance(owner.value, "torch.nn", "Module") else ()
        return {name: own} | {f"{name}[{table!r}]": own[table] for table in tables if table in own}

    def _namespaces(self, owner: Ref) -> dict[str, Mapping[str, Any]]:
        """Its own tables and those of its classes, other than a library's."""
        value = owner.value
        if isinstance(value, types.ModuleType) and kinds.is_library(kinds.module_of(value)):
            return {}
        found = self._own_tables(owner)
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            if kinds.native_base(base) is not base and not kinds.is_library(kinds.module_of(base)):
                found[f"{self.root(base).name}.__dict__"] = vars(base)
        return found

    def _open_to(self, owner: Ref) -> None:
        if owner not in self._open:
            self._open[owner] = None
            for name in [*self._names]:
                self._look_up_loosely(owner, name)
            if self._uses_any_name:
                self._look_up_all(owner)

    def _read_whole(self, ref: Ref) -> None:
        value, kind = ref.value, type(ref.value)
        base = kinds.native_base(kind)
        if kinds.is_inert(value):
            if "__wrapped__" in _instance_dict(value):  # as in a `Fused`
                self.escape(self._look_up(ref, "__wrapped__"))
        elif kinds.is_volatile(value, self._reads_tensors):
            self.refuse(value)
        elif kind is types.FunctionType:
            self._read_function(ref)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            if any(value is reflective for reflective in (getattr, hasattr, setattr, delattr, vars, dir)):
                self.use_any_name(UNKNOWN)
            elif kinds.bound_object(value) is not None:
                self.escape(self.read(f"{ref.name}.__self__"))
        elif value is os.environ:
            self._writer.require_unchanged(f"dict({ref.name}._data)")
        else:
            self._read_contents(ref, base)
            if kind is not base or base in _TRANSPARENT or kinds.is_array(value) or base.__name__ == "_local":
                self._open_to(ref)

    def _read_function(self, ref: Ref) -> None:
        """A function's variables are read as its lines run. A library's do not, so this finds what it may wrap."""
        function, module = ref.value, kinds.module_of(ref.value)
        if kinds.is_library(module) or kinds.is_ignored(module):
            for index, cell in enumerate(function.__closure__ or ()):
                if cell != types.CellType() and not kinds.is_permanent(cell.cell_contents):
                    found = self.cell(ref, index)
                    self.escape(found if callable(found.value) else None)
        elif vars(function):
            self._open_to(ref)

    def read_defaults(self, function: Ref) -> None:
        self.escape(self.read(f"{function.name}.__defaults__") if function.value.__defaults__ else None)
        self.escape(self.read(f"{function.name}.__kwdefaults__") if function.value.__kwdefaults__ else None)

    def cell(self, function: Ref, index: int) -> Ref:
        if function.value.__closure__[index] == types.CellType():
            return self.read(f"{function.name}.__closure__[{index}] == {self._writer.constant(_EMPTY_CELL)}")
        return self.read(f"{function.name}.__closure__[{index}].cell_contents")

    def _read_contents(self, ref: Ref, base: type) -> None:
        """Reads the state that is not in attributes."""
        value, name, writer = ref.value, ref.name, self._writer
        if base in _COLLECTIONS:
            native = writer.constant(base)
            if base is collections.defaultdict:
                self.escape(self.read(f"{name}.default_factory"))
            if not base.__len__(value):  # type: ignore[attr-defined]
                writer.require(f"not {name}" if type(value) is base else f"not {native}.__len__({name})")
                return
            for view in ("keys", "values") if base in _MAPPINGS else ("__iter__",):
                self._read_items(f"(*{native}.{view}({name}),)")
        elif base in _PARTS:
            self.escape(*(self.read(f"getattr({name}, {part!r}, ABSENT)") for part in _PARTS[base]))
        elif kinds.is_array(value):
            self._read_array(ref)
        elif base is contextvars.ContextVar:
            self.escape(self.context_value(ref))
        elif base is weakref.ref:
            self.escape(self.read(f"{name}()"))
        elif base is _CACHE:
            self._read_items(f"{writer.constant(_cached)}({name})")
        elif base in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            writer.require_unchanged(f"repr({name})")
            self.use_names(re.findall(r"\w+", repr(value)))
        elif base in (int, float, complex, str, bytes):
            writer.require_unchanged(f"{writer.constant(base)}.__repr__({name})")
        elif _is_buffer(value):
            writer.require_unchanged(f"{writer.constant(_digest)}(memoryview({name}).tobytes())")
        elif base not in _TRANSPARENT and base.__name__ != "_local":
            if callable(value) or kinds.is_library(kinds.module_of(value)) or hasattr(base, "__get__"):
                writer.require(f"{name} is {writer.constant(value)}")
            else:
                self.refuse(value)

    def _read_items(self, expression: str) -> None:
        items = self._writer.evaluate(expression)
        if all(map(is_value, items)):
            # The items are usually the very same objects, which is quick to tell.
            writer = self._writer
            old, is_ = writer.constant(items, True), writer.constant(operator.is_)
            same = f"all(map({is_}, x, {old})) or key_of(x) == key_of({old})"
            writer.require(f"len(x := {expression}) == {len(items)} and ({same})")
            return
        name = self._writer.variable(expression, items)
        self._writer.require(f"len({name}) == {len(items)}")
        self.escape(*(self.read(f"{name}[{index}]") for index in range(len(items))))

    def _read_array(self, ref: Ref) -> None:
        name, digest = ref.name, self._writer.constant(_digest)
        if not is_instance(ref.value, "torch", "Tensor"):
            self.holds_arrays = True
            self._writer.require_unchanged(f"{name}.dtype, {name}.shape, {name}.strides, {digest}({name}.tobytes())")
            if ref.value.dtype.hasobject:
                self._read_items(f"(*{name}.flat,)")
            return
        self._afterwards.append(f"({name}.shape, {name}.dtype, {name}.device, {name}.requires_grad)")
        self._afterwards.append(f"{name}.stride()")
        if self._reads_tensors:
            self.holds_arrays = True
            self._writer.require_unchanged(f"{digest}(repr({name}.tolist()).encode())")

    def refuse(self, value: Any) -> None:
        if self.unwatchable is ABSENT:
            self.unwatchable = value


_NO_DICT: Mapping[str, Any] = {}
_EMPTY_CELL = types.CellType()


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _is_hooked(kind: type) -> bool:
    return type(_class_attribute(kind, "__getattribute__")) is types.FunctionType


def _class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def _stored(value: Any, name: str) -> Any:
    """An attribute, without a class's own `__getattribute__` or `__getattr__`."""
    try:
        base: Any = kinds.native_base(type(value))
        return base.__getattribute__(value, name)
    except AttributeError:
        return ABSENT


def _instance_dict(value: Any) -> Mapping[str, Any]:
    found = _stored(value, "__dict__")
    return found if isinstance(found, dict) else _NO_DICT


def _runs_code(entry: Any) -> bool:
    """Whether a class's attribute is a descriptor that is written in Python."""
    return isinstance(entry, property) or type(_class_attribute(type(entry), "__get__")) is types.FunctionType


def _current(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _cached(function: Any) -> tuple[Any, ...]:
    """The function behind a `functools.lru_cache`, and the results that it holds. Only the collector is shown those."""
    return tuple(sorted((x for x in gc.get_referents(function) if x is not vars(function)), key=id))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (is_value(new) and constant_key(old) == constant_key(new))


def _is_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _digest(data: bytes) -> bytes:
    return data if len(data) <= 4096 else hashlib.sha256(data).digest()
