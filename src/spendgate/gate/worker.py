"""The thread that decides for one store, or for the waiting calls of budgets that need none."""

import heapq
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from spendgate.errors import StoreError
from spendgate.gate.reservation import Reservation

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

_TICK_S = 0.005  # Timers that fall this close together share a round.
_RETRY_S = 0.25
_IDLE_S = 1.0

Round = Callable[["Store | None", list[Reservation]], None]


class Worker:
    """All that arrives during one round is decided in the next, so calls share a transaction as load requires.

    `lock` is the gate's. The thread starts when it is needed, and ends after a second with nothing to do.
    """

    def __init__(self, store: "Store | None", lock: threading.RLock, decide: Round) -> None:
        self._store, self._lock, self._decide = store, lock, decide
        self._due: dict[Reservation, None] = {}
        self._timers: list[tuple[float, Reservation]] = []  # A heap. Only a call's latest counts.
        self._last_transaction = 0.0
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._running = threading.Lock()

    def decide_now(self, reservation: Reservation) -> None:
        """Called under the lock, like `decide_in`."""
        self._due[reservation] = None
        self.wake()

    def decide_in(self, reservation: Reservation, seconds: float) -> None:
        reservation.due_at = time.monotonic() + seconds
        heapq.heappush(self._timers, (reservation.due_at, reservation))
        if self._timers[0][1] is reservation:
            self.wake()

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)
        if not self._running.locked():
            threading.Thread(target=self._main, name="spendgate-gate", daemon=True).start()

    def step(self) -> float | None:
        """Do what is due. Returns the seconds until more is, unless it is woken; None if nothing is."""
        with self._lock:
            while self._timers and self._timers[0][0] <= time.monotonic():
                at, reservation = heapq.heappop(self._timers)
                if at == reservation.due_at:
                    self._due[reservation] = None
            due = sorted(each for each in self._due if not (each.cancelled or each.hold))
            self._due = {}
        if due:
            self._decide(self._store, due)
            self._last_transaction = time.monotonic()
        elif self._store and (flush_at := self._flush_at()) is not None and flush_at <= time.monotonic():
            try:
                self._store.flush()
                self._last_transaction = time.monotonic()
            except StoreError:
                self._last_transaction = time.monotonic() + _RETRY_S
        with self._lock:
            moments = [at for at in (self._flush_at(), self._timers[0][0] if self._timers else None) if at is not None]
        return max(_TICK_S, min(moments) - time.monotonic()) if moments else None

    def _flush_at(self) -> float | None:
        interval = self._store.flush_interval() if self._store else None
        return None if interval is None else self._last_transaction + interval

    def _main(self) -> None:
        while not self._wakes.empty() and self._running.acquire(blocking=False):
            try:
                seconds = None
                while self._sleep(seconds or _IDLE_S) or seconds:
                    seconds = self.step()
            finally:
                self._running.release()

    def _sleep(self, seconds: float) -> bool:
        """Whether it was woken."""
        with suppress(Empty):
            self._wakes.get(timeout=seconds)
            return True
        return False
