"""The entries of a genai-prices table: which names each covers, and its tariff at a given moment."""

import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from msgspec import Struct

from spendgate.budgets.amounts import nano_up
from spendgate.budgets.records import Rates
from spendgate.metering.pricing.tariffs import (
    FILE_SEARCH_NANO,
    SEARCH_NANO,
    STANDARD,
    UNPRICED,
    RateCard,
    Steps,
    Tariff,
    flat_tariff,
)

Clause = dict[str, Any]
"""A test of a name, with one key: `equals`, `starts_with`, `ends_with`, `contains`, `regex`, `or` or `and`."""

# A model that is also billed in any other unit counts as unpriced.
_UNITS = {
    *("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok"),
    *("input_audio_mtok", "cache_audio_read_mtok", "output_audio_mtok"),
    *("input_image_mtok", "input_video_mtok", "output_image_mtok"),
    *("requests_kcount", "web_searches_kcount", "storage_searches_kcount"),
}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "equals": str.__eq__,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
    "contains": str.__contains__,
}
# What may stand around a listed name without making it another model: a region or vendor, and a date or release mark.
_PREFIX = re.compile(r"([a-z-]+[./])*")
_SUFFIX = re.compile(
    r"(?<=-20\d\d)\d{4}|(?<=-0)\d\d|([-@:]?(?<=[-@:])(\d{2,8}|latest|preview|exp|customtools|v\d))*(:\d)?"
)


def matches(clause: Clause | None, name: str) -> bool:
    """The table's own matching, of a name in lower case. A kind of clause that we do not know matches nothing."""
    for kind, wanted in (clause or {}).items():
        if kind in _TEXT_TESTS:
            return _TEXT_TESTS[kind](name, wanted.lower())
        if kind == "regex":
            return bool(re.search(wanted, name))
        if kind in ("or", "or_", "and", "and_"):
            return (any if kind.startswith("or") else all)(matches(part, name) for part in wanted)
    return False


def names_exactly(clause: Clause, name: str) -> bool:
    """Whether a clause matches this very model. The table's own loose matching would price it as a relative."""
    if not matches(clause, name):
        return False
    kind, wanted = next(iter(clause.items()))
    if type(wanted) is list:
        return any(names_exactly(part, name) for part in wanted)
    found = re.search(wanted if kind == "regex" else re.escape(wanted.lower()), name)
    return bool(found and _PREFIX.fullmatch(name, 0, found.start()) and _SUFFIX.fullmatch(name, found.end()))


class ListedHost(Struct):
    id: str
    api_pattern: str
    models: list[dict[str, Any]]  # Each becomes a `ListedModel` when it is first needed.
    model_match: Clause | None = None  # The models that it makes.
    provider_match: Clause | None = None  # Its other names.
    fallback_model_providers: list[str] | None = None  # Whose models it resells at their own prices.


class _PriceTier(Struct):
    start: int
    price: Decimal


class _TieredPrice(Struct):
    base: Decimal
    tiers: list[_PriceTier]


_UnitPrices = dict[str, Decimal | _TieredPrice | None]


class _PriceCondition(Struct):
    start_date: date | None = None
    start_time: time | None = None
    end_time: time | None = None

    def holds_at(self, moment: datetime) -> bool:
        if self.start_date:
            return moment.date() >= self.start_date
        if not (self.start_time and self.end_time):
            raise ValueError("a price has a condition of an unknown kind")
        start, end = (
            datetime.combine(moment, bound, bound.tzinfo or UTC).astimezone(UTC).time()
            for bound in (self.start_time, self.end_time)
        )
        return start <= moment.time() < end if start <= end else not end <= moment.time() < start


class _ConditionalPrices(Struct):
    prices: _UnitPrices
    constraint: _PriceCondition | None = None
    when: dict[str, str] = {}  # Only a variant has it: the tier or speed that these prices are for.


class ListedModel(Struct):
    id: str
    prices: _UnitPrices | list[_ConditionalPrices] = {}
    price_variants: list[_ConditionalPrices] | None = None
    context_window: int | None = None

    @property
    def changes_with_time(self) -> bool:
        return isinstance(self.prices, list) or any(variant.constraint for variant in self.price_variants or ())

    def tariff(self, moment: datetime, source: str) -> Tariff:
        """`moment` is in UTC. Raises `ValueError` if a price makes no sense."""
        prices = self._standard_prices(moment)
        if not prices and self.id.endswith(":free"):
            return flat_tariff(source, Rates())
        if "input_mtok" not in prices or not prices.keys() <= _UNITS:
            return UNPRICED
        changes: dict[str, dict[str, Any]] = {STANDARD: {}}
        for variant in _in_force(self.price_variants or [], moment):
            if len(variant.when) == 1 and (name := variant.when.get("service_tier") or variant.when.get("speed")):
                changes[name] = _given(variant.prices) | changes.get(name, {})  # The first that names a unit wins.
        if "fast" in changes and "claude" not in self.id:
            changes.setdefault("priority", changes["fast"])  # OpenAI reports the first as the second.
        changes.pop("default", None)
        return Tariff(
            source,
            {name: _steps(prices | changed, self.id) for name, changed in changes.items()},
            prices_output="output_mtok" in prices,
            prices_audio="input_audio_mtok" in prices,
            window=self.context_window,
            request_nano=_fee(prices, "requests_kcount", 0),
            search_nano=_fee(prices, "web_searches_kcount", SEARCH_NANO),
            file_search_nano=_fee(prices, "storage_searches_kcount", FILE_SEARCH_NANO),
        )

    def _standard_prices(self, moment: datetime) -> dict[str, Any]:
        if isinstance(self.prices, dict):
            return _given(self.prices)
        # The last that is in force wins, and the first stands in if none is.
        candidates = [*self.prices[:1], *_in_force(self.prices, moment)]
        return _given(candidates[-1].prices) if candidates else {}


def _in_force(candidates: list[_ConditionalPrices], moment: datetime) -> Iterator[_ConditionalPrices]:
    return (each for each in candidates if each.constraint is None or each.constraint.holds_at(moment))


def _given(prices: _UnitPrices) -> dict[str, Any]:
    return {unit: price for unit, price in prices.items() if price is not None}


def _nano(price: Decimal | _TieredPrice, prompt_tokens: float) -> int:
    if isinstance(price, _TieredPrice):
        reached = [tier for tier in price.tiers if prompt_tokens > tier.start]
        price = max(reached, key=lambda tier: tier.start).price if reached else price.base
    if not price.is_finite() or price < 0:
        raise ValueError("a price is negative or not a number")
    return nano_up(price)


def _fee(prices: dict[str, Any], unit: str, otherwise: int) -> int:
    return -(-_nano(prices[unit], math.inf) // 1000) if unit in prices else otherwise


def _steps(prices: dict[str, Any], model: str) -> Steps:
    starts = {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
    return tuple((above, _card(prices, above + 1, model)) for above in sorted({-1, *starts}))


def _card(prices: dict[str, Any], prompt_tokens: int, model: str) -> RateCard:
    rate = {unit.removesuffix("_mtok"): _nano(price, prompt_tokens) for unit, price in prices.items()}
    fresh, output = rate["input"], rate.get("output", 0)
    read = rate.get("cache_read", fresh)
    write = rate.get("cache_write", fresh * 5 // 4 if "claude" in model else fresh)
    return RateCard(
        input=fresh,
        cache_write=write,
        cache_read=read,
        output=output,
        long_write=rate.get("cache_write_1h", max(write, 2 * fresh) if write > fresh else write),
        audio_input=rate.get("input_audio", fresh),
        audio_read=rate.get("cache_audio_read", rate.get("input_audio", read)),
        audio_output=rate.get("output_audio", output),
        image_input=max(rate.get("input_image", fresh), rate.get("input_video", 0)),
        image_output=rate.get("output_image", output),
    )
