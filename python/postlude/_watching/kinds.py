"""Sorts objects by how their state can be watched, and code by whether it needs watching."""

import _random
import _thread
import enum
import functools
import io
import re
import sys
import types
from typing import Any

from postlude._imported import is_instance

# Their functions depend on their arguments alone, apart from those that `is_volatile` and `is_setting` name.
_LIBRARIES = frozenset({"torch", "numpy", "cupy", "cupyx", "scipy", "ml_dtypes"})
# Their state, such as a log's clock or a cache of patterns, does not reach a function's results.
_IGNORED = frozenset(
    {"postlude", "logging", "warnings", "_py_warnings", "traceback", "pdb", "bdb", "pprint"}
    | {"importlib", "_frozen_importlib", "_frozen_importlib_external", "typing", "abc", "enum", "inspect", "re"}
)
_SYSTEM = frozenset({"time", "posix", "io", "_io", "_socket", "select", "resource", "_uuid"})
_HARMLESS = frozenset({"sleep", "fspath", "getpid", "default_rng"})
_FILE_READERS = frozenset({"load", "loadtxt", "genfromtxt", "fromfile", "from_file"})
_TORCH_RANDOM = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson")
_SETTING = re.compile(r"_?(is|are|get)_?[a-z]\w*(?<!available)")
_HEAP_TYPE = 1 << 9


def module_of(value: Any) -> str:
    """The module that defines a function, a class or an instance's class."""
    if isinstance(value, types.ModuleType):
        return str(vars(value).get("__name__"))
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    is_named = isinstance(value, type | types.BuiltinFunctionType) or "cython_function" in type(value).__name__
    return str((value if is_named else type(value)).__module__)


@functools.cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


@functools.cache
def is_ignored(module: str) -> bool:
    return module.partition(".")[0] in _IGNORED or module == "torch._ops"


def is_array(value: Any) -> bool:
    return any(is_instance(value, *name) for name in (("torch", "Tensor"), ("numpy", "ndarray"), ("cupy", "ndarray")))


def is_stand_in(value: Any) -> bool:
    return is_array(value) and module_of(value).startswith("postlude.")


def native_base(kind: type) -> type:
    """The nearest class that is written in C. Unless that is `object`, attributes are not all of an object's state."""
    return next(
        base
        for base in kind.__mro__
        if not base.__flags__ & _HEAP_TYPE
        or getattr(vars(base).get("__new__"), "__self__", None) is base
        or any(
            type(method) is types.WrapperDescriptorType and method.__objclass__ is base
            for method in vars(base).values()
        )
    )


def bound_object(value: Any) -> Any:
    """What a method that is written in C belongs to, or None for anything else."""
    owner = value.__self__ if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType) else None
    return None if isinstance(owner, types.ModuleType) or is_library(module_of(value)) else owner


def is_permanent(value: Any) -> bool:
    """Whether a guard may keep the object alive, and know it by its identity."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__closure__ is None and (is_library(module_of(value)) or is_ignored(module_of(value)))
    if kind is types.BuiltinFunctionType:
        return bound_object(value) is None
    return issubclass(kind, type | types.ModuleType | enum.Enum | types.MethodDescriptorType)


def is_inert(value: Any) -> bool:
    """Whether nothing that the object holds can reach a function's results."""
    if isinstance(value, _thread.LockType | _thread.RLock) or value is sys.stdout or value is sys.stderr:
        return True
    if type(value).__name__ == "_lru_list_elem":  # its cache shows the result that it holds
        return True
    return is_ignored(module_of(value)) and type(value) is not types.FunctionType


def is_volatile(value: Any, runs_pytorch: bool) -> bool:
    """Whether it gives something new each time: a clock, a random generator, a file or an iterator.

    Unless the function really `runs_pytorch`, the tracer sees a random operation, and draws anew in each call.
    """
    kind, module = type(value), module_of(value)
    if issubclass(kind, type | types.ModuleType):
        return False
    if hasattr(kind, "__next__") and native_base(kind) is not object:
        return True
    if issubclass(kind, _random.Random | io.IOBase) or is_instance(value, "torch", "Generator"):
        return True
    name = getattr(value, "__name__", "") if kind in (types.FunctionType, types.BuiltinFunctionType) else ""
    if is_library(module):
        is_random = "random" in module.split(".") and getattr(value, "__name__", "") not in _HARMLESS
        is_random |= name == "manual_seed"  # importing Dynamo wraps it in a function from another module
        return is_random or name in _FILE_READERS or (runs_pytorch and bool(_TORCH_RANDOM.fullmatch(name)))
    if kind is not types.BuiltinFunctionType or name in _HARMLESS:
        return False
    return module in _SYSTEM or name in ("input", "now", "utcnow", "today")


def is_setting(function: Any) -> bool:
    """Whether calling it with no arguments reports a setting of the process, as `torch.get_num_threads` does."""
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType) or bound_object(function) is not None:
        return False
    module = module_of(function)
    return (is_library(module) or module in ("posix", "_thread", "sys")) and bool(_SETTING.fullmatch(function.__name__))
