"""Creating, changing and reading named budgets from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Unpack

from spendgate.bookkeeping.settings import BudgetOptions, change_budget
from spendgate.budgets.amounts import Limit, Limits, nano_down, parse_usd, to_usd
from spendgate.budgets.periods import Per
from spendgate.budgets.store import admin
from spendgate.budgets.store.balances import StoredBudget, read_balances, read_settings
from spendgate.budgets.store.connections import open_store
from spendgate.budgets.store.credits import credit_budget
from spendgate.budgets.store.transaction import Transaction
from spendgate.gate.budget import Budget
from spendgate.runs.ancestry import author, refuse_inside_a_run


@dataclass(frozen=True)
class Quantities:
    """A figure for each of the four limits. In a cap, or in what is left, `None` is unlimited."""

    usd: Decimal | None
    tokens: int | None
    model_calls: int | None
    tool_calls: int | None


@dataclass(frozen=True)
class BudgetState:
    """A named budget in its current period, as it stood when it was read."""

    name: str
    cap: Quantities
    spent: Quantities
    held: Quantities
    left: Quantities  # The least that it or any ancestor has left.
    per: Per | None
    timezone: str
    resets: datetime | None
    parent: str | None
    models: tuple[str, ...] | None
    child_cap: Quantities | None
    child_per: Per | None


class NamedBudgets:
    """The named budgets of a store: by default `SPENDGATE_STORE`, else the one in the state folder.

    Each method waits for the store, so call it from a thread in async code. Inside a run, those that change anything
    raise `UsageError`.
    """

    def __init__(self, store: str | os.PathLike[str] | None = None) -> None:
        self._store = open_store(store)

    def set(self, name: str, **options: Unpack[BudgetOptions]) -> BudgetState:
        """Create a budget, or change only the settings that are given. `None` clears one."""
        refuse_inside_a_run()
        with self._store.transaction() as transaction:
            change_budget(transaction, name, options, author())
            return _states(transaction, [name])[0]

    def get(self, name: str) -> BudgetState | None:
        """None if there is no such budget."""
        with self._store.transaction() as transaction:
            return next(iter(_states(transaction, [name])), None)

    def list(self, under: str | None = None) -> Sequence[BudgetState]:
        """Every budget, or every descendant of `under`, by name."""
        with self._store.transaction() as transaction:
            if under is not None:
                admin.require_budget(transaction, under)
            states = {state.name: state for state in _states(transaction, [*admin.all_budgets(transaction)])}
        return [state for state in states.values() if under is None or under in _ancestors(state, states)]

    def credit(self, name: str, usd: Decimal | float | str, *, why: str) -> BudgetState:
        """Give money back, as a new entry. It is at most what the budget has spent in its current period."""
        refuse_inside_a_run()
        with self._store.transaction() as transaction:
            credit_budget(transaction, name, nano_down(parse_usd(usd, "a credit")), why, author())
            return _states(transaction, [name])[0]

    def remove(self, name: str) -> None:
        """Stop all spending from a budget and revoke its tokens. Its record is kept."""
        refuse_inside_a_run()
        with self._store.transaction() as transaction:
            admin.remove_budget(transaction, name, author())


def as_budgets(stored: Mapping[str, StoredBudget]) -> dict[str, Budget]:
    """Budgets that were read with their ancestors, linked so that `Budget.left` can say what binds each."""
    budgets = {
        name: Budget(name, Limits.of(each.balance.caps), spent=each.balance.spent) for name, each in stored.items()
    }
    for name, each in stored.items():
        budgets[name].held, budgets[name].parents = each.balance.held, (budgets[each.parent],) if each.parent else ()
        budgets[name].resets = each.balance.resets
    return budgets


def _states(transaction: Transaction, names: Sequence[str]) -> list[BudgetState]:
    settings = read_settings(transaction.database, names)
    budgets = read_balances(transaction.database, transaction.now, settings)
    linked, states = as_budgets(budgets), []
    for name in filter(settings.__contains__, names):
        own, budget, child = settings[name], budgets[name], settings[name].child_defaults
        left = [found.amount if (found := linked[name].left(limit)) else None for limit in Limit]
        states.append(
            BudgetState(
                name=name,
                cap=_quantities(own.caps),
                spent=_quantities(budget.balance.spent),
                held=_quantities(budget.balance.held),
                left=_quantities(left),
                per=own.per,
                timezone=own.timezone,
                resets=datetime.fromtimestamp(budget.period.end, UTC) if own.per else None,
                parent=own.parent,
                models=own.models,
                child_cap=_quantities(child.caps) if child else None,
                child_per=child.per if child else None,
            )
        )
    return states


def _quantities(figures: Sequence[int | None]) -> Quantities:
    nano_usd, tokens, model_calls, tool_calls = figures
    return Quantities(None if nano_usd is None else to_usd(nano_usd), tokens, model_calls, tool_calls)


def _ancestors(state: BudgetState, states: Mapping[str, BudgetState]) -> list[str]:
    names = []
    while state.parent is not None:
        names.append(state.parent)
        state = states[state.parent]
    return names
