"""Named budgets as the store keeps them, and how they stand."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import msgspec

from spendgate.budgets.admission import Balance
from spendgate.budgets.amounts import NO_CAPS, NOTHING, Amount, Caps
from spendgate.budgets.periods import Per, Period, period_at
from spendgate.budgets.store.database import Database, decoding, marks
from spendgate.errors import StoreError

NAME = re.compile(r"\w[\w.:/@+-]{0,99}")
AMOUNT = ", ".join(Amount._fields)

_BATCH = 1000  # Keys in one statement.
_T = TypeVar("_T")


class ChildDefaults(NamedTuple):
    """What a budget gives each new child."""

    caps: Caps = NO_CAPS
    per: Per | None = None


class BudgetSettings(NamedTuple):
    caps: Caps = NO_CAPS
    per: Per | None = None
    timezone: str = "UTC"
    parent: str | None = None
    models: tuple[str, ...] | None = None  # The only ones allowed, as names or patterns with `*`.
    child_defaults: ChildDefaults | None = None


class StoredBudget(NamedTuple):
    """A named budget in its current period."""

    balance: Balance
    period: Period
    parent: str | None
    models: tuple[str, ...] | None = None

    def allows(self, model: str) -> bool:
        """Whether its own list has the model. A call needs that of every budget that it counts against."""
        return self.models is None or any(fnmatchcase(model, pattern) for pattern in self.models)


_MODELS = msgspec.json.Decoder(tuple[str, ...])
_DEFAULTS = msgspec.json.Decoder(ChildDefaults)


def batches(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def read_settings(database: Database, names: Iterable[str]) -> dict[str, BudgetSettings]:
    """These budgets and their ancestors, as far as they exist."""
    found = {}
    for batch in batches([name for name in names if NAME.fullmatch(name)]):
        for name, parent, per, timezone, *caps, models, defaults in database.execute(
            f"""WITH RECURSIVE line AS (
                SELECT * FROM budgets WHERE name IN ({marks(len(batch))})
                UNION SELECT budgets.* FROM line CROSS JOIN budgets WHERE budgets.name = line.parent
            ) SELECT * FROM line""",
            batch,
        ):
            if models or defaults:
                with decoding(database, name):
                    models, defaults = models and _MODELS.decode(models), defaults and _DEFAULTS.decode(defaults)
            found[name] = BudgetSettings(Caps(*caps), per, timezone, parent, models, defaults)
    for name, settings in found.items():
        if settings.parent is not None and settings.parent not in found:
            raise StoreError(
                f"the store {database.name} has lost {settings.parent!r}, the parent of {name!r}; "
                f"create it again with `spendgate budget set {settings.parent}`"
            )
    return found


def read_balances(database: Database, now: float, budgets: dict[str, BudgetSettings]) -> dict[str, StoredBudget]:
    periods = {name: period_at(now, settings.per, settings.timezone) for name, settings in budgets.items()}
    totals = {name: [NOTHING, NOTHING] for name in budgets}  # Spent, then held.
    for batch in batches(list(budgets)):
        for name, lease_end, *amount in database.execute(
            f"""WITH wanted (name, start) AS (VALUES {marks(len(batch), "(?, ?)")})
            SELECT name, NULL, {AMOUNT} FROM wanted CROSS JOIN spend WHERE budget = name AND period = start
            UNION ALL
            SELECT name, (SELECT lease_end FROM owners WHERE id = owner), {AMOUNT}
            FROM wanted CROSS JOIN held WHERE budget = name AND period = start""",
            [value for each in batch for value in (each, periods[each].start)],
        ):
            live = lease_end is not None and lease_end > now
            totals[name][live] = totals[name][live].plus(Amount._make(amount))
    return {
        name: StoredBudget(
            Balance(name, settings.caps, totals[name][0], totals[name][1], periods[name].resets),
            periods[name],
            settings.parent,
            settings.models,
        )
        for name, settings in budgets.items()
    }
