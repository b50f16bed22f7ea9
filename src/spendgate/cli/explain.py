"""`spendgate explain`: list a document's rules."""

import argparse

from spendgate.cli._documents import Json, document_parser, read_document, run, say
from spendgate.vmark.explanation import as_lines, explain


def main(argv: list[str]) -> int:
    parser = document_parser(
        "explain",
        "List each sheet's inputs, rules, params and asserts, and their order of evaluation.",
        "spendgate explain ledger.md '#calls'",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("sheets", metavar="#SHEET", nargs="*", default=[], help="only these sheets")
    return run(parser, argv, _explain)


def _explain(args: argparse.Namespace) -> tuple[int, Json]:
    explanation = explain(read_document(args.file), [sheet.removeprefix("#") for sheet in args.sheets])
    if not args.json:
        say(as_lines(explanation))
    return 0, {"file": args.file, **explanation}
