"""`spendgate gate`: ask a ledger whether one more row fits."""

from collections.abc import Callable
from decimal import Decimal

from spendgate.cli._parser import Parser
from spendgate.errors import SpendgateError, UsageError
from spendgate.ledger.gating import Verdict, gate

EXAMPLE_ROW = "Step=plan Model=my-model InputTok=4000 OutputTok=900 InCostPerM=3 OutCostPerM=15"


def main(argv: list[str]) -> int:
    parser = row_parser(
        "gate",
        "Evaluate every assert of a ledger with one more row. Exit 0 admits it, and 1 refuses it.\n"
        "With no row, ask whether anything is left.",
    )
    parser.add_argument("--append", action="store_true", help="add the row in the same atomic step, if it fits")

    def ask() -> Verdict:
        args = parser.parse_intermixed_args(argv)
        return gate(args.file, row_from(args.row), append=args.append)

    return answer("gate", ask, as_json="--json" in argv)


def row_parser(command: str, description: str) -> Parser:
    parser = Parser(f"spendgate {command}", description, f"spendgate {command} ledger.md {EXAMPLE_ROW}")
    parser.add_argument("file", metavar="FILE", help="the ledger")
    parser.add_argument("row", metavar="COLUMN=VALUE", nargs="*", default=[], help="the row's input cells")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    return parser


def row_from(pairs: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for pair in pairs:
        column, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"expected COLUMN=VALUE, such as InputTok=4000; got {pair!r}")
        if column in row:
            raise UsageError(f"column {column} is given twice")
        row[column] = value
    return row


def answer(command: str, ask: Callable[[], Verdict], *, as_json: bool) -> int:
    try:
        verdict = ask()
    except SpendgateError as error:
        if as_json:
            _print_json(command, "error", {"error": {"code": error.code, "message": error.message}})
        raise
    if as_json:
        fields = verdict._asdict()
        _print_json(command, "ok" if fields.pop("ok") else "problems", fields)
    else:
        print(verdict.message)
    return 0 if verdict else 1


def _print_json(command: str, status: str, fields: dict[str, object]) -> None:
    import json

    def digits(number: Decimal) -> str:
        text = f"{number:f}"
        return text.rstrip("0").rstrip(".") if "." in text else text

    print(json.dumps({"command": command, "status": status, **fields}, indent=2, default=digits))
