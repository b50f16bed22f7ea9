"""Getting a hold, from a thread or from a task: tighten the bound if need be, wait for a turn, or be refused."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from spendgate.budgets.admission import Demand
from spendgate.budgets.records import Entry, Line, Outcome
from spendgate.budgets.store.database import Busy
from spendgate.calls.gate import Gate, Ticket
from spendgate.calls.hold import Hold
from spendgate.calls.scope import Scope
from spendgate.errors import BudgetExceeded, DeadlineExceeded

if TYPE_CHECKING:
    from spendgate.metering.interface import Quote

POLL_S = 0.05  # Another process's settlement wakes nobody here, so the first in line asks the store this often.

_WORKERS = ThreadPoolExecutor(thread_name_prefix="spendgate-gate")

# A task inherits these from the one that started it, which may be waiting for it with a stream still open.
_own_holds: ContextVar[tuple[Hold, ...]] = ContextVar("spendgate_own_holds", default=())


def new_ticket(scope: Scope, quote: "Quote", *, alone: bool = False, arrival: int | None = None) -> Ticket:
    """A place in the queue. A caller with a hold open on the same budgets never waits: it might wait for itself."""
    may_wait = not _own_holds.get() or not any(_compete(hold.scope, scope) for hold in _open_holds())
    return Ticket(scope, quote, alone=alone, may_wait=may_wait, arrival=arrival)


def _compete(one: Scope, other: Scope) -> bool:
    """Whether the two may draw on the same budget."""
    return one.gate is other.gate or bool(one.shared and other.shared and one.gate.store is other.gate.store)


def _open_holds() -> list[Hold]:
    return [hold for hold in _own_holds.get() if not (hold.entry or hold.orphaned)]


async def admit(scope: Scope, quote: "Quote", *, alone: bool = False) -> Hold:
    """Hold a call whose bound cannot be tightened. Raises `BudgetExceeded`, `DeadlineExceeded` or `StoreError`."""
    hold = await take_turn(new_ticket(scope, quote, alone=alone))
    assert hold
    return hold


async def take_turn(ticket: Ticket, waiting: Callable[[], Awaitable[None]] | None = None) -> Hold | None:
    """Queue for an answer: a hold, or None if the ticket should tighten its bound. `waiting` runs while it waits."""
    gate = ticket.scope.gate
    gate.enqueue(ticket)
    try:
        if gate.store and gate.in_flight:
            await asyncio.sleep(0)  # Under load, calls that arrived together share one sync.
        if ticket.queued:
            _process_here(gate)
        if ticket.queued:
            await _wait(ticket, waiting)
    except BaseException:
        gate.abandon(ticket)
        raise
    return _result(ticket)


def take_turn_blocking(ticket: Ticket) -> Hold | None:
    """`take_turn` for a thread."""
    gate = ticket.scope.gate
    if asyncio._get_running_loop():
        ticket.may_wait = False  # While it blocks, the tasks of this thread cannot settle their holds.
    gate.enqueue(ticket)
    try:
        gate.process()
        if ticket.queued:
            woken = threading.Event()
            ticket.wake = woken.set
            for patience_s in _watch(ticket):
                if gate.stale:
                    gate.process()
                else:
                    woken.wait(patience_s)
                    woken.clear()
    except BaseException:
        gate.abandon(ticket)
        raise
    return _result(ticket)


class _ToolQuote(NamedTuple):
    label: str
    demand: Demand
    model: str = "tool"

    def worst_case(self, limit: int) -> tuple[Line, ...]:
        return (Line(self.model, fee_nano=self.demand.fixed_nano),)


def charge_tools(scope: Scope, count: int = 1, *, label: str = "", nano_usd: int = 0) -> Entry:
    """Count tool calls, and their price, before they run. Raises `BudgetExceeded` if they do not fit."""
    quote = _ToolQuote(label, Demand(nano_usd, 0, 0, 0, model_calls=0, tool_calls=count))
    hold = take_turn_blocking(Ticket(scope, quote, may_wait=False))
    assert hold
    return hold.settle(Outcome("settled", hold.worst.lines))


async def _wait(ticket: Ticket, waiting: Callable[[], Awaitable[None]] | None) -> None:
    gate, loop, woken = ticket.scope.gate, asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(woken.set)

    ticket.wake = wake
    for patience_s in _watch(ticket):
        if gate.stale:
            _process_here(gate)
        if ticket.queued:
            timer = loop.call_later(patience_s, woken.set)
            await woken.wait()
            timer.cancel()
            woken.clear()
        if waiting and ticket.queued:
            await waiting()


def _watch(ticket: Ticket) -> Iterator[float]:
    """For as long as the ticket is queued: how long to sleep before looking again."""
    scope, gate = ticket.scope, ticket.scope.gate
    next_poll = time.monotonic() + POLL_S
    while ticket.queued:
        time_left = scope.time_left()
        patience_s = POLL_S if gate.queue[:1] == [ticket] else 0.5
        poll_due = patience_s == POLL_S and time.monotonic() >= next_poll
        if (poll_due and any(each.scope.shared for each in gate.queue)) or scope.obstacle():
            gate.stale, next_poll = True, time.monotonic() + POLL_S
        yield patience_s if time_left is None else max(0.001, min(patience_s, time_left))


def _process_here(gate: Gate) -> None:
    """Run a round on the event loop if the store is local and free, which spares a thread hop; else in a thread."""
    if gate.has_worker:
        return
    try:
        gate.process(wait=False)
    except Busy:
        with gate.lock:
            if not gate.has_worker:
                gate.has_worker = True
                _WORKERS.submit(_work, gate)


def _work(gate: Gate) -> None:
    while True:
        gate.process()
        with gate.lock:
            if not (gate.stale and gate.queue):
                gate.has_worker = False
                return


def _result(ticket: Ticket) -> Hold | None:
    answer = ticket.answer
    if isinstance(answer, Hold):
        _own_holds.set((answer, *_open_holds()) if _own_holds.get() else (answer,))
        return answer
    if isinstance(answer, Exception):
        if isinstance(answer, BudgetExceeded | DeadlineExceeded):
            ticket.scope.report(answer)
        raise answer
    return None
