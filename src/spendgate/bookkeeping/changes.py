"""A named budget's settings and their changes, in words."""

import time
from collections.abc import Iterator, Sequence

from spendgate.budgets.amounts import Limit, dollars
from spendgate.budgets.store.admin import Change
from spendgate.budgets.store.balances import BudgetSettings, ChildDefaults


def amount_text(limit: Limit, amount: int | None) -> str:
    return "none" if amount is None else dollars(amount) if limit is Limit.USD else f"{amount:,}"


def moment_text(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def change_text(before: BudgetSettings | None, after: BudgetSettings | None) -> str:
    if after is None:
        return "removed"
    old, new = described(before or BudgetSettings()), described(after)
    differing = [name for name in new if new[name] != old[name]]
    if before is None:
        return "created with " + ", ".join(f"{name} {new[name]}" for name in differing)
    return ", ".join(f"{name} {old[name]} → {new[name]}" for name in differing) or "unchanged"


def described_changes(changes: Sequence[Change]) -> Iterator[tuple[Change, str]]:
    before = None
    for change in changes:
        yield change, change_text(before, change.settings)
        before = change.settings


def described(settings: BudgetSettings) -> dict[str, str]:
    """Each setting by the name that users know."""
    child = settings.child_defaults or ChildDefaults()
    return {
        **{limit.setting: amount_text(limit, settings.caps[limit]) for limit in Limit},
        "per": settings.per or "none",
        "timezone": settings.timezone,
        "parent": settings.parent or "none",
        "models": ",".join(settings.models or ["any"]),
        **{f"child_{limit.setting}": amount_text(limit, child.caps[limit]) for limit in Limit},
        "child_per": child.per or "none",
    }
