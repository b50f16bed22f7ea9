"""`spendgate eval`: print a document's values."""

import argparse
import sys
from decimal import Decimal

from spendgate.cli._documents import Json, document_parser, read_document, run, say
from spendgate.errors import UsageError
from spendgate.vmark import Document
from spendgate.vmark.listing import Listing, Shown, aligned, joined


def main(argv: list[str]) -> int:
    parser = document_parser(
        "eval",
        "Print a document's values, and write nothing. Exit 1 if an assert is false or cannot be evaluated.",
        "spendgate eval ledger.md --get calls.spent",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--get", metavar="NAME", help="print only this value")
    parser.add_argument("--scenario", metavar="FILE", help="a JSON object of other values for params; - reads stdin")
    return run(parser, argv, _evaluate)


def _evaluate(args: argparse.Namespace) -> tuple[int, Json]:
    document = read_document(args.file)
    listing = Listing(document, None if args.scenario is None else _scenario(args.scenario, document))
    values = listing.values() if args.get is None else _one_value(listing, args.get)
    fields: Json = {"file": args.file}
    if args.scenario is not None:
        fields["scenario"] = {"file": args.scenario, "params": listing.params()}
    complaints = [f"spendgate: {args.file}: {message}" for message in listing.unsupported]
    if not args.json:
        _print_values(args, listing, values)
        complaints += listing.complaints()
    sys.stdout.flush()
    say(complaints, sys.stderr)
    code = int(bool(listing.unsupported) or not listing.evaluation.holds)
    return code, fields | {"values": values, "units": {}, "assertions": list(listing.assertions()), "charts": []}


def _one_value(listing: Listing, name: str) -> dict[str, Shown]:
    if (value := listing.get(name)) is not None:
        return {name: value}
    if any(assertion.holds is None for assertion in listing.evaluation.assertions):
        return {}  # The assert's complaint names the cell at fault.
    raise UsageError(f"no value named {name}: it cannot be evaluated, and `spendgate check` says why")


def _print_values(args: argparse.Namespace, listing: Listing, values: dict[str, Shown]) -> None:
    if args.get is not None:
        lines = [joined(value) for value in values.values()]
    else:
        lines = aligned(((id, joined(value)) for id, value in values.items()), 2)
        if args.scenario is not None:
            rows = (
                (
                    f"  {id}",
                    p["value"],
                    "default" if p["source"] == "default" else f"scenario  (default {p['default']})",
                )
                for id, p in listing.params().items()
            )
            lines += [f"scenario: {args.scenario}", *aligned(rows, 2)]
    say(lines)


def _scenario(path: str, document: Document) -> dict[str, Decimal]:
    from spendgate.vmark.scenario import MAX_BYTES, ScenarioError, read_scenario  # Spares other starts `json`.

    try:
        with open(0 if path == "-" else path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError:
        raise ScenarioError(f"cannot read scenario {path}") from None
    return read_scenario(data, path, document)
