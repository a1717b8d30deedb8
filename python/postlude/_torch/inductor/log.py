"""What the back end says about each product."""

import logging
import os
import sys


def log(line: str) -> None:
    logging.getLogger("postlude").info(line)
    if os.environ.get("POSTLUDE_LOG", "") not in ("", "0"):
        print(line, file=sys.stderr)
