"""Values as text that an operator can take, so that a graph on disk needs nothing from the process that compiled it."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

PREFIX = "recipe:"


def key_of(*values: Any) -> str:
    """Each value's `repr` must rebuild it. The text has no character that generated Python or C++ would escape."""
    return PREFIX + base64.b64encode(zlib.compress(repr(values).encode())).decode()


def values_of(key: str, names: Mapping[str, Any]) -> Any:
    """`names` has the classes that the values are made of. A key is trusted, as is the generated code that holds it."""
    return eval(zlib.decompress(base64.b64decode(key.removeprefix(PREFIX))), dict(names))
