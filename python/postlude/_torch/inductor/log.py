"""What the back end says about each product."""

import logging
import os
import sys
import warnings

from postlude._errors import Error


def log(line: str) -> None:
    logging.getLogger("postlude").info(line)
    if os.environ.get("POSTLUDE_LOG", "") not in ("", "0"):
        print(line, file=sys.stderr)


def warn_or_raise(error: Exception, names: str) -> None:
    """An `Error` is for the user. Anything else is a fault of ours, which need not stop the model from running."""
    if isinstance(error, Error):
        raise error
    warnings.warn(f"Postlude could not fuse {names}: {error!r}", RuntimeWarning, stacklevel=2)
