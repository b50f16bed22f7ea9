"""The flags that set prices."""

import argparse
from collections.abc import Mapping
from types import MappingProxyType

from spendgate.budgets.amounts import parse_count
from spendgate.errors import UsageError
from spendgate.metering.features import allowed_prices
from spendgate.metering.meter import SERVICE_TIERS, Meter
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS, PriceBook
from spendgate.metering.pricing.price import Price


def add_price_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        metavar="MODEL=IN,OUT",
        help="dollars per million tokens, as IN,OUT[,CACHE_READ[,CACHE_WRITE]]; repeatable",
    )
    parser.add_argument(
        "--max-output",
        action="append",
        default=[],
        metavar="MODEL=TOKENS",
        help="a model's longest reply, for requests that set no limit; repeatable",
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="FEATURE=USD",
        help="admit a feature or path whose cost has no bound, at this price a call on top of its tokens; repeatable",
    )
    parser.add_argument(
        "--service-tier",
        choices=SERVICE_TIERS,
        default="default",
        metavar="TIER",
        help=f"for OpenAI requests that name none: {', '.join(SERVICE_TIERS)}",
    )


def meter_from(
    args: argparse.Namespace, prices: Mapping[str, Price] = MappingProxyType({}), *, shared: bool = False
) -> Meter:
    """The flags win over `prices`."""
    overrides = {model.lower(): price for model, price in (*prices.items(), *map(_price, args.price))}
    allowed = allowed_prices(map(_allowed, args.allow))
    book = PriceBook(overrides, dict(map(_max_output, args.max_output)), allowed=allowed)
    return Meter(book, service_tier=args.service_tier, shared=shared)


def _allowed(text: str) -> tuple[str, str]:
    feature, equals, usd = text.rpartition("=")
    if not equals:
        raise UsageError(f"--allow takes FEATURE=USD, in dollars a call, such as code_execution=0.05; got {text!r}")
    return feature, usd


def _price(text: str) -> tuple[str, Price]:
    model, _, figures = text.rpartition("=")
    rates = figures.split(",")
    if not model.strip() or not 2 <= len(rates) <= 4:
        raise UsageError(
            "--price takes MODEL=IN,OUT[,CACHE_READ[,CACHE_WRITE]] in dollars per million tokens, "
            f"such as my-model=0.50,2; got {text!r}"
        )
    try:
        return model.strip(), Price.parse(*rates)
    except UsageError as error:
        raise UsageError(f"--price {text!r}: {error}") from None


def _max_output(text: str) -> tuple[str, int]:
    model, _, figure = text.rpartition("=")
    if not model.strip() or not 0 < (tokens := parse_count(figure, "--max-output")) <= MAX_OUTPUT_TOKENS:
        raise UsageError(
            f"--max-output takes MODEL=TOKENS, from 1 to {MAX_OUTPUT_TOKENS}, such as my-model=8192; got {text!r}"
        )
    return model.strip(), tokens
