"""Keeps a live run's ledger file: enters each call, moves its allowance on, and undoes what others do to it."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from spendgate.budgets.amounts import NOTHING, Amount, Caps, Limit, Limits
from spendgate.budgets.records import Entry
from spendgate.budgets.store.url import Location
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, LedgerError
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.events import Held, Settled
from spendgate.gate.gate import GATE
from spendgate.ledger import files
from spendgate.ledger.facts import LimitRaise, RunFacts
from spendgate.ledger.run import RunLedger
from spendgate.runs.journal import CallEnded, CallHeld, FactsChanged, Journal, LedgerCopy
from spendgate.runs.recovery import recover
from spendgate.runs.status_file import live_runs, unwritable_state

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

INTERVAL_S = 0.4
BYTES_PER_S = 1_000_000  # A large ledger is rewritten less often, unless its allowance must move on.
SHARE = 50  # The allowance's margin is one part in so many of the cap.
_UNCAPPED_MARGIN_NANO = 50_000_000


class LedgerWriter:
    """Takes the ledger over, recovering it if its last run died. Nothing else is written before `follow`."""

    def __init__(
        self, path: Location, limits: Limits, run_id: str, started: float, store: "Callable[[], Store]"
    ) -> None:
        self.path = os.path.realpath(path)
        self.recovery_note: str | None = None
        self._run_id = run_id
        self._lock = threading.RLock()  # For the ledger, the journal and the calls. Taken after the gate's.
        self._writing = threading.RLock()  # Taken before the gate's.
        self._in_flight: dict[Hold, None] = {}
        self._ended: dict[Hold, None] = {}  # Settled, and not yet in the ledger.
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_stale = self._allowance_is_low = self._closing = False
        self._written: tuple[int, ...] | None = None
        self._next_rewrite = 0.0
        with ExitStack() as stack:
            self.claim = files.claim(self.path)
            stack.callback(self.claim.release)
            if any(status.ledger == self.path for status in live_runs()):  # Its agent has deleted the lock file.
                raise LedgerError(f"{path} belongs to a run that is still going; wait for it, or name another ledger")
            name = os.path.basename(self.path)
            self.ledger = RunLedger(files.read(self.path), limits, run_id=run_id, started=started, name=name)
            if self.ledger.unclosed:
                self.recovery_note = recover(self.path, store)
                self.ledger = RunLedger(files.read(self.path), limits, run_id=run_id, started=started, name=name)
            self._cleanup = stack.pop_all()

    def follow(self, budget: Budget, facts: RunFacts) -> None:
        """Write the run's opening row, and from now on each call of this budget. The run keeps `facts` current."""
        self._budget, self.facts, self._plan = budget, facts, AllowancePlan(budget)
        self._steps = self.ledger.steps
        budget.policy = self._objection if self.ledger.has_policy else None
        try:
            self.journal = Journal(self._run_id)
        except OSError as error:
            raise unwritable_state(error) from error
        self._cleanup.callback(lambda: self.journal.close(remove=self._written is None))
        self.write(copy=True)
        budget.listen(self._hear, Held | Settled)

    def start(self) -> None:
        self._thread = threading.Thread(target=self._keep, name="spendgate-ledger", daemon=True)
        self._thread.start()

    def raise_limits(self, limits: Limits, who: str, at: float, others: Sequence[LimitRaise]) -> None:
        """Record a raise. No call can use it before that is on disk, as the allowance has to move on first."""
        with self._writing:
            with self._lock:
                self._enter_ended()
                self.ledger.raise_limits(limits, who, at, others)
            with suppress(LedgerError):  # The budget has it as its fault, until a rewrite succeeds.
                self.write(copy=True)

    def close(self) -> None:
        """The last rewrite. Calls in flight stand at their worst case. If it fails, the journal stays for recovery."""
        self._closing = True
        self._wakes.put(None)
        if self._thread:
            self._thread.join()
        with self._cleanup, self._writing:
            with GATE.lock, self._lock:
                self._budget.stop_listening(self._hear)
                self._ended |= self._in_flight | self._budget.holds
                self._in_flight.clear()
                self._enter_ended()
                self.ledger.facts = self.facts
                self.ledger.end("closed")
                chunks = self.ledger.render()
            files.replace(self.path, chunks)
            self._written = None

    def release(self) -> None:
        """Let go of the ledger as it is."""
        self._cleanup.close()

    def _hear(self, event: Held | Settled) -> None:
        with self._lock:
            if isinstance(event, Held) and not event.hold.entry:
                self.journal.write(CallHeld(id(event.hold), event.hold.worst))
                self._in_flight[event.hold] = None
                if self._plan.note_holds():
                    self._allowance_is_low = True
                    self._wakes.put(None)
            elif isinstance(event, Settled) and event.hold in self._in_flight:
                self.journal.write(CallEnded(id(event.hold), event.entry))
                self._ended[event.hold] = None
                del self._in_flight[event.hold]

    def _objection(self, projected: Sequence[Entry]) -> str | None:
        """The budget's policy. A hold that has settled counts, though its event may still be on its way."""
        with self._lock:
            self._enter_ended()
            unheard = [hold.entry for hold in self._in_flight if hold.entry and hold.entry.state != "unsent"]
            return self.ledger.objection([*unheard, *projected])

    def _enter_ended(self) -> None:
        ended, self._ended = self._ended, {}
        for hold in ended:
            if (entry := hold.entry or hold.worst).state != "unsent":
                self._steps += entry.steps
                self.ledger.add(replace(entry, step=self._steps))
                self._is_stale = True

    def _keep(self) -> None:
        while not self._closing:
            try:
                self.step()
            except Exception as error:  # Such as MemoryError. Calls that wait for the allowance must not wait for ever.
                fault = LedgerError(f"no call is sent while the ledger cannot be written: {type(error).__name__}")
                GATE.set_allowance(self._budget, self._budget.allowance, fault)
            with suppress(Empty):
                self._wakes.get(timeout=INTERVAL_S)

    def step(self) -> None:
        """Rewrite the file if its allowance is low, if it is not as we left it, or if it is out of date and due."""
        budget, is_due = self._budget, time.monotonic() >= self._next_rewrite
        if is_due:
            self._next_rewrite = time.monotonic() + INTERVAL_S
            self._plan.forget_earlier_holds()
        with self._lock:
            self._enter_ended()  # So that their holds are freed, however seldom a large ledger is rewritten.
        is_stale = self._is_stale or self.facts != self.ledger.facts or self._has_excess()
        was_touched = self._signature() != self._written or not self.claim.is_in_place
        if self._allowance_is_low or budget.fault or was_touched or (is_due and is_stale):
            with suppress(LedgerError):  # The budget has it as its fault, until a rewrite succeeds.
                self.write()

    def _has_excess(self) -> bool:
        """Whether the allowance still has room for holds that are no longer made."""
        with GATE.lock:
            return not self._budget.holds and self._plan.allowance() != self._budget.allowance

    def write(self, *, copy: bool = False) -> None:
        """With `copy`, the journal gets the file too, for the watchdog to restore."""
        budget = self._budget
        with self._writing:
            with GATE.lock:
                self._allowance_is_low = False
                planned, used = self._plan.allowance(), budget.spent.plus(budget.held)
                self._plan.stated(planned)
                # Until the new file is synced, either may be the one on disk.
                budget.allowance = Limits.of(planned).tightest(Limits.of(budget.allowance or planned)).caps
            with self._lock:
                self._enter_ended()
                if (facts := self.facts) != self.ledger.facts:
                    self.journal.write(FactsChanged(facts))
                self.ledger.facts, self.ledger.allowance = facts, _of_this_run(planned, used, self.ledger.spent)
                chunks, self._is_stale = self.ledger.render(), False
                if copy:
                    self.journal.write(LedgerCopy(b"".join(chunks)))
            try:
                files.replace(self.path, chunks)
            except LedgerError as error:
                fault = LedgerError(f"no call is sent while the ledger cannot be written: {error}")
                GATE.set_allowance(budget, budget.allowance, fault)
                raise
            self._written = self._signature() or ()
            self._next_rewrite = time.monotonic() + max(INTERVAL_S, sum(map(len, chunks)) / BYTES_PER_S)
            if full := self.ledger.full:
                details: dict[str, object] = {"budget": budget.name, "limit": "ledger"}
                GATE.stop(budget, BudgetExceeded(f"refused at step {budget.step}: {full}", details))
            GATE.set_allowance(budget, planned, None)

    def _signature(self) -> tuple[int, ...] | None:
        try:
            stat = os.lstat(self.path)
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_ctime_ns


class AllowancePlan:
    """The spend, the most that was held lately, and a margin; never more than the cap.

    It bounds dollars and whatever else the ledger limits. A call within it waits for no disk.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._peak = self._earlier_peak = NOTHING
        self._renew_past = Caps(0)

    def note_holds(self) -> bool:
        """After a grant. Returns whether half the margin is gone, so that the allowance should move on."""
        budget = self._budget
        self._peak = self._peak.highest(budget.held)
        return not self._renew_past.admits(budget.spent.plus(budget.held))

    def forget_earlier_holds(self) -> None:
        """After two of these with nothing in flight, only the margin is left."""
        self._earlier_peak, self._peak = self._peak, self._budget.held

    def allowance(self) -> Caps:
        """The one to state now. Called under the gate's lock."""
        return Caps._make(map(self._allowance, Limit))

    def stated(self, allowance: Caps) -> None:
        self._renew_past = Caps._make(
            most if most is None or most == cap else most - (self._margin(limit) or 0) // 2
            for limit, most, cap in zip(Limit, allowance, self._budget.caps, strict=True)
        )

    def _allowance(self, limit: Limit) -> int | None:
        if (margin := self._margin(limit)) is None:
            return None
        cap, spent, held = self._budget.caps[limit], self._budget.spent[limit], self._budget.held[limit]
        if self._budget.policy:  # Anything beyond what its asserts admitted could break them, if it were charged.
            return spent + held
        wanted = spent + max(held, self._peak[limit], self._earlier_peak[limit]) + margin
        return wanted if cap is None else max(min(wanted, cap), spent + held)

    def _margin(self, limit: Limit) -> int | None:
        budget = self._budget
        if budget.policy:  # A ledger's own asserts may limit anything, by any amount.
            return 0
        if (cap := budget.caps[limit]) is not None:
            return cap // SHARE
        if limit is not Limit.USD:
            return None
        above = budget.left(limit)
        return above.cap // SHARE if above else max(_UNCAPPED_MARGIN_NANO, budget.spent.nano_usd // SHARE)


def _of_this_run(allowance: Caps, used: Amount, at_opening: Amount) -> Amount:
    """What no limit bounds stands at its present figure."""
    whole = Amount._make(now if most is None else most for most, now in zip(allowance, used, strict=True))
    return whole.minus(at_opening).highest(NOTHING)
