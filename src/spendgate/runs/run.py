"""A run: a budget with a beginning, an end, a record of what befell it, and perhaps a ledger."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from spendgate.alerts import configured_alerter
from spendgate.budgets.amounts import NOTHING, UNLIMITED, Amount, Limit, Limits, nano_down, total
from spendgate.budgets.durations import seconds_since_boot
from spendgate.budgets.store.url import Location
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, DeadlineExceeded, SpendgateError, StoreError, UsageError
from spendgate.gate import named
from spendgate.gate.budget import Budget
from spendgate.gate.events import LimitsChanged, Refused, StoppedUpstream, Waited, WaitingAtCap
from spendgate.gate.gate import GATE
from spendgate.ledger.facts import BindingLimit, RunFacts
from spendgate.runs.status_file import StatusFile

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store
    from spendgate.runs.ledger_writer import LedgerWriter

CLOSED = BudgetExceeded(
    "refused: this budget has been closed; make the call before its block ends, or open a new one", {"limit": "closed"}
)

_Noted = WaitingAtCap | LimitsChanged | Waited | StoppedUpstream | Refused


class Run:
    """Made by `open_run`. Its budget's `spent` includes what its ledger began with."""

    def __init__(self, run_id: str, started: float, budget: Budget, writer: "LedgerWriter | None") -> None:
        self.id = run_id
        self.started = started
        self.budget = budget
        self.writer = writer
        self.status_file: StatusFile | None = None
        self.facts = RunFacts(tags=budget.tags, stop_at_nano=budget.stop_at_nano)
        self.last_refusal: SpendgateError | None = None  # By a limit.
        self.last_failure: SpendgateError | None = None  # Any other reason why a call was not sent.
        self.upstream_reason = ""  # Why a spendgate gateway upstream last refused a call.
        self.closed = False
        self._awaited: BudgetExceeded | None = None  # What a call has waited at, with no more room since.
        self._lock = threading.RLock()
        budget.listen(self._hear, _Noted)

    @property
    def breach(self) -> BudgetExceeded | None:
        """Set once a provider has billed past a hold."""
        stopped = self.budget.stopped
        return stopped if stopped and stopped.details.get("limit") == "breach" else None

    def set_facts(self, **fields: Any) -> None:
        """Change these fields of its `facts`, from any thread."""
        with self._lock:
            self.facts = replace(self.facts, **fields)
            if self.writer:
                self.writer.facts = self.facts

    def add_facts(self, facts: RunFacts) -> None:
        """Take over every field that is set in these."""
        unset = RunFacts()
        self.set_facts(**{name: value for name, value in asdict(facts).items() if value != getattr(unset, name)})

    def close(self, *, keep: bool = False) -> None:
        """End the run. Its ledger gets the worst case of any call still in flight, which still settles as it should.

        With `keep`, a run opened with a `key` leaves its journal for the next one under that key.
        """
        if self.closed or self.budget.pid != os.getpid():  # A forked child's copy lacks its parent's later calls.
            return
        GATE.stop(self.budget, CLOSED)
        self.closed = True
        if self._awaited:  # It has now been refused after all.
            self._hear(Refused(self._awaited))
        try:
            if self.writer:
                self.writer.close()
        finally:
            if self.status_file:
                self.status_file.withdraw()
        if (store := self.budget.store_of_holds()) and self.budget.journal_id and not keep:
            with store.transaction() as transaction:
                transaction.forget_run(self.budget.journal_id)
        elif store:
            store.flush()

    def _hear(self, event: _Noted) -> None:
        if isinstance(event, WaitingAtCap):
            self._awaited = event.error
        elif isinstance(event, LimitsChanged) or (isinstance(event, Waited) and event.at_cap):
            self._awaited = None
        elif isinstance(event, Waited):
            with self._lock:
                facts = self.facts
                self.set_facts(waited_calls=facts.waited_calls + 1, waited_s=round(facts.waited_s + event.seconds, 3))
        elif isinstance(event, StoppedUpstream):
            with self._lock:
                facts, self.upstream_reason = self.facts, event.reason or self.upstream_reason
                refused, cut = facts.upstream_refused + (not event.cut), facts.upstream_cut + event.cut
                self.set_facts(upstream_refused=refused, upstream_cut=cut)
        elif isinstance(event, Refused):
            with self._lock:
                if isinstance(event.error, BudgetExceeded | DeadlineExceeded):
                    self.last_refusal, bound = event.error, BindingLimit.of(event.error.details, self.budget.name)
                    self.set_facts(refusals=self.facts.refusals + 1, bound=bound)
                else:
                    self.last_failure = event.error
                    self.set_facts(failures=self.facts.failures + 1)


def new_run_id() -> str:
    """Sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def open_run(
    limits: Limits = UNLIMITED,
    *,
    name: str = "run",
    parents: Sequence[Budget] = (),
    shared: Sequence[str] = (),
    pin: bool = False,
    store: "Store | Location | None" = None,
    ledger: Location | None = None,
    key: str | None = None,
    run_id: str | None = None,
    spent: Amount = NOTHING,
    stop_at: Decimal | None = None,
    tags: Mapping[str, str] | None = None,
    clock: Callable[[], float] = seconds_since_boot,
    unlimited: UsageError | None = None,
) -> Run:
    """Begin a run.

    - `shared`: named budgets that it also spends from. With `pin`, never beyond their present caps.
    - `store`: where those are, and the journal of a `key`. By default it is that of its parents, or the usual one.
    - `ledger`: goes on from that file's spend and caps, which `limits` can only lower.
    - `key`: without a ledger, goes on from the spend of the run that last had this key and did not close.
    - `spent`: what it is known to have spent already, where nothing above says more.
    - `unlimited`: the error to raise if nothing at all would limit it.
    """
    for parent in parents:
        parent.refuse_if_forked()
    run_id, started, steps = run_id or new_run_id(), time.time(), None
    has_journal = key is not None and ledger is None
    own_store = store_for(parents, store) if store is not None or shared or has_journal else None
    if own_store and shared:
        parents = (*parents, *named_parents(own_store, shared, pin=pin))
    writer = None
    if ledger is not None:
        from spendgate.runs.ledger_writer import LedgerWriter  # It loads the formula language.

        writer = LedgerWriter(ledger, limits, run_id, started, lambda: store_for(parents, store))
        limits, steps = writer.ledger.limits, writer.ledger.steps
        spent = spent.highest(writer.ledger.spent)
    elif own_store and has_journal:
        with own_store.transaction() as transaction:
            journal, entries = transaction.resume_run(f"key:{key}", run_id, limits, started)
        run_id, started = journal.id, journal.started
        spent = spent.highest(total(entry.amount for entry in entries))

    run = None
    try:
        if unlimited and limits == UNLIMITED and not parents:
            raise unlimited
        budget = Budget(name, limits, parents, spent=spent, steps=steps or spent.model_calls, clock=clock)
        budget.store, budget.journal_id = own_store, run_id if has_journal else None
        budget.run_id, budget.tags, budget.stop_at_nano = run_id, tags or {}, _stop_at_nano(stop_at, budget)
        budget.store_of_holds()
        if alerter := configured_alerter():
            alerter.watch(budget)
        run = Run(run_id, started, budget, writer)
        if writer:
            run.status_file = StatusFile(run_id, started, writer.path, budget)
            writer.follow(budget, run.facts)
            writer.start()
            run.status_file.start()
        return run
    except BaseException:
        if run and run.status_file:
            run.status_file.withdraw()
        if writer:
            writer.release()
        raise


def store_for(budgets: Sequence[Budget], given: "Store | Location | None" = None) -> "Store":
    """The store that is given, else that of these budgets or their ancestors, else the usual one."""
    from spendgate.budgets.store.connections import open_store
    from spendgate.budgets.store.store import Store

    if given is not None:
        return given if isinstance(given, Store) else open_store(given)
    return next((each.store for budget in budgets for each in budget.chain if each.store), None) or open_store()


def named_parents(store: "Store", names: Sequence[str], *, pin: bool) -> list[Budget]:
    """These named budgets, as they stand. With `pin`, also their present ancestors, and a copy of each."""
    from spendgate.budgets.store import admin

    budgets = [named.named_budget(store, name) for name in names]
    with store.transaction() as transaction:
        for name in names:
            if admin.find_budget(transaction, name) is None and not admin.create_children(transaction, [name]):
                raise StoreError(f"there is no budget named {name!r}; `spendgate budget set NAME` creates one")
        update = named.read(store, transaction, budgets)
        with GATE.lock:
            update()
            lineage = list(dict.fromkeys(each for budget in budgets for each in budget.chain))
            return [*lineage, *map(named.pinned_copy, lineage)] if pin else budgets


def _stop_at_nano(stop_at: Decimal | None, budget: Budget) -> int | None:
    if stop_at is None:
        return None
    nano = nano_down(stop_at)
    caps = [cap for each in budget.chain if (cap := each.caps.nano_usd) is not None]
    if not caps:
        raise UsageError("stop_at_usd is not a hard cap, so it needs one beside it; add a max_usd above it")
    if nano > (cap := caps[0]):
        stop, most = Limit.USD.text(nano), Limit.USD.text(cap)
        raise UsageError(f"stop_at_usd, {stop}, is above the cap of {most}; lower it, or raise max_usd")
    return nano
