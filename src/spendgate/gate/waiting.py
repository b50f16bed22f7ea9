"""The calls that have no answer yet: which worker decides each, when, and in what order."""

import time
from bisect import bisect_left, insort
from collections.abc import Iterable
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from spendgate.gate.budget import Budget
from spendgate.gate.reservation import Reservation
from spendgate.gate.worker import Round, Worker

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

PASS_AFTER_S = 1.0
MAX_PASSES = 32
REVIEW_S = 1.0  # Every waiting call is decided again at least this often.
_POLL_S = 0.05  # Another process's settlement wakes nobody here, so the first in line asks the store this often.
_FRONT = 16  # A settlement has only so many decided again, so its cost does not grow with the line.


class Waiting(dict[Reservation, Worker]):
    """The gate's lock guards it. A call that waits for holds to settle is also in the line of their budget."""

    def __init__(self, lock: RLock, decide: Round) -> None:
        self.lines: dict[Budget, list[Reservation]] = {}  # Each in order of arrival.
        self._lock, self._decide = lock, decide
        self._workers: WeakValueDictionary[Store | None, Worker] = WeakValueDictionary()

    def worker(self, store: "Store | None") -> Worker:
        return self._workers.get(store) or self._workers.setdefault(store, Worker(store, self._lock, self._decide))

    def submit(self, reservation: Reservation, store: "Store | None") -> None:
        """Have that store's worker decide the call."""
        self[reservation] = worker = self.worker(store)
        worker.decide_now(reservation)

    def keep(self, reservation: Reservation, store: "Store | None", line: Budget | None) -> None:
        """Leave the call waiting: in the line of a budget, or else for a raise."""
        self[reservation] = worker = self.worker(store)
        self._move(reservation, line)
        seconds = min(REVIEW_S, reservation.budget.time_left() or REVIEW_S)
        if line and (first := self.lines[line][0]) is reservation:
            seconds = min(seconds, _POLL_S if store else REVIEW_S)
        elif line and (until_it_may_pass := first.place.since + PASS_AFTER_S - time.monotonic()) > 0:
            seconds = min(seconds, until_it_may_pass)
        worker.decide_in(reservation, seconds)

    def leave(self, reservation: Reservation) -> None:
        self._move(reservation, None)
        self.pop(reservation, None)

    def decide_again(self, reservations: Iterable[Reservation]) -> None:
        for reservation in reservations:
            self[reservation].decide_now(reservation)

    def room_freed(self, budgets: Iterable[Budget]) -> None:
        self.decide_again(each for budget in budgets for each in self.lines.get(budget, [])[:_FRONT])

    def line_ahead(self, reservation: Reservation, chain: Iterable[Budget]) -> Budget | None:
        """For a call that fits: a budget on which an earlier call must go first. If there is none, it passes them.

        It may pass a call that has waited for a second, as the call in flight that this one waits for may be silent.
        """
        firsts = {budget: line[0] for budget in chain if (line := self.lines.get(budget))}
        ahead = {budget: first.place for budget, first in firsts.items() if first < reservation}
        for budget, place in ahead.items():
            if time.monotonic() - place.since < PASS_AFTER_S or place.times_passed >= MAX_PASSES:
                return budget
        for place in ahead.values():
            place.times_passed += 1
        return None

    def _move(self, reservation: Reservation, new: Budget | None) -> None:
        if (old := reservation.line) is new:
            return
        if old:
            line = self.lines.get(old, [])
            with suppress(ValueError):  # Ctrl-C came as it was joining.
                del line[line.index(reservation, bisect_left(line, reservation))]
            if not line:
                self.lines.pop(old, None)
            self.room_freed([old])
        reservation.line = new
        if new:
            reservation.place.waited = True
            insort(self.lines.setdefault(new, []), reservation)
