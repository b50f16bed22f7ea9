"""What `check`, `fmt`, `eval` and `explain` share: their arguments, reading a file, and the JSON envelope."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import TextIO

from spendgate import __version__
from spendgate.cli._parser import Parser
from spendgate.errors import LedgerError, SpendgateError, UsageError
from spendgate.ledger import files
from spendgate.vmark import Document, DocumentError, parse
from spendgate.vmark.findings import printable

FORMAT_VERSION = "0.2.0"  # The release of VisiMark whose format and output these commands follow.

Json = dict[str, object]

_OWNERS = {"--get": "eval", "--scenario": "eval", "--fix-dates": "fmt", "--seal": "check"}


class Unreadable(SpendgateError):
    code = "read"


def document_parser(command: str, description: str, example: str) -> Parser:
    parser = Parser(f"spendgate {command}", description, example)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def run(parser: Parser, argv: list[str], command: Callable[[argparse.Namespace], tuple[int, Json]]) -> int:
    """`command` prints its own text, unless `--json` is given, and returns its exit code and JSON fields."""
    try:
        code, fields = command(_arguments(parser, argv))
    except SpendgateError as error:
        code, fields = 2, {"error": failure(error)}
    if "--json" in argv:
        import json

        head = {"command": parser.prog.split()[1], "visimark": FORMAT_VERSION}
        head |= {"status": ("ok", "problems", "error")[code], "spendgate": __version__}
        say(json.dumps({**head, **fields}, indent=2, ensure_ascii=False).split("\n"))
    return code


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print lines that may quote a document."""
    (stream or sys.stdout).write("".join(f"{printable(line)}\n" for line in lines))


def failure(error: SpendgateError) -> Json:
    """Say what went wrong on stderr, and return it for the JSON."""
    say([f"spendgate: {error}"], sys.stderr)
    code = "read" if isinstance(error, DocumentError) else "write" if isinstance(error, LedgerError) else error.code
    return {"code": code.upper(), "message": error.message}


def read_document(path: str) -> Document:
    try:
        data = files.read(path)
        if data is None:
            raise Unreadable(f"cannot read {path}")
        return parse(data)
    except LedgerError as error:
        raise Unreadable(
            f"cannot read {path}: {error}" if isinstance(error, DocumentError) else error.message
        ) from None


def total(entries: list[dict[str, int]], keys: tuple[str, ...] = ("problems", "stale", "errors")) -> dict[str, int]:
    return {key: sum(entry[key] for entry in entries) for key in keys}


def _arguments(parser: Parser, argv: list[str]) -> argparse.Namespace:
    args, surplus = parser.parse_known_intermixed_args(argv)
    for word in surplus:
        if (option := word.partition("=")[0]).startswith("-"):
            owner = _OWNERS.get(option)
            raise UsageError(f"{option} is only valid with {owner}" if owner else f"unknown option {option}")
    if surplus:
        parser.error(f"unexpected argument {surplus[0]}")
    return args
