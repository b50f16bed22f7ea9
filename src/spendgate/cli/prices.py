"""`spendgate prices`: the rates in force for a model, and updating the table."""

import os

from spendgate.budgets.amounts import dollars
from spendgate.cli._parser import Parser
from spendgate.cli._prices import add_price_flags, meter_from
from spendgate.errors import UsageError
from spendgate.metering.models import UNLISTED_OUTPUT_TOKENS, traits
from spendgate.metering.pricing.book import PriceBook
from spendgate.metering.pricing.tariffs import Tariff
from spendgate.metering.quirks import UNLISTED, Quirks
from spendgate.providers.provider import Origin, checked_url
from spendgate.providers.upstreams import read_upstreams

# Each column, and the one that it is left out for repeating.
_COLUMNS = {
    "input": None,
    "output": None,
    "cache_read": None,
    "cache_write": None,
    "long_write": "cache_write",
    "audio_input": "input",
    "audio_output": "output",
    "image_input": "input",
    "image_output": "output",
}


def main(argv: list[str]) -> int:
    parser = Parser(
        "spendgate prices",
        "Show the rates in force for a model, and where they come from.",
        "spendgate prices claude-sonnet-4-5\nspendgate prices --update",
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a name as the agent sends it")
    parser.add_argument("--base-url", default="", metavar="URL", help="the upstream, if not the model's own provider")
    parser.add_argument("--update", action="store_true", help="fetch the current table and save it for later runs")
    parser.add_argument("--from", dest="url", metavar="URL", help="where --update fetches it from")
    add_price_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.url and not args.update:
        parser.error("--from goes with --update")
    if not args.models and not args.update:
        parser.error("name a model, or give --update")
    meter = meter_from(args)
    if args.update:
        from spendgate.metering.pricing import download, table

        print(f"Saved the prices of {download.update(args.url):,} models to {table.saved_path()}")
    if args.models:
        quirks = _quirks_at(args.base_url)
        print("\n\n".join(_describe(meter.prices, model, args.base_url, quirks) for model in args.models))
        if note := meter.prices.stale_note():
            print(f"Note:          {note}")
    return 0


def _quirks_at(base_url: str) -> Quirks:
    """Those of the listed or configured host at this address, with the prices that the configuration gives it."""
    if not base_url:
        return UNLISTED
    origin = Origin.of(checked_url(base_url, "openai", "--base-url"))
    return next((upstream.quirks for upstream in read_upstreams(os.environ).at(origin.host, origin.port)), UNLISTED)


def _describe(book: PriceBook, model: str, base_url: str, quirks: Quirks) -> str:
    tariff = book.tariff(model, base_url, quirks)
    if tariff.unpriced:
        raise UsageError(
            f"{model!r} has no known price, so a dollar cap refuses it. "
            f"Try `spendgate prices --update`, or give `--price {model}=IN,OUT` in dollars per million tokens"
        )
    lines = [f"{model}, in dollars per million tokens", "", *_table(tariff), ""]
    if tariff.request_nano:
        lines.append(f"Each request:  {dollars(tariff.request_nano)}")
    if traits(model).open_weight and not (base_url or tariff.is_users):
        lines.append("Other hosts:   each has its own price; see --base-url")
    if traits(model).regional and not (tariff.complete or quirks.regional):
        lines.append("In a region:   10% more")
    if tariff.prices_output:
        longest = book.max_output(model, quirks)
        reply = f"{longest:,} tokens" if longest else f"unknown, so {UNLISTED_OUTPUT_TOKENS:,} tokens; see --max-output"
        lines += [f"Web search:    {dollars(tariff.search_nano)} each", f"Longest reply: {reply}"]
    return "\n".join([*lines, f"Source:        {tariff.source}"])


def _table(tariff: Tariff) -> list[str]:
    cards = {
        (variant or "standard") + (f", prompt over {above:,}" if above >= 0 else ""): card._asdict()
        for variant, steps in tariff.variants.items()
        for above, card in steps
    }
    columns = [
        name
        for name, usual in _COLUMNS.items()
        if (any(card[name] != card[usual] for card in cards.values()) if usual else tariff.prices_output)
        or name == "input"
    ]
    rows = [["", *(name.replace("_", " ") for name in columns)]]
    rows += [[title, *(dollars(card[name]) for name in columns)] for title, card in cards.items()]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([title.ljust(first), *map(str.rjust, cells, widths)]) for title, *cells in rows]
