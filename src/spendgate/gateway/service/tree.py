"""How the budgets that a token may see stand: its own and, for a read-only token, all those below it."""

from collections import defaultdict
from typing import NamedTuple

from spendgate.budgets.admission import Balance
from spendgate.budgets.amounts import Limit
from spendgate.budgets.store.store import Store
from spendgate.gate import named
from spendgate.gate.budget import Budget, Left
from spendgate.gate.gate import GATE

_BUDGETS_A_TRANSACTION = 200  # Calls wait for each, so a large tree is read in parts.


class BudgetView(NamedTuple):
    """A budget at one moment."""

    balance: Balance  # Its own caps and figures.
    left: dict[Limit, Left]  # For each kind of limit, the one that binds: its own, or an ancestor's.
    parent: str | None  # None for the top of the tree, whatever is above it.
    depth: int

    @property
    def name(self) -> str:
        return self.balance.name


def read_tree(store: Store, top: str, *, with_descendants: bool) -> list[BudgetView]:
    """Each parent comes before its children. Empty if the budget has been removed."""
    places = _descendants(store, top) if with_descendants else [(top, None, 0)]
    views = []
    for start in range(0, len(places), _BUDGETS_A_TRANSACTION):
        some = places[start : start + _BUDGETS_A_TRANSACTION]
        part = {named.named_budget(store, name): (parent, depth) for name, parent, depth in some}
        with store.transaction() as transaction:
            update = named.read(store, transaction, part)
            with GATE.lock:
                update()
                views += [_view(budget, *place) for budget, place in part.items() if budget.stored]
    return views


def _view(budget: Budget, parent: str | None, depth: int) -> BudgetView:
    balance = Balance(budget.name, budget.caps, budget.spent, budget.held, budget.resets)
    left = {limit: binding for limit in Limit if (binding := budget.left(limit))}
    return BudgetView(balance, left, parent, depth)


def _descendants(store: Store, top: str) -> list[tuple[str, str | None, int]]:
    """The name, parent and depth of the budget and of each below it."""
    children = defaultdict(list)
    for name, parent in store.read("SELECT name, parent FROM budgets")[1]:
        children[parent].append(name)
    places: list[tuple[str, str | None, int]] = []
    pending: list[tuple[str, str | None, int]] = [(top, None, 0)]
    while pending:
        places.append(pending.pop())
        name, _, depth = places[-1]
        pending += [(child, name, depth + 1) for child in sorted(children.pop(name, ()), reverse=True)]
    return places
