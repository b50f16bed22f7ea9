"""One call, driven through a real `Exchange` as a gateway or a client would, with the network's faults."""

import asyncio
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from spendgate import testing
from spendgate.budgets.amounts import NOTHING, Amount
from spendgate.errors import BudgetExceeded, DeadlineExceeded, StoreError
from spendgate.gate.events import Held, Settled
from spendgate.gate.exchange import open_exchange
from spendgate.gate.outages import FIRST_PAID_TRY_S, NO_ANSWER, UpstreamDown
from spendgate.gate.waiting import PASS_AFTER_S
from tests.simulation import clouds
from tests.simulation.bills import compare
from tests.simulation.traffic import FAULTS, Conversation, split_anywhere, tool_calls_in
from tests.simulation.world import Violation

GRACE_S = 0.4  # For a settlement to reach the store, and for a waiter to hear of it.


class Call:
    def __init__(self, budget, conversation):
        self.budget, self.process, self.conversation = budget, budget.process, conversation
        self.schedule, self.world = self.process.schedule, self.process.world
        self.name = f"{budget.name} call {next(self.schedule.numbers)}"
        self.spends_from, self.bills = budget.run.budget, budget.bills()
        self.exchange = None
        self.billed = NOTHING
        self.known = True  # Whether spendgate has been shown what the call cost.
        self.began = self.world.now
        self._tool_calls_held_at = []  # One reply's batches may fall on both sides of a period's end.
        self._task = None
        self._hung_up = self._was_in_line = False

    async def make(self):
        world = self.world
        request = self.conversation.next_request()
        self._task = asyncio.current_task()
        if self._unlucky():
            world.loop.call_later(world.moment() + world.moment(), self._hang_up)
        try:
            self.exchange = open_exchange(self.spends_from, self.process.meter, request)
            self.exchange.alone, self.exchange.while_waiting = world.chance(0.2), self._still_waiting
            body = await self._admit(request)
            try:
                with self._listening(self._hear_tool_calls):
                    await self._send(request, body)
            finally:
                self._close()
        except asyncio.CancelledError:
            if self.process.dead or not self._hung_up:
                raise
            world.note(self.name, "hung up in flight" if self.exchange.hold else "hung up in the queue")
        except BudgetExceeded as error:
            world.note(self.name, f"refused: {error.details.get('limit')}", error.message)
        except DeadlineExceeded:
            world.note(self.name, "refused: deadline")
        except UpstreamDown:
            world.note(self.name, "refused: outage")
        except StoreError:
            if not self.process.store_has_failed:
                raise
            world.note(self.name, "refused: store error")
        finally:
            self._task = None
            if self.exchange:
                self.exchange.close()

    @contextmanager
    def _listening(self, listener):
        self.spends_from.listen(listener, Held | Settled)
        try:
            yield
        finally:
            self.spends_from.stop_listening(listener)

    def _hear_tool_calls(self, event):
        if isinstance(event, Settled) and event.hold is self._reservation.hold and not event.entry.model_calls:
            self._tool_calls_held_at += [event.entry.at] * event.entry.tool_calls

    def _hear(self, event):
        """The worst moment for a client to leave is between the gate's answer and its hearing of it."""
        if isinstance(event, Held) and event.hold is self._reservation.hold:
            self._check_order()
            self._check_not_starved()
            self.process.busy_until = max(self.process.busy_until, self.world.now)  # It holds before it is in flight.
            if self._unlucky():
                self.world.loop.call_soon(self._hang_up)

    @property
    def _reservation(self):
        return self.exchange._reservation or SimpleNamespace(hold=None, line=None)

    @property
    def _line(self):
        """The budget that it waits on."""
        return self._reservation.line

    def _check_order(self):
        reservation, waiters = self._reservation, self.process.waiters
        oldest = min(each.exchange.place.since for each in waiters)
        passed = [w.name for w, since in self._ahead if w._reservation is since and w._line in self.spends_from.chain]
        if passed and reservation.may_wait and not reservation.own_holds:
            if self.world.now - oldest < PASS_AFTER_S:
                self.world.fail(Violation("overtaken", f"{self.name} went ahead of {passed}"))
            self.world.note(self.name, "passed a call that had waited a second")

    def _hang_up(self):
        if self._task:
            self._hung_up = self._task.cancel()

    def _unlucky(self):
        return self.world.chance(self.schedule.network_fault_rate)

    async def _admit(self, request):
        world, exchange, waiters = self.world, self.exchange, self.process.waiters
        world.note(self.name, f"asks {self.conversation.dialect}", exchange.call.demand)
        # Those that wait on a budget which this call draws on, and will for as long as they keep their reservation.
        self._ahead = [(w, w._reservation) for w in waiters if w._line and w.spends_from in self.spends_from.chain]
        self._billed_before = {bill: bill.totals() for bill in self.bills}
        waiters.append(self)
        try:
            with self._listening(self._hear):
                body = await exchange.admit(partial(self._free_request, request))
        finally:
            waiters.remove(self)
        hold = exchange.hold
        world.note(self.name, "held, lowered" if hold.worst.lowered_to else "held", hold.amount)
        if exchange.place.waited:
            world.note(self.name, "had waited")
        if self._reservation.at_cap:
            world.note(self.name, "went on after a raise")
        for bill in self.bills:
            bill.check_admission(self.name, hold.amount, hold.worst.at, self._billed_before[bill])
        if hold.worst.at > self.budget.expires + 1e-3:
            raise Violation("late", f"{self.name} was admitted after its deadline")
        self.process.in_flight += 1
        self.admitted = world.now
        return body

    async def _free_request(self, request, path, body, patience_s):
        await asyncio.sleep(self.world.moment())
        self.began = self.world.now
        if not body:
            self.process.busy_until = max(self.process.busy_until, self.world.now + 1)  # It has a hold meanwhile.
            self.world.note(self.name, "probed")
        if self.schedule.is_in_outage:
            return 502, b""
        if not body:
            return 200, b"{}"
        if self._unlucky():
            self.world.note(self.name, "count failed")
            return self.world.choice((NO_ANSWER, (429, b"{}"), (404, b""), (200, b"<html>"), (200, b"{}")))
        response = self.schedule.provider.handle(self._upstream(request, path, body))
        self.world.note(self.name, "counted", response.body)
        return response.status, response.body

    async def _still_waiting(self):
        self._check_not_starved()

    def _check_not_starved(self):
        world = self.world
        if self._was_in_line and world.now - max(self.began, self.process.last_reason_to_wait()) > GRACE_S:
            raise Violation("starved", f"{self.name} still waited, with no call in flight")
        self._was_in_line = bool(self._line)
        if world.wall_time() - max(self.budget.expires, world.epoch + max(self.began, self.schedule.resumed)) > GRACE_S:
            raise Violation("starved", f"{self.name} still waits, past its deadline")

    def _upstream(self, request, path, body):
        if self.conversation.dialect in clouds.MODELS:
            return clouds.as_received(self.schedule.provider, request, path, body)
        headers = {"x-api-key": self.schedule.provider.keys[request.api]}
        return testing.Request("POST", "/v1" * (request.api == "openai") + path, headers, body, request.query)

    async def _send(self, request, body):
        world, exchange = self.world, self.exchange
        self.known = False
        await asyncio.sleep(world.moment())
        if self._unlucky() and world.chance(0.5):
            world.note(self.name, "never connected")
            exchange.never_connected()
            self.known = True
            return
        if self.schedule.is_in_outage:
            await self._meet_outage(request)
            return
        fault = world.choice(FAULTS) if self._unlucky() or self._unlucky() else None
        response = self._bill(self._upstream(request, request.path, body), fault)
        await asyncio.sleep(world.moment())
        received = await self._read(response)
        self.known = fault in (None, "rejected")
        self.conversation.heard(received if fault is None else b"")

    async def _meet_outage(self, request):
        schedule, world = self.schedule, self.world
        world.note(self.name, "502 in an outage")
        noticed = schedule.outage_noticed.setdefault(request.base_url, world.now)
        if self.admitted > noticed:
            schedule.paid_tries[request.base_url] += 1
            world.note(self.name, "paid try in an outage")
            if world.now - noticed < FIRST_PAID_TRY_S * (2 ** schedule.paid_tries[request.base_url] - 1):
                raise Violation("paid for an outage", f"{self.name} was sent {world.now - noticed:.1f} s into it")
        self.billed = Amount(model_calls=1)
        self.exchange.replied(502, {})
        await self.exchange.finish()

    def _bill(self, request, fault):
        provider = self.schedule.provider
        provider.reply, provider.calls = self.conversation.reply(request, fault), []
        response = provider.handle(request)
        if response.status != provider.reply.status:
            raise Violation("invalid request", f"{self.name} got {response.body}")
        self.billed = Amount(model_calls=1)
        for line in provider.calls:
            self.billed = Amount(int(line.cost * 10**9), line.usage.all_input + line.usage.output, 1)
        self.world.note(self.name, f"billed, {fault}" if fault else "billed", self.billed)
        for bill in self.bills:
            bill.add(self.billed, self.exchange.hold.worst.at)
        self.budget.check_allowance()
        return response

    async def _read(self, response):
        world, exchange = self.world, self.exchange
        reader = exchange.replied(response.status, response.headers)
        steps = [partial(exchange.feed, piece) for piece in split_anywhere(world, response.body)]
        if reader.streamed or response.ending == "complete":
            steps.append(exchange.finish)
        received, tool_calls = b"", 0
        for step in steps:
            if step == exchange.finish:
                await self._dawdle(response)
            elif world.chance(0.3):
                await asyncio.sleep(world.moment())
            received += await step()
            if self.process.dead:
                raise asyncio.CancelledError
            if response.reply.tool_calls and (new := tool_calls_in(received) - tool_calls):
                tool_calls += new
                world.note(self.name, "tool calls relayed", new)
                for _ in range(new):  # Without a cap they have no hold of their own, and count with the call.
                    at = self._tool_calls_held_at.pop(0) if self._tool_calls_held_at else exchange.hold.worst.at
                    for bill in self.bills:
                        bill.add(Amount(tool_calls=1), at)
        if reader.refusal:
            world.note(self.name, "tool calls withheld")
        if reader.overrun:
            raise Violation("cut", f"{self.name} kept to its limit, and was cut off")
        return received

    async def _dawdle(self, response):
        if response.ending == "stalled" or self.world.chance(0.03):
            await asyncio.sleep(0.7)
        if self.world.chance(0.02):
            self.world.note(self.name, "calls again with its stream open")
            await Call(self.budget, Conversation(self.world)).make()

    def _close(self):
        entry = self.exchange.close()
        self.process.in_flight -= 1
        self.process.busy_until = max(self.process.busy_until, self.world.now)
        for bill in self.bills:
            bill.exact &= self.known
        if not self.process.dead:
            self.world.note(self.name, entry.state, entry.amount)
            recorded = NOTHING if entry.state == "unsent" else entry.amount
            compare(self.name, recorded, self.billed, exact=self.known or entry.state == "settled")
            if entry.breach:
                raise Violation("overspent", f"{self.name} was billed {self.billed}, above {self.exchange.hold.amount}")
