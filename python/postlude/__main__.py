"""The `postlude` command, as pip installs it. Its flags and its work are the library's: see src/cli/command.hpp."""

import argparse
import os
import signal
import sys
from typing import Any

from postlude import _core
from postlude._specialisation import find_nvrtc

_STYLE: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}


def _subcommand_parser(usage: _core.Usage, subcommand: _core.Subcommand) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"postlude {subcommand.name}",
        f"%(prog)s [options] {usage.function.value_name} [{usage.declarations.value_name} ...]",
        subcommand.summary,
        subcommand.footer,
        argument_default=argparse.SUPPRESS,
        **_STYLE,
    )
    for positional, count in ((usage.function, "?"), (usage.declarations, "*")):
        parser.add_argument(*positional.names, metavar=positional.value_name, nargs=count, help=positional.help)
    for flag in subcommand.flags:
        form: dict[str, Any] = (
            {"metavar": flag.value_name} if flag.value_name else {"action": "store_const", "const": ""}
        )
        parser.add_argument(*flag.names, dest=flag.names[-1], help=flag.help, **form)
    return parser


def _read_subcommand(usage: _core.Usage) -> _core.Subcommand:
    """argparse's own subparsers cannot take declarations on both sides of a flag, so this reads the first word only."""
    parser = argparse.ArgumentParser("postlude", description=usage.summary, epilog=usage.footer, **_STYLE)
    parser.add_argument("--version", action="version", version=usage.version)
    choices = parser.add_subparsers(title="subcommands", dest="name", metavar="SUBCOMMAND")
    for subcommand in usage.subcommands:
        choices.add_parser(subcommand.name, help=subcommand.summary)
    name = parser.parse_args(sys.argv[1:2]).name
    if name is None:
        parser.exit(2, parser.format_help())
    return next(subcommand for subcommand in usage.subcommands if subcommand.name == name)


def main() -> int:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)  # Python's handlers would wait for the library to return
    usage = _core.usage()
    subcommand = _read_subcommand(usage)
    parser = _subcommand_parser(usage, subcommand)
    end = [*sys.argv, "--"].index("--")  # argparse loses this marker when it intermixes
    given = vars(parser.parse_intermixed_args(sys.argv[2:end]))
    words = [given.pop("function")] if "function" in given else []
    words += given.pop("declarations", []) + sys.argv[end + 1 :]
    if not words:
        parser.error(f"{usage.function.value_name} is required")
    function, *declarations = map(os.fsencode, words)
    find_nvrtc()
    flags = {flag: os.fsencode(value) for flag, value in given.items()}
    return _core.execute(subcommand.name, function, declarations, flags)


if __name__ == "__main__":
    sys.exit(main())
