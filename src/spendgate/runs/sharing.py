"""Moving a block's caps into the store, so that runs which paused inside it keep to them wherever they go on.

The block gets a named budget as a further parent. That stays in the store, unlisted, as an answer may come at any time.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakSet

from spendgate.budgets.amounts import NO_CAPS
from spendgate.budgets.periods import FOREVER
from spendgate.budgets.store import admin
from spendgate.budgets.store.balances import BudgetSettings
from spendgate.budgets.store.sqlite import MEMORY
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import Posting
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, DeadlineExceeded, StoreError
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.gate.named import named_budget
from spendgate.runs.run import store_for

_AUTHOR = "a run that waits for approval"

# The gate's lock guards these.
_remainders: WeakKeyDictionary[Budget, Budget] = WeakKeyDictionary()
_in_store: WeakSet[Budget] = WeakSet()


def continuation(block: Budget) -> Budget:
    """This budget or, once it has ended, one that holds what it had left for all the runs that paused inside it."""
    with GATE.lock:
        if not isinstance(block.obstacle(), BudgetExceeded | DeadlineExceeded):
            return block
        if block not in _remainders:
            limits, parents = block.limits._replace(deadline=None), list(map(continuation, block.parents))
            _remainders[block] = rest = Budget(block.name, limits, parents, spent=block.spent.plus(block.held))
            rest.store, rest.prices, rest.tags = block.store, block.prices, block.tags
            rest.stop_at_nano, rest.allowed = block.stop_at_nano, block.allowed
            if block in _in_store:
                _in_store.add(rest)
        return continuation(_remainders[block])


def blocks_of(*budgets: Budget) -> tuple[str, ...]:
    """The named budgets that stand for blocks which these budgets spend from."""
    names = dict.fromkeys(each.name for budget in budgets for each in budget.chain if each.is_named)
    return tuple(filter(admin.BLOCK_NAME.match, names))


def share(run: Budget, outermost: Sequence[Budget]) -> tuple[str, ...]:
    """Move the caps of these budgets and their ancestors. Returns the names that the run must join when it goes on."""

    def unshared() -> list[Budget]:
        return [each for each in blocks if each.caps != NO_CAPS and not each.is_named and each not in _in_store]

    blocks = dict.fromkeys(each for block in outermost for each in continuation(block).chain)
    if unshared():
        store = store_for([run])
        # No call is admitted until this is written. If it fails, none ever is.
        with store.transaction() as transaction:
            with GATE.lock:
                moved = [_move(block, store) for block in unshared()]
            for name, settings, postings in moved:
                admin.set_budget(transaction, name, settings, _AUTHOR)
                store.hold(transaction, postings)
        with GATE.lock:
            GATE.waiting.worker(store).wake()  # It renews the lease of the holds that were moved.
    return blocks_of(run, *blocks)


def _move(block: Budget, store: Store) -> tuple[str, BudgetSettings, list[Posting]]:
    """Send the block's calls through a new named budget. Returns what the store must be told of it."""
    _in_store.add(block)
    name = admin.new_block_name(block.name)
    block.parents, block.store = (*block.parents, named_budget(store, name)), block.store or store
    periods, postings = ((name, FOREVER.start),), []
    for hold in block.holds:
        posting = hold.posting or store.posting(hold.worst, hold.amount, (), ())
        hold.store, hold.posting = store, replace(posting, budgets=posting.budgets + periods)
        postings.append(replace(posting, runs=(), budgets=periods))
    return name, BudgetSettings(block.caps.less(block.spent)), postings


def join(run: Budget, names: Sequence[str], kept_in: str | None) -> None:
    """Hold a run that goes on after a pause to these blocks."""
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
            admin.set_budget(transaction, name, known[-1], _AUTHOR)  # In case it has been removed.
    with GATE.lock:
        run.parents += tuple(named_budget(store, name) for name in names)
