"""Creating, changing and removing named budgets. No change forgets a call."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import msgspec

from spendgate.budgets.amounts import Amount
from spendgate.budgets.periods import period_at
from spendgate.budgets.store.balances import AMOUNT, NAME, BudgetSettings, read_settings
from spendgate.budgets.store.database import decoding
from spendgate.budgets.store.transaction import CHARGED_TO, Totals, Transaction, decode_entry, encode
from spendgate.errors import UsageError

BLOCK_NAME = re.compile(r"block/[^/]*-[0-9a-f]{16}(?=/|$)")
"""That of the budget which stands for a Python block that a run paused in. Stores may also have children of one."""


class Change(NamedTuple):
    at: float
    by: str
    settings: BudgetSettings | None  # As the change left them; None if it removed the budget.


def find_budget(transaction: Transaction, name: str) -> BudgetSettings | None:
    return read_settings(transaction.database, [name]).get(name)


def require_budget(transaction: Transaction, name: str) -> BudgetSettings:
    if (settings := find_budget(transaction, name)) is None:
        raise UsageError(
            f"there is no budget named {name!r} in {transaction.database.name}; "
            "`spendgate budget list` shows those that exist, and `spendgate budget set` creates one"
        )
    return settings


def new_block_name(block: str) -> str:
    slug = "-".join(re.findall(r"\w+", block))
    return f"block/{slug[:24]}-{os.urandom(8).hex()}"


def all_budgets(transaction: Transaction) -> dict[str, BudgetSettings]:
    """Apart from those that stand for blocks, which no person manages."""
    names = [name for (name,) in transaction.database.execute("SELECT name FROM budgets") if not BLOCK_NAME.match(name)]
    return dict(sorted(read_settings(transaction.database, names).items()))


def changes(transaction: Transaction, name: str) -> list[Change]:
    """Oldest first. A removed budget still has them."""
    if not NAME.fullmatch(name):
        return []
    rows = transaction.database.execute("SELECT change FROM changes WHERE budget = ? ORDER BY number", (name,))
    with decoding(transaction.database, name):
        return [msgspec.json.decode(text, type=Change) for (text,) in rows]


def set_budget(transaction: Transaction, name: str, settings: BudgetSettings, by: str = "") -> None:
    """Create or change a budget. Its calls so far stay on its record, and on that of the ancestors that it had."""
    _check(transaction, name, settings)
    before = find_budget(transaction, name)
    if before == settings:
        return
    caps, per, timezone, parent, models, child_defaults = settings
    transaction.database.execute("DELETE FROM budgets WHERE name = ?", (name,))
    transaction.database.execute(
        "INSERT INTO budgets VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (name, parent, per, timezone, *caps, models and encode(models), child_defaults and encode(child_defaults)),
    )
    if (before.per, before.timezone) != (per, timezone) if before else _has_existed(transaction, name):
        with decoding(transaction.database, name):
            _recount(transaction, name, settings)
    _record(transaction, name, Change(transaction.now, by, settings))


def create_children(transaction: Transaction, names: Iterable[str]) -> list[str]:
    """Create each `PARENT/CHILD` that has never existed and whose parent has child defaults. Returns those created.

    A budget that was removed stays removed.
    """
    created = []
    for name in names:
        parent, _, child = name.rpartition("/")
        above = find_budget(transaction, parent) if child else None
        if above and (defaults := above.child_defaults) and not _has_existed(transaction, name):
            settings = BudgetSettings(defaults.caps, defaults.per, above.timezone, parent)
            set_budget(transaction, name, settings, f"the defaults of {parent}")
            created.append(name)
    return created


def remove_budget(transaction: Transaction, name: str, by: str = "") -> int:
    """Stop all spending from a budget, and return how many tokens that revoked. Setting it again resumes its record."""
    database, now = transaction.database, transaction.now
    require_budget(transaction, name)
    if children := database.execute("SELECT name FROM budgets WHERE parent = ? ORDER BY name LIMIT 3", (name,)):
        raise UsageError(
            f"{name!r} is the parent of other budgets, such as {', '.join(repr(child) for (child,) in children)}; "
            "remove those first, or give them another --parent"
        )
    database.execute("DELETE FROM budgets WHERE name = ?", (name,))
    _record(transaction, name, Change(now, by, None))
    revoked = database.execute(
        "UPDATE tokens SET revoked = ? WHERE budget = ? AND revoked IS NULL RETURNING digest", (now, name)
    )
    return len(revoked)


def _has_existed(transaction: Transaction, name: str) -> bool:
    query = "SELECT 1 FROM changes WHERE budget = ? UNION ALL SELECT 1 FROM spend WHERE budget = ? LIMIT 1"
    return bool(NAME.fullmatch(name) and transaction.database.execute(query, (name, name)))


def _check(transaction: Transaction, name: str, settings: BudgetSettings) -> None:
    if not NAME.fullmatch(name) or name.lower() == "none":
        raise UsageError(
            f"{name[:120]!r} cannot name a budget: use up to 100 letters, digits and . _ - + : / @, "
            "starting with a letter or digit, and not the word `none`"
        )
    if settings.parent is None:
        if all(cap is None for cap in settings.caps):
            raise UsageError(f"{name!r} would limit nothing; give it a limit such as --max-usd 20, or a --parent")
    elif name == settings.parent or name in read_settings(transaction.database, [settings.parent]):
        raise UsageError(f"under {settings.parent!r}, {name!r} would be its own ancestor; choose another --parent")
    else:
        require_budget(transaction, settings.parent)


def _recount(transaction: Transaction, name: str, settings: BudgetSettings) -> None:
    """Count the budget's calls again, each in the new period that contains the moment when it was held."""
    database = transaction.database
    start = period_at(transaction.now, settings.per, settings.timezone).start
    sums = ", ".join(f"COALESCE(SUM({field}), 0)" for field in Amount._fields)
    (spent,) = database.execute(f"SELECT {sums} FROM summary WHERE slot >= ? AND {CHARGED_TO}", (start, f" {name} "))
    held: Totals = defaultdict(Amount)
    if database.execute("DELETE FROM held WHERE budget = ? RETURNING owner", (name,)):
        holds = database.execute(f"SELECT call_id, owner, entry, {AMOUNT} FROM holds WHERE budget = ?", (name,))
        for call_id, owner, entry, *amount in holds:
            period = period_at(decode_entry(entry).at, settings.per, settings.timezone).start
            database.execute("UPDATE holds SET period = ? WHERE call_id = ? AND budget = ?", (period, call_id, name))
            held[name, period, owner] = held[name, period, owner].plus(Amount._make(amount))
    database.execute("DELETE FROM spend WHERE budget = ?", (name,))
    transaction.add_spend(defaultdict(Amount, {(name, start): Amount._make(map(int, spent))}))
    transaction.add_held(held)
    # A credit in the new period may be for calls before it, and must not make room beyond the cap.
    by_slot = database.execute(
        f"SELECT SUM(nano_usd) FROM summary WHERE slot >= ? AND {CHARGED_TO} GROUP BY slot ORDER BY slot",
        (start, f" {name} "),
    )
    dead_nano = transaction.lineages([name])[name].balance.spent.nano_usd - int(spent[0])
    lowest_nano = min(accumulate((int(nano_usd) for (nano_usd,) in by_slot), initial=dead_nano))
    if lowest_nano < 0:
        transaction.add_spend({(name, start): Amount(nano_usd=-lowest_nano)})


def _record(transaction: Transaction, name: str, change: Change) -> None:
    transaction.database.execute(
        "INSERT INTO changes SELECT ?, COALESCE(MAX(number), 0) + 1, ? FROM changes WHERE budget = ?",
        (name, encode(change), name),
    )
