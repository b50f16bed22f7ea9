"""A spec's prices, and the rule that an app cannot lower them under a baseline's dollar cap."""

from typing import NamedTuple

from spendgate.budgets.amounts import to_usd
from spendgate.errors import BoundViolation
from spendgate.harness.spec.constraints import show
from spendgate.harness.spec.documents import SpecNode
from spendgate.harness.spec.schema import Models, PriceEntry
from spendgate.metering.pricing.book import PriceBook
from spendgate.metering.pricing.price import Price
from spendgate.metering.pricing.tariffs import STANDARD, Tariff

_RATES = ("input", "output", "cache_read", "cache_write")


class Undercut(NamedTuple):
    field: str
    text: str


def prices_of(models: Models) -> dict[str, Price]:
    return {name: models.prices[key].price for name, key in _price_keys(models).items()}


def prices_under_cap(models: Models, root: SpecNode, baseline: Models, capped_by: str) -> dict[str, Price]:
    """The prices, where the app's may only raise the baseline's, or else the listed ones. Raises for a lower one."""
    prices, trusted = prices_of(models), prices_of(baseline)
    floors = PriceBook(trusted)
    base_url = str((models.model_extra or {}).get("base_url") or "")
    for name, key in _price_keys(models).items():
        if prices[name] == trusted.get(name):
            continue
        floor = floors.tariff(name, base_url)
        if undercut := _undercut(name, models.prices[key], floor):
            alias = next((alias for alias, model in models.aliases.items() if {alias, model} == {name, key}), None)
            at = ("aliases", alias) if alias and name != key else ("prices", key, undercut.field)
            text = f"{undercut.text}, so the cap of {capped_by} would not hold; remove it, or set it in that profile"
            raise root.error(("models", *at), text, BoundViolation)
        prices[name] = prices[name]._replace(at_least_listed=not floor.complete or floor.unpriced)
    return trusted | prices  # An alias that the app has moved leaves the baseline's price on its old model.


def _price_keys(models: Models) -> dict[str, str]:
    """For each model and alias, its key in `models.prices`. A model without a price of its own takes its alias's."""
    keys = {name: name for name in models.prices}
    for alias, model in models.aliases.items():
        if key := next((name for name in (model, alias) if name in models.prices), None):
            keys.setdefault(model, key)
            keys.setdefault(alias, key)
    return keys


def _undercut(model: str, entry: PriceEntry, floor: Tariff) -> Undercut | None:
    own, least = entry.price.tariff(model).card(STANDARD, 0), floor.card(STANDARD, 0)
    for rate in _RATES:
        field = f"{rate}_per_mtok"
        left_to_the_table = getattr(entry, field) is None and not floor.complete
        if getattr(own, rate) < getattr(least, rate) and not left_to_the_table:
            usd, least_usd = (show(to_usd(getattr(card, rate)).normalize()) for card in (own, least))
            whose = "the baseline's" if floor.complete else "the listed"
            return Undercut(field, f"{field} would be {usd} for {model}, below {whose} {least_usd}")
    return None
