"""`spendgate spend`: who spent what."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from spendgate.bookkeeping.days import parse_span
from spendgate.bookkeeping.spend import Group, Spend, budget_spend, parse_keys, spend_of
from spendgate.budgets.amounts import usd_text
from spendgate.budgets.periods import parse_timezone
from spendgate.budgets.store.connections import open_store
from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.url import lasting_store_url
from spendgate.budgets.tags import BUILT_IN_KEYS, FIGURES, OF_A_CALL
from spendgate.cli._parser import Parser
from spendgate.cli._tables import FORMATS, print_data, print_table, printable
from spendgate.errors import UsageError


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    keys, timezone = parse_keys(args.by or ["model"]), args.timezone and parse_timezone(args.timezone)
    warnings: list[str] = []
    if args.budget is None:
        from spendgate.bookkeeping.ledger_charges import ledger_charges, own_ledgers

        if args.store or "budget" in keys:
            raise UsageError("--store and --by budget are for a named budget; give one, as in `spendgate spend org`")
        span = parse_span(args.since, args.until, timezone or "UTC")
        rows = spend_of(ledger_charges(args.ledger or own_ledgers(span), span, warnings), keys, timezone or "UTC")
    elif args.ledger:
        raise UsageError("give either a budget or --ledger; a call may be in both, and would be counted twice")
    else:
        history = read_history(open_store(lasting_store_url(args.store)), args.budget)
        timezone = timezone or history.settings.timezone
        history = history._replace(period=parse_span(args.since, args.until, timezone))
        rows = budget_spend(history, keys, timezone)
        if held := history.held:
            print(f"spendgate: calls still in flight are left out: {len(held)}", file=sys.stderr)
    columns = [*keys, *(OF_A_CALL if "call" in keys else ())]
    if args.format == "table":
        print_table(_table(columns, rows), figures=len(FIGURES))
    else:
        print_data(args.format, [*columns, *FIGURES], ((group, _figures(spend)) for group, spend in rows))
    for warning in warnings:
        print(f"spendgate: {warning}", file=sys.stderr)
    return 1 if warnings else 0


def _parser() -> Parser:
    parser = Parser(
        "spendgate spend",
        "Show who spent what: under a named budget and its children or, without one, in this machine's ledgers.",
        "spendgate spend org --by budget,repo --since 2026-03 --until 2026-03 --format csv",
    )
    parser.add_argument("budget", metavar="BUDGET", nargs="?")
    parser.add_argument(
        "--by", metavar="KEY,…", action="append", help=f"tags, or {', '.join(BUILT_IN_KEYS)} (default: model)"
    )
    parser.add_argument("--since", metavar="WHEN", help="the first month, day or moment (default: the first call)")
    parser.add_argument("--until", metavar="WHEN", help="the last month or day, which is included, or a moment")
    parser.add_argument("--timezone", metavar="ZONE", help="whose days these are (default: the budget's, else UTC)")
    parser.add_argument("--format", type=str.lower, choices=FORMATS, default="table", help="(default: table)")
    parser.add_argument(
        "--ledger", metavar="FILE", nargs="+", action="extend", help="these, in place of those in the state folder"
    )
    parser.add_argument("--store", metavar="URL", help="(default: SPENDGATE_STORE, else the state folder)")
    return parser


def _figures(spend: Spend) -> list[str | int]:
    return [*map(usd_text, (spend.nano_usd, spend.assumed_nano, spend.credited_nano)), spend.calls, spend.tokens]


def _table(columns: Sequence[str], rows: Iterable[tuple[Group, Spend]]) -> Iterator[Sequence[str]]:
    from spendgate.budgets.amounts import money

    def cells(spend: Spend) -> list[str]:
        parts = [money(nano) if nano else "-" for nano in (spend.assumed_nano, spend.credited_nano)]
        return [money(spend.nano_usd), *parts, f"{spend.calls:,}", f"{spend.tokens:,}"]

    yield [name.removesuffix("_usd").upper() for name in (*columns, *FIGURES)]
    total = Spend()
    for group, spend in rows:
        total.add("settled", spend.nano_usd, spend.tokens, spend.calls)
        total.assumed_nano += spend.assumed_nano
        total.credited_nano += spend.credited_nano
        yield [*(printable(value) or "(none)" for value in group), *cells(spend)]
    yield ["total", *[""] * (len(columns) - 1), *cells(total)]
