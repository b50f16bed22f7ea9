"""The gate: every call, from any way in, gets its hold here and gives it back here."""

import os
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from spendgate.budgets.admission import Granted, NoRoom, Wait, decide, is_cramped
from spendgate.budgets.amounts import Amount, Caps, Limits
from spendgate.budgets.records import UNSENT, Entry
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, SpendgateError
from spendgate.gate import named, refusals
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.events import Held, LimitsChanged, Refused, Settled, Waited, WaitingAtCap
from spendgate.gate.policy import PolicyCheck
from spendgate.gate.reservation import Cramped, Place, Reservation
from spendgate.gate.waiting import Waiting

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store
    from spendgate.metering.interface import Quote

Answer = Hold | Exception | WaitingAtCap | None
"""The last two leave the call waiting: for a raise, or else for a worker or for other calls' holds."""


class Gate:
    """A process has one, `GATE`. Its lock guards every budget's figures, and is never held across I/O."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.waiting = Waiting(self.lock, self._round)
        self._granted: dict[Reservation, None] = {}  # Not yet handed over, as an allowance must cover them first.

    def reserve(
        self,
        budget: Budget,
        quote: "Quote",
        *,
        place: Place | None = None,
        alone: bool = False,
        may_wait: bool = True,
        may_tighten: bool = False,
        provider: str = "",
        held_upstream: Collection[Budget] = (),
    ) -> Reservation:
        """Ask for a hold on the call's worst case. The result is a future `Hold`.

        - `alone`: no other call runs beside it, so it may take all the room that is left.
        - `may_wait`: for calls in flight to settle, or for a limit to be raised, in place of a refusal.
        - `may_tighten`: if there is little room, the answer is `Cramped`.
        - `provider`: its name, for the call's entry.
        - `held_upstream`: named budgets that a gateway nearer the provider charges. They are left out, with ancestors.
        """
        budget.refuse_if_forked()
        reservation = Reservation(
            budget, quote, place or Place(), alone, may_wait, may_tighten, provider, held_upstream, self._withdraw
        )
        try:
            with self.lock:
                answer = self._decide(reservation, None, time.time())
            self._deliver(reservation, answer)
        except BaseException:
            reservation.cancel()
            raise
        return reservation

    def _decide(self, reservation: Reservation, store: "Store | None", now: float) -> Answer:
        """Decide under the lock, if `store` is the one that the call needs. If not, pass it to that store's worker."""
        waiting = self.waiting
        try:
            if (needed := reservation.budget.store_of_holds()) is not store:
                waiting.submit(reservation, needed)
                return None
            chain = reservation.chain()
            verdict = self._verdict(reservation, chain, now)
            if isinstance(verdict, Granted) and waiting.lines and reservation.may_wait:
                verdict = waiting.line_ahead(reservation, chain) or verdict
            if not isinstance(verdict, Granted):
                waiting.keep(reservation, store, line=verdict if isinstance(verdict, Budget) else None)
                return None if isinstance(verdict, Budget) else verdict
            answer: Answer = (hold := reservation.grant(chain, verdict.limit, now, self._release))
            if store:
                journals = [each.journal_id for each in chain if each.journal_id]
                periods = [(each.name, each.stored.period.start) for each in chain if each.is_named and each.stored]
                hold.store, hold.posting = (
                    store,
                    store.posting(hold.worst, hold.amount, tuple(journals), tuple(periods)),
                )
        except Exception as error:  # A refusal. One caller's fault, too, is no reason to fail the rest of a round.
            answer = error.with_traceback(None) if isinstance(error, SpendgateError) else error
        if reservation in waiting:
            waiting.leave(reservation)
        return answer

    def _verdict(
        self, reservation: Reservation, chain: Sequence[Budget], now: float
    ) -> Granted | Budget | WaitingAtCap:
        """Grant the call, or have it wait for the holds on a budget or for a raise. Raises a refusal, or `Cramped`."""
        budget, quote, demand = reservation.budget, reservation.quote, reservation.quote.demand
        self._require_admissible(budget, quote.model if demand.model_calls else None)
        waits_at_cap, stops, checks = False, [], []
        for each in chain:
            # Tool calls never wait for holds, as their reply still has its own. They can wait for a raise.
            waits_at_cap |= each.waits_at_cap and (reservation.may_wait or not demand.model_calls)
            if each.stop_at_nano is not None:
                stops.append((each, each.stop_at_nano))
            if each.policy:
                checks.append(PolicyCheck(each, each.policy, quote, now))
        for each, stop_nano in stops if demand.model_calls or demand.fixed_nano else ():
            if each.spent.nano_usd >= stop_nano:
                return self._at_cap(refusals.stop_reached(each, budget.step), waits_at_cap)
        if waits_at_cap and isinstance(decide(chain, generous := demand.with_generous_minimum()), NoRoom):
            demand = generous  # Only where a cap is the cause. A ledger's own assert still lowers a call.

        balances = [*chain, *(check.balance for check in checks)] if checks else chain
        verdict = decide(balances, demand, may_wait=reservation.may_wait, alone=reservation.alone, parallel=bool(stops))
        if reservation.may_tighten and is_cramped(verdict, demand, any_limit=bool(checks)):
            raise Cramped
        if isinstance(verdict, Wait):
            return [*chain, *(check.budget for check in checks)][verdict.short[-1]]
        for check in checks:
            if isinstance(verdict, Granted):  # The search for room supposes that less output never breaks an assert.
                check.require(verdict.limit)
            elif check.balance is verdict.balance:
                check.require(demand.floor(reservation.alone))
        if isinstance(verdict, Granted):
            return verdict
        return self._at_cap(refusals.exhausted(verdict, budget.step, demand.note), waits_at_cap and not verdict.reason)

    @staticmethod
    def _require_admissible(budget: Budget, model: str | None) -> None:
        """Raise whatever bars the call apart from its cost."""
        if obstacle := budget.obstacle():
            raise obstacle
        for each in budget.chain:
            if each.token_has_ended:
                raise refusals.UnknownToken
            if each.is_named and each.stored is None:
                raise refusals.removed(each.name, budget.step)
            if model is not None and (rules := each.stored or each).models is not None and not rules.allows(model):
                raise refusals.model_not_allowed(each.name, model, rules.models, budget.step)

    @staticmethod
    def _at_cap(refusal: BudgetExceeded, waits: bool) -> WaitingAtCap:
        if not waits:
            raise refusal
        return WaitingAtCap(refusal)

    def _round(self, store: "Store | None", due: list[Reservation]) -> None:
        """A worker's step. With a store it is one transaction, and no hold is handed out before that has committed."""
        answers: dict[Reservation, Answer] = {}
        budgets = [budget for each in due for budget in (each.budget, *each.held_upstream)]
        try:
            with store.transaction() if store else nullcontext() as transaction:
                update = named.read(store, transaction, budgets) if store and transaction else None
                with self.lock:
                    now = update() if update else time.time()
                    answers = {each: self._decide(each, store, now) for each in due if each in self.waiting}
                if store and transaction:
                    store.hold(transaction, [a.posting for a in answers.values() if isinstance(a, Hold) and a.posting])
        except Exception as error:  # The holds may or may not have been written. None of their calls is sent.
            answers = {each: error for each in due if each in answers or each in self.waiting}
        for reservation, answer in answers.items():
            self._deliver(reservation, answer)

    def _deliver(self, reservation: Reservation, answer: Answer) -> None:
        """Outside the lock: tell the listeners, and then the caller."""
        budget, has_left = reservation.budget, reservation.cancelled
        try:
            if answer is None or isinstance(answer, WaitingAtCap):
                if answer and not reservation.at_cap:
                    reservation.at_cap = True
                    budget.publish(answer)
                reservation.resolve(None)
            elif isinstance(answer, Exception):
                self._withdraw(reservation)
                if isinstance(answer, SpendgateError) and not has_left:
                    budget.publish(Refused(answer))
                reservation.resolve(answer)
            elif not has_left:
                if reservation.place.waited or reservation.at_cap:
                    budget.publish(Waited(time.monotonic() - reservation.place.since, reservation.at_cap))
                budget.publish(Held(answer))
                self._granted[reservation] = None
                self._hand_over(reservation)
        except Exception as error:  # From a listener.
            self._withdraw(reservation)
            reservation.resolve(error)

    def _hand_over(self, reservation: Reservation) -> None:
        """Give the caller its hold if every allowance covers it. If not, it waits for `set_allowance`."""
        with self.lock:
            answer: Hold | SpendgateError | None = reservation.hold
            for each in reservation.budget.chain:
                if each.allowance and not each.allowance.admits(each.spent.plus(each.held)):
                    answer = reservation.budget.obstacle()
            if answer is None or reservation not in self._granted:  # Another thread may have dealt with it.
                return
            del self._granted[reservation]
        if isinstance(answer, Hold):
            reservation.resolve(answer)
        else:
            self._deliver(reservation, answer)

    def _withdraw(self, reservation: Reservation) -> None:
        with self.lock:
            reservation.cancelled = True
            self._granted.pop(reservation, None)
            self.waiting.leave(reservation)
        if reservation.hold:
            reservation.hold.settle(UNSENT)

    def _release(self, hold: Hold, entry: Entry, charged: Amount) -> None:
        """Book a settlement. If Ctrl-C interrupts this, a second call completes it."""
        with self.lock:
            if hold.released:
                return
            hold.entry = entry
            for each in hold.chain:
                if hold in each.holds:  # Ctrl-C cannot come between these three changes, as no call does.
                    each.held, each.spent = each.held.minus(hold.amount), each.spent.plus(charged)
                    del each.holds[hold]
                if entry.breach and not (each.is_named or each.token):  # Those have other users, who go on.
                    each.stopped = refusals.breached(each.name, entry, hold.amount)
            if hold.store and hold.posting and hold.store.settle(replace(hold.posting, entry=entry, amount=charged)):
                self.waiting.worker(hold.store).wake()
            if self.waiting.lines:
                self.waiting.room_freed(hold.chain)
            hold.released = True
        hold.tell(hold.chain[0].publish, Settled(hold, entry))

    def set_limits(self, budget: Budget, limits: Limits) -> None:
        """Change the limits of a budget that this process keeps. Its deadline still counts from its start."""
        with self.lock:
            if budget.expires is not None and budget.deadline is not None and limits.deadline is not None:
                budget.expires += (limits.deadline - budget.deadline).total_seconds()
                budget.deadline = limits.deadline
            budget.caps = limits.caps
        budget.publish(LimitsChanged(budget.name))
        with self.lock:
            for each in (waiting := self.waiting_under(budget)):
                each.at_cap = False  # If it still has no room, the listeners are told again.
            self.waiting.decide_again(waiting)

    def set_allowance(self, budget: Budget, allowance: Caps | None, fault: SpendgateError | None) -> None:
        """The budget's ledger has been synced with this allowance, or could not be written."""
        with self.lock:
            budget.allowance, budget.fault = allowance, fault
        for reservation in list(self._granted):
            self._hand_over(reservation)

    def stop(self, budget: Budget, why: BudgetExceeded) -> None:
        """Admit nothing more under this budget, and refuse the calls that wait."""
        with self.lock:
            budget.stopped = budget.stopped or why
            self.waiting.decide_again(self.waiting_under(budget))
        for reservation in list(self._granted):
            self._hand_over(reservation)

    def refresh(self, budget: Budget) -> None:
        """Read the named budgets in its chain from their store, so that `left` is current. Blocks."""
        if any(each.is_named for each in budget.chain) and (store := budget.store_of_holds()):
            with store.transaction() as transaction:
                update = named.read(store, transaction, [budget])
                with self.lock:
                    update()

    def waiting_under(self, budget: Budget | None = None) -> list[Reservation]:
        """The calls that wait for room or for a raise: all, or those under this budget."""
        with self.lock:
            waiting = [each for each in self.waiting if each.line or each.at_cap]
        return [each for each in waiting if budget is None or budget in each.budget.chain]


GATE = Gate()
os.register_at_fork(after_in_child=GATE.reset)
