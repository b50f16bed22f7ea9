"""`spendgate reconcile`: our figures beside the provider's own."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal

from spendgate.bookkeeping.days import parse_span
from spendgate.bookkeeping.invoices.comparison import Comparison, Difference, Tolerance, compare
from spendgate.bookkeeping.invoices.exports import CostExport, ExportOptions, read_costs, read_usage
from spendgate.bookkeeping.invoices.notation import DATE_ORDERS, DECIMAL_MARKS
from spendgate.bookkeeping.ledger_charges import ledger_charges, own_ledgers
from spendgate.budgets.amounts import money, nano_down, parse_usd, usd_text
from spendgate.budgets.periods import Period
from spendgate.budgets.store.connections import open_store
from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.url import lasting_store_url
from spendgate.cli._parser import Parser
from spendgate.cli._tables import FORMATS, print_data, print_table, printable
from spendgate.errors import UsageError

_FIGURES = ("billed", "settled", "assumed", "assumed_billed", "price", "unseen", "unbilled", "shifted")


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    if (args.budget and args.ledgers) or (args.store and not args.budget):
        raise UsageError("give either --budget, with its --store, or ledgers; a call may be in both")
    options, tolerance = ExportOptions(_only(args.only), args.decimal, args.dates), _tolerance(args.tolerance)
    export, span = _with_days(read_costs(args.export, options), args)
    usage = read_usage(args.usage, export.provider, options) if args.usage else {}
    warnings: list[str] = []
    if args.budget:
        history = read_history(open_store(lasting_store_url(args.store)), args.budget)
        charges = history._replace(period=span).charges(with_in_flight=True)
    else:
        charges = ledger_charges(args.ledgers or own_ledgers(span), span, warnings)
    entries = (charge.entry for charge in charges)
    found = compare(export, entries, args.provider or [export.provider], usage, tolerance)

    if args.format == "table":
        print(f"{export.provider}, {export.first} to {export.last} in UTC, against {args.budget or 'ledgers'}\n")
        print_table(_table(found.rows), figures=5)
        print("", *_conclusions(export, found, args.tolerance), sep="\n")
    else:
        rows = ((_texts(row), [usd_text(getattr(row, name)) for name in _FIGURES]) for row in found.rows)
        print_data(args.format, ["day", "model", "result", *(f"{name}_usd" for name in _FIGURES)], rows)
    for warning in warnings:
        print(f"spendgate: {warning}", file=sys.stderr)
    return 1 if warnings or any(row.differs for row in found.rows) else 0


def _parser() -> Parser:
    parser = Parser(
        "spendgate reconcile",
        "Set what spendgate charged beside OpenAI's or Anthropic's own cost export, by day and model.\n"
        "The exit code is 1 where they differ by more than the tolerance.",
        "spendgate reconcile cost.csv --budget org --only api_key=gateway",
    )
    parser.add_argument("export", metavar="EXPORT.csv")
    parser.add_argument("ledgers", metavar="LEDGER", nargs="*", help="(default: those in the state folder)")
    parser.add_argument("--budget", metavar="NAME", help="this budget and its children, in place of ledgers")
    parser.add_argument("--store", metavar="URL", help="(default: SPENDGATE_STORE, else the state folder)")
    parser.add_argument(
        "--usage", metavar="CSV", help="the export of usage, whose tokens tell a price difference apart"
    )
    parser.add_argument(
        "--only", metavar="COLUMN=VALUE", action="append", default=[], help="count only these rows, such as one key's"
    )
    parser.add_argument(
        "--provider", metavar="NAME", action="append", help="its name in your configuration, if that is another"
    )
    parser.add_argument("--since", metavar="DAY", help="(default: the export's first day)")
    parser.add_argument("--until", metavar="DAY", help="(default: the export's last day)")
    parser.add_argument(
        "--tolerance",
        metavar="LIMIT",
        default="0.1%",
        help="dollars or a percentage, for each day and model (default: 0.1%%)",
    )
    parser.add_argument("--dates", type=str.lower, choices=DATE_ORDERS, help="how to read 03/04/2026")
    parser.add_argument("--decimal", type=str.lower, choices=DECIMAL_MARKS, help="how to read 1,250")
    parser.add_argument("--format", type=str.lower, choices=FORMATS, default="table", help="(default: table)")
    return parser


def _only(pairs: Sequence[str]) -> dict[str, list[str]]:
    only = defaultdict(list)
    for pair in pairs:
        column, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"--only takes COLUMN=VALUE, such as api_key=gateway; got {pair!r}")
        only[column.strip()].append(value.strip())
    return only


def _tolerance(text: str) -> Tolerance:
    try:
        number: Decimal = parse_usd(text.strip().removesuffix("%"), "--tolerance")
    except UsageError:
        raise UsageError(f"--tolerance takes dollars or a percentage, such as 0.05 or 1%; got {text!r}") from None
    return Tolerance(percent=number) if text.strip().endswith("%") else Tolerance(nano_usd=nano_down(number))


def _with_days(export: CostExport, args: argparse.Namespace) -> tuple[CostExport, Period]:
    def day(moment: float) -> date:
        return datetime.fromtimestamp(moment, UTC).date()

    asked = parse_span(args.since or str(export.first), args.until or str(export.last), "UTC")
    export = export._replace(first=day(asked.start), last=day(asked.end - 1))
    return export, parse_span(str(export.first), str(export.last), "UTC")


def _texts(row: Difference) -> tuple[str, str, str]:
    return str(row.day), row.model, "differs" if row.differs else "agrees"


def _table(rows: Sequence[Difference]) -> Iterator[Sequence[str]]:
    def cells(some: Sequence[Difference]) -> list[str]:
        sums = [sum(getattr(row, name) for row in some) for name in ("billed", "settled", "assumed")]
        differing = [row for row in some if row.differs]
        sums += [sum(row.price for row in differing), sum(row.unseen - row.unbilled for row in differing)]
        return [money(nano) if abs(nano) >= 1000 else "-" for nano in sums]

    yield "DAY", "MODEL", "RESULT", "BILLED", "SETTLED", "ASSUMED", "PRICE", "UNSEEN"
    for row in rows:
        yield *map(printable, _texts(row)), *cells([row])
    yield "total", "", "", *cells(rows)


def _conclusions(export: CostExport, found: Comparison, tolerance: str) -> Iterator[str]:
    def total(name: str) -> int:
        return sum(nano for row in found.rows if abs(nano := getattr(row, name)) > row.allowed)

    differing = [row for row in found.rows if row.differs]
    verdict = f"{len(differing)} of {len(found.rows)} rows differ" if differing else "Every row agrees"
    yield f"{verdict}, at a tolerance of {tolerance} and the export's rounding."
    if unseen := total("unseen"):
        yield f"{money(unseen)} was billed that spendgate never saw: look for calls made around it, or add --only."
    if unbilled := total("unbilled"):
        yield f"{money(unbilled)} was charged that the export lacks: an export lags by hours, and covers one account."
    if any(abs(row.price) > row.allowed for row in differing):
        yield f"{money(total('price'))} is a price difference on the same tokens: see `spendgate prices` and --price."
    if not all(row.has_counts for row in differing):
        yield "The export has no token counts, so a price difference would look the same; --usage tells them apart."
    if assumed := sum(row.assumed for row in found.rows):
        spare = assumed - sum(row.assumed_billed for row in found.rows)
        yield (
            f"{money(assumed)} was assumed, for calls that reported no usage. At least {money(spare)} of it is not in "
            "the export; `spendgate budget credit` gives money back."
        )
    if found.credited:
        yield f"Credits of {money(found.credited)} on these days are left out."
    if discount := sum(nano for day, nano in export.discounts.items() if export.first <= day <= export.last):
        yield f"BILLED is at list prices; the invoice is {money(discount)} less."
    if others := found.other_providers:
        amounts = ", ".join(f"{printable(name)} {money(nano)}" for name, nano in others.most_common(10))
        yield f"Calls to other providers are left out: {amounts}. --provider counts them."
