"""Moving a block's caps into the store, so that runs which paused inside it keep to them wherever they go on.

The block gets a named budget as a further parent. Whoever spends from that budget keeps a child under it, and the last
to leave removes it. A removed budget keeps its record, so a later answer sets it again.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from spendgate.budgets.amounts import NO_CAPS
from spendgate.budgets.periods import FOREVER
from spendgate.budgets.store import admin
from spendgate.budgets.store.balances import BudgetSettings
from spendgate.budgets.store.sqlite import MEMORY
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import Posting, Transaction
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, DeadlineExceeded, StoreError, UsageError
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.gate.named import named_budget
from spendgate.runs.run import Run, store_for

_AUTHOR = "a run that waits for approval"


@dataclass
class _Sharing:
    """What pauses have done to one budget. The gate's lock guards it."""

    name: str | None = None  # The named budget that stands for it.
    joined: list[Budget] = field(default_factory=list)  # The named budgets that it keeps a child under.
    remainder: Budget | None = None
    is_remainder: bool = False
    has_paused_run: bool = False


_sharing: WeakKeyDictionary[Budget, _Sharing] = WeakKeyDictionary()


def enclosing(budget: Budget) -> list[Budget]:
    """The blocks and runs that it is directly inside."""
    return [parent for parent in budget.parents if not parent.is_named]


def continuation(block: Budget) -> Budget:
    """This budget or, once it has ended, one that holds what it had left for all the runs that paused inside it."""
    with GATE.lock:
        if not isinstance(block.obstacle(), BudgetExceeded | DeadlineExceeded):
            return block
        if (sharing := _of(block)).remainder is None:
            limits, spent = block.limits._replace(deadline=None), block.spent.plus(block.held)
            parents = [continuation(each) for each in enclosing(block)]
            sharing.remainder = rest = Budget(block.name, limits, parents, spent=spent)
            rest.store, rest.prices, rest.tags = block.store, block.prices, block.tags
            rest.stop_at_nano, rest.allowed = block.stop_at_nano, block.allowed
            _sharing[rest] = _Sharing(sharing.name, is_remainder=True)
        return continuation(sharing.remainder)


def blocks_of(budget: Budget) -> tuple[str, ...]:
    """The named budgets that stand for blocks which this budget spends from."""
    with GATE.lock:
        found = [_sharing[each] for each in budget.chain if each in _sharing]
        return _unique((each.name for each in found if each.name), (b.name for each in found for b in each.joined))


def share_for_pause(run: Budget, *, durable: bool) -> tuple[str, ...]:
    """Share what could otherwise be spent twice once this run waits, and return the names that it must join again."""
    with GATE.lock:
        # A run that others paused inside will go on as a new budget, and they under what is left of the old one.
        outermost = [run] if _of(run).has_paused_run else enclosing(run) if durable else []
        blocks = list(dict.fromkeys(each for block in outermost for each in continuation(block).chain))
    if _unshared(blocks):
        _share(blocks, run, store_for([run]))
    return _unique(blocks_of(run), *map(blocks_of, blocks))


def _share(blocks: Sequence[Budget], run: Budget, store: Store) -> None:
    with store.transaction() as transaction:  # No call is admitted until this is written. If it fails, none ever is.
        with GATE.lock:
            moved = [_move(block, run, store) for block in _unshared(blocks)]
        for name, settings, spender, postings in moved:
            admin.set_budget(transaction, name, settings, _AUTHOR)
            admin.set_budget(transaction, _child(name, spender), BudgetSettings(parent=name), _AUTHOR)
            store.hold(transaction, postings)
    with GATE.lock:
        GATE.waiting.worker(store).wake()  # It renews the lease of the holds that were moved.


def _move(block: Budget, run: Budget, store: Store) -> tuple[str, BudgetSettings, Budget, list[Posting]]:
    """Send the block's calls through a new named budget. Returns what the store must be told of it."""
    _of(block).name = name = f"block/{_slug(block.name)[:24]}-{os.urandom(8).hex()}"
    spender = run if _of(block).is_remainder else block  # A remainder never closes, so the run leaves in its place.
    _join(spender, named := named_budget(store, name))
    block.parents += (named,) * (spender is not block)
    block.store = block.store or store
    periods, postings = ((name, FOREVER.start),), []
    for hold in block.holds:
        posting = hold.posting or store.posting(hold.worst, hold.amount, (), ())
        hold.store, hold.posting = store, replace(posting, budgets=posting.budgets + periods)
        postings.append(replace(posting, runs=(), budgets=periods))
    return name, BudgetSettings(block.caps.less(block.spent)), spender, postings


def join(run: Budget, names: Sequence[str], kept_in: str | None) -> None:
    """Hold a run that goes on after a pause to these blocks, until it leaves."""
    if not names:
        return
    store = store_for([run])
    with store.transaction() as transaction:
        for name in names:
            known = [change.settings for change in admin.changes(transaction, name) if change.settings]
            if not known and kept_in == MEMORY:
                raise StoreError(
                    "this run paused inside a budget block whose spend was kept in a memory:// store, which cannot be "
                    "reached from here, so it was not carried on; answer it where it paused, or cancel it, and give "
                    "such blocks a store that lasts"
                )
            if not known:
                raise StoreError(
                    f"this run paused inside a budget block whose spend is kept in {kept_in or 'another store'}, not "
                    f"in {store.database.name}, so it was not carried on; give both places the same store, through "
                    "SPENDGATE_STORE or `store=`"
                )
            admin.set_budget(transaction, name, known[-1], _AUTHOR)
            admin.set_budget(transaction, _child(name, run), BudgetSettings(parent=name), _AUTHOR)
    with GATE.lock:
        for name in names:
            _join(run, named_budget(store, name))


def close(run: Run, *, keep: bool = False) -> None:
    """Close a block or a run, and leave the named budgets that it has joined. With `keep`, the run is waiting."""
    run.close(keep=keep)
    budget = run.budget
    with GATE.lock:
        for each in budget.chain[1:] if keep else ():
            _of(each).has_paused_run = True
        if not run.closed or budget not in _sharing or not (joined := _sharing[budget].joined):
            return
        _sharing[budget].joined = []
        budget.parents = tuple(parent for parent in budget.parents if parent not in joined)
    with store_for(joined).transaction() as transaction:
        for named in joined:
            _remove_if_unused(transaction, _child(named.name, budget))
            _remove_if_unused(transaction, named.name)


def _of(budget: Budget) -> _Sharing:
    return _sharing.setdefault(budget, _Sharing())


def _join(budget: Budget, named: Budget) -> None:
    _of(budget).joined.append(named)
    budget.parents += (named,)


def _unshared(blocks: Iterable[Budget]) -> list[Budget]:
    return [each for each in blocks if each.caps != NO_CAPS and not each.is_named and not _of(each).name]


def _remove_if_unused(transaction: Transaction, name: str) -> None:
    with suppress(UsageError):  # It has a child, or is gone already.
        admin.remove_budget(transaction, name, _AUTHOR)


def _child(name: str, run: Budget) -> str:
    """A run's name ends in its id, so one that is resumed after a crash takes over the child that it left behind."""
    return f"{name}/{_slug(run.name)[-48:]}"


def _slug(text: str) -> str:
    return "-".join(re.findall(r"\w+", text))


def _unique(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
