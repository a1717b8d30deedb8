"""What the back end says about each product."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence

from torch.fx import Node

from postlude._errors import Error
from postlude._torch.inductor.nodes import value_of

_LOCATION = re.compile(r"^<region>.*?:\d+: ")  # a line of generated code, which the user cannot look up


def _is_printed() -> bool:
    return os.environ.get("POSTLUDE_LOG", "") not in ("", "0")


def is_log_wanted() -> bool:
    """By name, and not only through the level of the root logger."""
    return _is_printed() or logging.NOTSET < logging.getLogger("postlude").level <= logging.INFO


def log(line: str) -> None:
    logging.getLogger("postlude").info(line)
    if _is_printed():
        print(line, file=sys.stderr)


def describe(products: Sequence[Node]) -> str:
    return ", ".join(f"{x.name} [{'x'.join(map(str, value_of(x).shape))}]" for x in products)


def log_fused(products: Sequence[Node], names: str, kernels: int, notes: Sequence[str]) -> None:
    summary = "; ".join([f"{kernels} kernel{'s' * (kernels > 1)}", *notes])
    log(f"  fused {describe(products)}{names and ' with '}{names}: {summary}")


def reason_of(error: Exception) -> str:
    return _LOCATION.sub("", str(error).splitlines()[0])


def warn_or_raise(error: Exception, names: str) -> None:
    """An `Error` is for the user. Anything else is a fault of ours, which need not stop the model from running."""
    if isinstance(error, Error):
        raise error
    warnings.warn(f"Postlude could not fuse {names}: {error!r}", RuntimeWarning, stacklevel=2)
