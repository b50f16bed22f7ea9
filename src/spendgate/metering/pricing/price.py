"""A price that the user gives."""

import re
from decimal import Decimal
from typing import NamedTuple

from spendgate.budgets.amounts import nano_up, parse_usd
from spendgate.budgets.records import Rates
from spendgate.budgets.value import replace
from spendgate.errors import UsageError
from spendgate.metering.models import traits
from spendgate.metering.pricing.tariffs import STANDARD, RateCard, Tariff, flat_tariff

MAX_USD_PER_MILLION = 1_000_000

_SURCHARGED_WRITES = re.compile(r"claude-|gpt-(5\.[6-9]|[6-9])")


class Price(NamedTuple):
    """Dollars per million tokens. It is taken as complete: no tier or region changes it."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    names_write: bool = True
    at_least_listed: bool = False  # It can only raise the listed rates, whose tiers and regions then still apply.

    @classmethod
    def parse(cls, input: object, output: object, cache_read: object = None, cache_write: object = None) -> "Price":
        """A cache rate that is left out is the input rate, until `tariff` knows the model."""
        given = (
            input,
            output,
            input if cache_read is None else cache_read,
            input if cache_write is None else cache_write,
        )
        fresh, made, read, write = (
            parse_usd(value, f"the {name} price") for name, value in zip(cls._fields, given, strict=False)
        )
        price = cls(fresh, made, read, write, cache_write is not None)
        if max(price[:4]) > MAX_USD_PER_MILLION:
            raise UsageError(f"a price is in dollars per million tokens, and at most {MAX_USD_PER_MILLION}")
        return price

    @property
    def rates(self) -> Rates:
        return Rates(nano_up(self.input), nano_up(self.cache_write), nano_up(self.cache_read), nano_up(self.output))

    def tariff(self, model: str) -> Tariff:
        """Some families bill a cache write above input, and leaving that rate out must not hide it."""
        tariff = replace(flat_tariff("your own price", rates := self.rates), is_users=not self.at_least_listed)
        if self.names_write or not _SURCHARGED_WRITES.search(traits(model).name):
            return tariff
        card = RateCard.flat(rates)._replace(cache_write=-(-rates.input * 5 // 4), long_write=2 * rates.input)
        return replace(tariff, variants={STANDARD: ((-1, card),)})
