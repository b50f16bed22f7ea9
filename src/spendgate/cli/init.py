"""`spendgate init`: write an empty ledger."""

from spendgate.cli._limits import add_limit_flags, limits_from
from spendgate.cli._parser import Parser
from spendgate.ledger.gating import init


def main(argv: list[str]) -> int:
    parser = Parser(
        "spendgate init",
        "Write an empty ledger with these caps, for `gate`, `record` or `run --ledger`.",
        "spendgate init ledger.md --max-usd 2",
    )
    parser.add_argument("file", metavar="FILE", help="the ledger to create; it must not exist")
    add_limit_flags(parser)
    args = parser.parse_args(argv)
    limits = limits_from(args)._asdict()
    del limits["deadline"]
    init(args.file, **limits)
    print(f"{args.file}: created")
    return 0
