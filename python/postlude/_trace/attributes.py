"""Lets a function read the attributes that a user has put on an array argument, and has each call watch them."""

import sys
from collections.abc import Set
from typing import Any

from postlude._arguments import Attribute, Leaf, Slot
from postlude._constants import is_value
from postlude._errors import UnsupportedError
from postlude._imported import is_instance
from postlude._trace.location import is_library_file
from postlude._trace.number import NeedsConstants


def own_attribute(leaf: Leaf, argument: str, constant_slots: Set[Slot], name: str) -> Any:
    """What the `__getattr__` of the leaf's stand-in gives."""
    # Libraries probe for their own names, and users for another framework's, to tell the two apart.
    is_probe = is_library_file(sys._getframe(2).f_code.co_filename) and name != Attribute.IS_PARAMETER
    if is_probe or name.startswith("__") or _is_a_frameworks(name):
        raise AttributeError(name)
    if is_instance(leaf.value, "postlude._torch.meta_tensors", "MetaTensor"):
        raise UnsupportedError(f"torch.compile does not show {argument}.{name}; pass its value as an argument")
    attribute = Attribute(leaf.slot, name)
    if attribute not in constant_slots:
        raise NeedsConstants([attribute])
    if (value := attribute.read(leaf.value)) is Attribute.ABSENT:
        raise AttributeError(name)
    if not is_value(value):
        raise UnsupportedError(
            f"{argument}.{name} is a {type(value).__name__}, which cannot be watched; pass it as an argument"
        )
    return value


def _is_a_frameworks(name: str) -> bool:
    arrays = (
        getattr(sys.modules.get(module), kind, None) for module, kind in (("numpy", "ndarray"), ("torch", "Tensor"))
    )
    return any(hasattr(kind, name) for kind in arrays)
