"""`spendgate record`: append what really happened to a ledger."""

from spendgate.cli.gate import answer, row_from, row_parser
from spendgate.ledger.gating import Verdict, record


def main(argv: list[str]) -> int:
    parser = row_parser(
        "record", "Append a row to a ledger; a correction may be negative. Exit 1 if an assert then fails."
    )

    def ask() -> Verdict:
        args = parser.parse_intermixed_args(argv)
        return record(args.file, row_from(args.row))

    return answer("record", ask, as_json="--json" in argv)
