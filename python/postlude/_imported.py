"""Recognises a framework's objects without importing it. If it has not been imported, there can be none."""

import sys
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
