"""A call's request for a hold, and the future by which a thread or a task gets the answer."""

import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from spendgate.budgets.amounts import Limit
from spendgate.budgets.records import Entry
from spendgate.errors import BudgetExceeded
from spendgate.gate.budget import Budget, Hold

if TYPE_CHECKING:
    from spendgate.metering.interface import Quote

_numbers = itertools.count()

# A task inherits these from the one that started it, which may be waiting for it with a stream still open.
_own_holds: ContextVar[tuple[Hold, ...]] = ContextVar("spendgate_own_holds", default=())


def _open_holds() -> Sequence[Hold]:
    return (holds := _own_holds.get()) and [hold for hold in holds if not (hold.entry or hold.orphaned)]


class Cramped(Exception):
    """The answer that asks a caller to tighten its bound and reserve again."""


class Place:
    """A call's place in the order of arrival. It keeps it when it tightens its bound, or is sent again."""

    def __init__(self) -> None:
        self.number, self.since = next(_numbers), time.monotonic()
        self.waited, self.times_passed = False, 0


def worst_entry(quote: "Quote", limit: int, step: int, at: float, **origin: Any) -> Entry:
    """What is charged if nothing more is ever heard of the call."""
    demand, lines = quote.demand, quote.worst_case(limit)
    lowered_to, unpriced = limit if limit < demand.requested else None, demand.unpriced is not None
    calls = demand.model_calls, demand.tool_calls
    return Entry(step, at, quote.label, lines, "assumed", *calls, lowered_to, unpriced=unpriced, **origin)


@dataclass(eq=False, repr=False, slots=True)
class Reservation:
    """Made by `Gate.reserve`, which explains its fields. Await it, or block on `result`. Both raise any refusal."""

    budget: Budget
    quote: "Quote"
    place: Place
    alone: bool
    may_wait: bool
    may_tighten: bool
    provider: str
    held_upstream: Collection[Budget]
    _withdraw: Callable[["Reservation"], None]

    own_holds: Sequence[Hold] = field(default_factory=_open_holds)
    hold: Hold | None = None  # Set at the grant, before the caller may use it.
    answer: Hold | Exception | None = None
    cancelled: bool = False
    line: Budget | None = None  # The budget whose holds it waits for.
    at_cap: bool = False  # It has had to wait for a limit to be raised.
    due_at: float = 0  # When its worker decides it again, at the latest.
    _wake: Callable[[], object] | None = None

    def __lt__(self, other: "Reservation") -> bool:
        return self.place.number < other.place.number

    def chain(self) -> Sequence[Budget]:
        """The budgets to hold it against. It may not wait if its caller has a hold on one: it might wait for itself."""
        chain = self.budget.chain
        if self.held_upstream:
            chain = tuple(each for each in chain if not any(each in named.chain for named in self.held_upstream))
        if self.own_holds and any(own in each.holds for own in self.own_holds for each in chain):
            self.may_wait = False
        return chain

    def grant(self, chain: Sequence[Budget], limit: int, now: float, release: Callable[..., None]) -> Hold:
        """Make its hold, and add that to each budget. Called under the gate's lock."""
        tags: dict[str, str] = {}
        token, run, capped = "", "", set()
        for each in reversed(chain):
            tags |= each.tags
            token, run = each.token.id if each.token else token, each.run_id or run
            if each.caps.nano_usd is not None:
                capped.add(Limit.USD)
            if each.caps.tokens is not None or each.policy:
                capped.add(Limit.TOKENS)
        step = self.budget.step
        worst = worst_entry(self.quote, limit, step, now, tags=tags, token=token, run=run, provider=self.provider)
        hold, declared = Hold(chain, worst, limit, capped, release), self.quote.demand.at(limit)
        if hold.amount.nano_usd > declared.nano_usd or hold.amount.tokens > declared.tokens:
            raise BudgetExceeded(f"refused at step {step}: its worst case is above the bound that it declared")
        self.hold = hold
        for each in chain:  # Python delivers Ctrl-C only at a call or a loop, so never between these two changes.
            each.held, each.holds[hold] = each.held.plus(hold.amount), None
        return hold

    def resolve(self, answer: Hold | Exception | None) -> None:
        """From any thread. With no answer, the caller is only told that it still waits."""
        if answer is not None:
            self.answer = answer
        if wake := self._wake:
            with suppress(RuntimeError):  # Its event loop has closed.
                wake()

    def cancel(self) -> None:
        """The caller has left. A hold that it was granted and has not settled is given back."""
        self._withdraw(self)

    def result(self) -> Hold:
        woken: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, it keeps no lock when Ctrl-C interrupts it.
        try:
            self._wake = partial(woken.put, None)
            while self.answer is None:
                woken.get()
            return self._take()
        except BaseException:
            self.cancel()
            raise

    async def wait(self, meanwhile: Callable[[], Awaitable[None]] | None = None) -> Hold:
        """`meanwhile` runs each time that the gate leaves the call waiting, and may raise to give up."""
        import asyncio  # `run` starts its program before it pays for this import.

        try:
            while self.answer is None:
                woken = asyncio.Event()
                self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
                if meanwhile and (self.line or self.at_cap):
                    await meanwhile()
                if self.answer is None:
                    await woken.wait()
            return self._take()
        except BaseException:
            self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Hold]:
        return self.wait().__await__()

    def _take(self) -> Hold:
        if isinstance(self.answer, Hold):
            _own_holds.set((self.answer, *self.own_holds))
            return self.answer
        try:
            assert self.answer
            raise self.answer
        finally:
            self.answer = None  # Its traceback refers to this reservation, which would keep the request in memory.
