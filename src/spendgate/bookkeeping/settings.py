"""Turning the settings that a person or a program gives into a named budget's new form."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypedDict, get_args

from spendgate.budgets.amounts import Caps, Limit, nano_down, parse_count, parse_usd
from spendgate.budgets.periods import Per, parse_timezone
from spendgate.budgets.store import admin
from spendgate.budgets.store.balances import BudgetSettings, ChildDefaults
from spendgate.budgets.store.transaction import Transaction
from spendgate.errors import UsageError

MAX_MODELS = 100

_MODEL = re.compile(r"[^\s,]{1,200}")


class BudgetOptions(TypedDict, total=False):
    """The settings of a named budget. One that is left out stays as it is, and `None` clears one."""

    max_usd: Decimal | float | str | None
    max_tokens: int | None
    max_model_calls: int | None
    max_tool_calls: int | None
    per: Per | None
    timezone: str | None
    parent: str | None
    models: Iterable[str] | None
    child_max_usd: Decimal | float | str | None
    child_max_tokens: int | None
    child_max_model_calls: int | None
    child_max_tool_calls: int | None
    child_per: Per | None


def change_budget(
    transaction: Transaction, name: str, given: Mapping[str, Any], by: str
) -> tuple[BudgetSettings | None, BudgetSettings]:
    """Apply these `BudgetOptions`, and return the budget's settings before and after."""
    if unknown := given.keys() - BudgetOptions.__annotations__.keys():
        known = ", ".join(BudgetOptions.__annotations__)
        raise UsageError(f"a budget has no setting {min(unknown)!r}; its settings are {known}")
    before = admin.find_budget(transaction, name)
    old = before or _inherited(transaction, name, given)
    old_child = old.child_defaults or ChildDefaults()
    child = ChildDefaults(_caps(old_child.caps, given, "child_"), _per(given.get("child_per", old_child.per)))
    after = BudgetSettings(
        _caps(old.caps, given, ""),
        _per(given.get("per", old.per)),
        parse_timezone(str(given["timezone"] or "UTC")) if "timezone" in given else old.timezone,
        given.get("parent", old.parent),
        _models(given["models"]) if "models" in given else old.models,
        None if child == ChildDefaults() else child,
    )
    if given.get("timezone") and after.per is None and child.per is None:
        raise UsageError("--timezone says when a period starts, and this budget has none; add --per day")
    admin.set_budget(transaction, name, after, by)
    return before, after


def _inherited(transaction: Transaction, name: str, given: Mapping[str, Any]) -> BudgetSettings:
    """What a new budget starts from: its parent's time zone and child defaults."""
    if not isinstance(name, str) or not isinstance(given.get("parent"), str | None):
        raise UsageError("a budget's name and its parent must be text, such as 'org/search'")
    parent = given["parent"] if "parent" in given else _nearest_prefix(transaction, name)
    above = admin.find_budget(transaction, parent) if parent else None
    if above is None:
        return BudgetSettings()
    defaults = above.child_defaults or ChildDefaults()
    return BudgetSettings(defaults.caps, defaults.per, above.timezone, parent)


def _nearest_prefix(transaction: Transaction, name: str) -> str | None:
    """For `org/search/carol`: `org/search` if that is a budget, else `org` if that is."""
    while name := name[:100].rpartition("/")[0]:
        if admin.find_budget(transaction, name):
            return name
    return None


def _caps(old: Caps, given: Mapping[str, Any], prefix: str) -> Caps:
    def cap(limit: Limit) -> int | None:
        setting = prefix + limit.setting
        if (value := given.get(setting)) is None:
            return None if setting in given else old[limit]
        return nano_down(parse_usd(value, setting)) if limit is Limit.USD else parse_count(value, setting)

    return Caps._make(map(cap, Limit))


def _per(value: Per | None) -> Per | None:
    if value not in (*get_args(Per), None):
        raise UsageError(f"a period is 'day', 'week' or 'month'; got {value!r}")
    return value


def _models(given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else ()
    models = tuple(dict.fromkeys(filter(None, (str(name).strip() for name in names))))
    if not 0 < len(models) <= MAX_MODELS or not all(_MODEL.fullmatch(name) and name.isprintable() for name in models):
        raise UsageError(
            f"give 1 to {MAX_MODELS} models, such as gpt-4o-mini,claude-haiku-*, each without spaces and of at most "
            "200 characters; `none` allows every model again"
        )
    return models
