"""Named budgets, which a store keeps for every process that shares it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from threading import Lock
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from spendgate.budgets.amounts import NOTHING
from spendgate.gate.budget import Budget

if TYPE_CHECKING:  # A run without a named budget never loads the store.
    from spendgate.budgets.store.store import Store
    from spendgate.budgets.store.transaction import Transaction

_known: WeakValueDictionary[tuple[int, Store, str], Budget] = WeakValueDictionary()
_locks: dict[int, Lock] = {}  # By process, as a forked child may have copied one that was held.


def named_budget(store: Store, name: str) -> Budget:
    """This process's one `Budget` for that name. It has no figures until the store has been read."""
    with _locks.setdefault(pid := os.getpid(), Lock()):
        if (budget := _known.get((pid, store, name))) is None:
            budget = Budget(name, steps=0)
            budget.store, budget.is_named = store, True
            _known[pid, store, name] = budget
        return budget


def pinned_copy(named: Budget) -> Budget:
    """A named budget as it stands now, kept in memory so that no change to the store gives a run more."""
    copy = Budget(f"{named.name}, as this run found it", named.limits, spent=named.spent)
    copy.resets, copy.stored = named.resets, named.stored
    return copy


def read(store: Store, transaction: Transaction, budgets: Iterable[Budget]) -> Callable[[], float]:
    """Read the named budgets in these budgets' chains, and their tokens.

    Call the result under the gate's lock. It brings them all up to date, and returns the store's time.
    """
    chains = dict.fromkeys(each for budget in set(budgets) for each in budget.chain)
    named = {each.name: each for each in chains if each.is_named}
    found = transaction.lineages(named)
    live_tokens = transaction.live_tokens([each.token.digest for each in chains if each.token])
    named |= {name: named_budget(store, name) for name in found.keys() - named.keys()}

    def update() -> float:
        for name, budget in named.items():
            budget.stored = stored = found.get(name)
            budget.parents = (named[stored.parent],) if stored and stored.parent else ()
            if stored:
                balance = stored.balance
                budget.caps, budget.spent, budget.held = balance.caps, balance.spent, balance.held
                budget.resets = balance.resets
        for each in chains:
            each.token_has_ended = each.token is not None and each.token.digest not in live_tokens
            pinned = None if each.is_named else each.stored
            if pinned and transaction.now >= pinned.period.end and (stored := found.get(pinned.balance.name)):
                each.stored, each.spent, each.resets = stored, NOTHING, stored.period.resets
        return transaction.now

    return update
