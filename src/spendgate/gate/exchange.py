"""The life of one HTTP call to a model. The gateway and the instrumented clients add only the sockets."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from typing import Any, TypeVar

from spendgate.budgets.records import ASSUMED, UNSENT, Entry, Outcome
from spendgate.errors import BudgetExceeded, SpendgateError
from spendgate.gate import upstream_stops
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.events import Refused
from spendgate.gate.gate import GATE
from spendgate.gate.outages import OUTAGES, FreeRequest, Outage, UpstreamDown
from spendgate.gate.reservation import Cramped, Place, Reservation
from spendgate.gate.tools import ToolQuote
from spendgate.gate.upstream_holds import held_upstream, may_be_spendgate
from spendgate.metering.interface import Api, ModelCall, ReplyReader, Request
from spendgate.metering.meter import Meter

COUNT_TIMEOUT_S = 10.0

_T = TypeVar("_T")


def open_exchange(
    budget: Budget, meter: Meter, request: Request, kind: "type[Exchange] | None" = None
) -> "Exchange | None":
    """Start on a request, or return None if it is free to pass. Raises if it cannot be metered."""
    try:
        call = meter.open(request)
    except BudgetExceeded as error:
        budget.publish(Refused(error))
        raise
    return (kind or Exchange)(budget, call, request.base_url, request.api) if call else None


def run_blocking(step: Coroutine[Any, Any, _T]) -> _T:
    """Run a step of an exchange that is `blocking`. It never suspends, so it needs no event loop."""
    try:
        step.send(None)
    except StopIteration as done:
        result: _T = done.value
        return result
    raise AssertionError("a blocking exchange has awaited something")


class Exchange:
    """In order: `admit`, send what it returns, `replied`, `feed`, `finish`, and always `close`."""

    # A caller may set these before `admit`. `Gate.reserve` explains the first two.
    alone = False
    provider = ""
    blocking = False  # It waits by blocking its thread.
    counts_tool_calls = True
    while_waiting: Callable[[], Awaitable[None]] | None = None
    for_client: Callable[[SpendgateError], SpendgateError] | None = None  # Rewords why tool calls are withheld.

    def __init__(self, budget: Budget, call: ModelCall, base_url: str, api: Api = "openai") -> None:
        self.budget = budget
        self.call = call
        self.base_url = base_url
        self.api = api
        self.place = Place()
        self.hold: Hold | None = None
        self._reservation: Reservation | None = None
        self._reader: ReplyReader | None = None
        self._maybe_sent = self._tries_outage = False
        self._unheld_tool_calls = 0
        self._held_upstream: Collection[Budget] = ()
        self._gateway_headers: Mapping[str, str] | None = None  # Of the reply, if it is from a spendgate gateway.
        self._tail = b""

    async def ask_upstream(self, client: object, headers: Mapping[str, str], request: FreeRequest) -> None:
        """Before `admit`: learn which named budgets another gateway, nearer the provider, charges this call to."""
        stores = [each.store for each in self.budget.chain if each.is_named and each.store]
        if stores and may_be_spendgate(self.base_url, headers):
            try:
                held = await held_upstream(stores[0], client, self.base_url, headers, request, self._in_thread)
            except UpstreamDown as error:
                self.budget.publish(Refused(error))
                raise
            self._held_upstream = held

    async def admit(self, request: FreeRequest) -> bytes:
        """Get a hold, and return the body that it covers. From then on the call is taken to be billed.

        The cheap bound comes first, and each way to tighten it is paid for only if there was too little room.
        """
        call = self.call
        if call.offers_tools and any(each.withheld_tool_calls for each in self.budget.chain):
            await self._require_room_for_tool_calls()
        hold = await self._try_for_room()
        if not hold and await self._step(call.recall):
            hold = await self._try_for_room()
        if not hold and (count := await self._step(call.count_request)):
            await self._step(call.counted, *await request(*count, COUNT_TIMEOUT_S))
            hold = await self._try_for_room()
        while not hold and await self._step(call.economise):
            hold = await self._try_for_room()
        self.hold = hold or await self._reserve(call)
        if outage := OUTAGES.get(self.base_url):
            await self._require_upstream(outage, request)
        return await self._step(self.body)

    def body(self) -> bytes:
        assert self.hold
        body = self.call.body(self.hold.enforced_limit)
        self._maybe_sent = True
        return body

    async def _step(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Take a step whose work grows with the request's body. `serve` does some of these off its event loop."""
        return step(*arguments)

    def amended(self, status: int, reply: bytes) -> bytes | None:
        """The body to send in place of the last, if this whole reply rejects only something that we added to it."""
        return self.body() if status >= 400 and self.call.amend(status, reply) else None

    def never_connected(self) -> None:
        self._maybe_sent = False

    def replied(self, status: int, headers: Mapping[str, str]) -> ReplyReader:
        assert self.hold
        if upstream_stops.LOWERED in headers or upstream_stops.REFUSED in headers:
            self._gateway_headers = headers
        self._reader = self.call.reader(status, headers, self.hold.enforced_limit)
        return self._reader

    async def feed(self, chunk: bytes) -> bytes:
        """Take bytes of the reply, and return those that are ready for the client."""
        if (reader := self._reader) is None:  # It has finished, and what follows its last event is of no use.
            return b""
        if self._gateway_headers:
            self._tail = (self._tail + chunk)[-upstream_stops.TAIL_BYTES :]
        ready = reader.feed(chunk)
        return ready + await self._release_tool_calls(reader) if reader.pending_tool_calls else ready

    async def finish(self) -> bytes:
        """The reply has ended or torn. Settle it, and return what is still owed to the client."""
        reader, self._reader = self._reader, None
        if reader is None:  # It has finished already.
            return b""
        assert self.hold
        rest = reader.finish()
        try:
            return rest + await self._release_tool_calls(reader) if reader.pending_tool_calls else rest
        finally:
            self._settle(reader.outcome, reader.overrun)

    def close(self) -> Entry | None:
        """Settle whatever is still open: a call that may have been sent is charged its whole hold."""
        if self.hold and not self.hold.released:
            self._settle(ASSUMED if self._maybe_sent else UNSENT)
        if self._reservation and not (self._reservation.hold and self._reservation.hold.released):
            self._reservation.cancel()
        return self.hold.entry if self.hold else None

    def _settle(self, outcome: Outcome, overrun: bool = False) -> None:
        assert self.hold
        stop = None
        if self._gateway_headers:
            stop, outcome = upstream_stops.read_stop(self._gateway_headers, self._tail, outcome, self.hold.limit)
        if outcome.state == "assumed":  # Ahead of the settlement, which lets a waiting call go on.
            OUTAGES.setdefault(self.base_url, Outage())
        elif outcome.state == "settled" and self._tries_outage:
            OUTAGES.pop(self.base_url, None)
        self.hold.settle(outcome, overrun=overrun, tool_calls=self._unheld_tool_calls)
        if stop:
            self.hold.tell(self.budget.publish, stop)

    async def _require_upstream(self, outage: Outage, request: FreeRequest) -> None:
        if await outage.is_over(self.api, request, self._sleep):
            if OUTAGES.get(self.base_url) is outage:
                OUTAGES.pop(self.base_url, None)
            return
        try:
            outage.take_paid_try()
        except UpstreamDown as error:
            self.close()
            self.budget.publish(Refused(error))
            raise
        self._tries_outage = True

    async def _sleep(self, seconds: float) -> None:
        if self.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return work() if self.blocking else await asyncio.to_thread(work)

    async def _try_for_room(self) -> Hold | None:
        try:
            return await self._reserve(self.call, may_tighten=True)
        except Cramped:
            return None

    async def _reserve(self, quote: "ModelCall | ToolQuote", may_tighten: bool = False, may_wait: bool = True) -> Hold:
        if self.blocking and asyncio._get_running_loop():
            may_wait = False  # While it blocks, the tasks of this thread cannot settle their holds.
        self._reservation = reservation = GATE.reserve(
            self.budget,
            quote,
            place=self.place if may_wait else None,
            alone=self.alone,
            may_wait=may_wait,
            may_tighten=may_tighten,
            provider=self.provider,
            held_upstream=self._held_upstream,
        )
        return reservation.result() if self.blocking else await reservation.wait(self.while_waiting)

    async def _release_tool_calls(self, reader: ReplyReader) -> bytes:
        """Tool calls reach the client only once they are counted, all of a batch or none."""
        ready = b""
        while count := reader.pending_tool_calls:
            refusal = None
            try:
                await self._count_tool_calls(count if self.counts_tool_calls else 0)
            except SpendgateError as error:
                refusal = self.for_client(error) if self.for_client else error
                had_no_room = isinstance(error, BudgetExceeded) or (self._reservation and self._reservation.at_cap)
                if had_no_room and not self.budget.token:  # A token has many agents.
                    self.budget.withheld_tool_calls = count
            ready += reader.release(refusal)
        return ready

    async def _count_tool_calls(self, count: int) -> None:
        if count and any(each.caps.tool_calls is not None or each.policy for each in self.budget.chain):
            hold = await self._reserve(ToolQuote.of(count, self.call.label), may_wait=False)
            hold.settle(Outcome("settled", hold.worst.lines))
        else:
            self._unheld_tool_calls += count

    async def _require_room_for_tool_calls(self) -> None:
        """The agent would only ask again for the tool calls that it was denied, and pay for every try."""
        chain = self.budget.chain
        hold = await self._reserve(ToolQuote.of(max(each.withheld_tool_calls for each in chain)))
        hold.settle(UNSENT)
        for each in chain:
            each.withheld_tool_calls = 0
