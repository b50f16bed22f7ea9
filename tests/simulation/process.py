"""A simulated process: it opens its budgets, runs agents, and closes or dies. It may then start again."""

import asyncio
import math
from contextlib import suppress
from functools import cache

from spendgate.budgets.amounts import Amount
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import LEASE_S
from spendgate.errors import BudgetExceeded, DeadlineExceeded, StoreError
from spendgate.gate.gate import GATE
from spendgate.gate.tools import ToolQuote, charge_async
from spendgate.metering.meter import Meter
from spendgate.metering.pricing.book import PriceBook
from spendgate.metering.pricing.price import Price
from spendgate.runs.journal import read_journal, remove_journal
from spendgate.runs.recovery import restore
from tests.simulation.budgets import RunPlan
from tests.simulation.call import Call
from tests.simulation.database import Connection
from tests.simulation.traffic import Conversation

PRICES_AT = 1_801_440_000  # The fake provider's prices do not change with the date, so neither may ours.


@cache
def _prices():
    return PriceBook({"private-model": Price.parse(5, 20)}, clock=lambda: PRICES_AT)


class Process:
    def __init__(self, schedule, name):
        self.schedule, self.world, self.name = schedule, schedule.world, name
        self.budgets = [RunPlan(self, name, None)]
        for number in range(self.world.choice((0, 0, 1, 2, 3))):
            self.budgets.append(RunPlan(self, f"{name}{number}", self.world.choice(self.budgets)))
        self.shares = any(budget.named for budget in self.budgets)
        self.waiters = []
        self.in_flight = 0
        self.busy_until = 0.0  # Until then, others may have to wait for what it held.
        self.store_has_failed = False
        self.dead = True
        self._opened = []
        self._agents = []

    async def live(self):
        world = self.world
        for _ in range(world.choice((1, 1, 2, 2, 3) if self.schedule.crashes else (1,) * 9 + (2,))):
            await asyncio.sleep(world.moment())
            await world.store_free()
            if self.dead:
                self._start()
            await self._session()
            if self.dead:
                await self._aftermath()
        while not self.dead and not await self._flush():
            await asyncio.sleep(0.01)

    def last_reason_to_wait(self):
        rivals = [each for each in self.schedule.processes if each is self or (self.shares and each.shares)]
        return max(self.schedule.resumed, *(math.inf if each.in_flight else each.busy_until for each in rivals))

    def healthy_store(self):
        store = Store(Connection(self.world, self.schedule.admin.database, self))
        with store.transaction():  # The first looks at the schema, in SQL that a remote database words differently.
            pass
        store.database.remote = self.schedule.remote
        return store

    def store_failed(self):
        self.store_has_failed = True
        self.busy_until = max(self.busy_until, self.world.now)
        if self.schedule.crashes and self.world.chance(0.25):
            self._crash()

    def kill(self):
        """From here on, nothing that it does reaches the store or the provider, and the system frees its locks."""
        if not self.dead:
            self.dead = self.connection.dead = True
            for task in self._agents:
                task.cancel()
        for budget in self.budgets:
            if budget.run and budget.run.writer and budget.run.writer.claim.is_held:
                budget.run.writer.release()
                budget.run.status_file.withdraw()

    def _crash(self):
        if not self.dead:
            self.world.note(self.name, "crashed with calls in flight" if self.in_flight else "crashed")
            self.schedule.dead_owners.add(self.store.owner)
            self.busy_until = self.world.now + LEASE_S
            self._lose_exactness()
            self.kill()

    def _lose_exactness(self):
        for budget in self.budgets:
            for bill in budget.bills():
                bill.exact = False

    def _start(self):
        self.dead = False
        self.meter = Meter(_prices())
        self.store = self.healthy_store()
        self.connection = self.store.database
        self.connection.failure_rate = self.schedule.store_fault_rate
        self.world.note(self.name, "started")

    async def _session(self):
        world = self.world
        self._opened = []
        with suppress(StoreError):
            for budget in self.budgets:
                budget.open(self.store)
                self._opened.append(budget)
        if len(self._opened) == len(self.budgets):
            self._agents = [world.spawn(self._agent()) for _ in range(world.randint(1, 4))]
            helpers = [world.spawn(self._owner()), world.spawn(self._interrupt())]
            await asyncio.wait(self._agents)
            for task in helpers:
                task.cancel()
            await world.store_free()
        if not self.dead:
            for budget in self._opened:
                budget.check_at_rest()
        self._close()

    async def _agent(self):
        world = self.world
        budget, conversation = world.choice(self.budgets), Conversation(world)
        for _ in range(world.choice((1, 1, 2, 3)) + 4 * any(self.schedule.outage)):
            await asyncio.sleep(world.moment() + self.schedule.is_in_outage * world.choice((0, 1, 30)))
            await Call(budget, conversation).make()
            if world.chance(0.1):
                await self._use_priced_tool(budget)

    async def _use_priced_tool(self, budget):
        world = self.world
        price = Amount(world.scale(1, 10**7), tool_calls=1)
        with suppress(BudgetExceeded, DeadlineExceeded, StoreError):
            entry = await charge_async(budget.run.budget, ToolQuote.of(1, "lookup", price.nano_usd))
            world.note(budget.name, "priced tool", price)
            for bill in budget.bills():
                bill.add(price, entry.at)

    async def _interrupt(self):
        world = self.world
        await asyncio.sleep(world.moment() + world.moment() + world.moment())
        ledgers = [budget.run.writer for budget in self._opened if budget.run.writer]
        if ledgers and not self.dead and world.chance(0.3):
            world.choice(ledgers).write()  # As its thread does now and then.
        if self.schedule.crashes and world.chance(0.5):
            self._crash()
        elif world.chance(0.05):
            await world.store_free()
            world.note(self.name, "closed early")
            self._lose_exactness()
            self._close()

    def _close(self):
        for budget in reversed(self._opened):
            if not self.dead and not budget.run.closed:
                with suppress(StoreError):
                    budget.close()

    async def _aftermath(self):
        """The watchdog may restore a ledger that the agent has deleted. Without it, the journal may be lost."""
        world = self.world
        await world.store_free()
        for budget in self._opened:
            if budget.run.writer and not budget.run.closed:
                journal = read_journal(budget.run.id)
                if restored := bool(journal and world.chance(0.3)):
                    world.note(budget.name, "ledger deleted and restored")
                    budget.path.unlink()
                    restore(str(budget.path), budget.run.id, journal)
                elif world.chance(0.3):
                    world.note(budget.name, "journal lost")
                    remove_journal(budget.run.id)
                elif world.chance(0.2):
                    world.note(budget.name, "machine restarted")
                    world.boot += " again"
                if world.chance(0.3):
                    budget.check_ledger(complete=restored)

    async def _owner(self):
        """Raises the runs now and then, and whenever a call waits at a cap. After three times, lets the cap stand."""
        world = self.world
        for raises_left in (3, 2, 1, 0):
            if not world.chance(0.05):
                while not any(each.at_cap for budget in self._opened for each in GATE.waiting_under(budget.run.budget)):
                    await asyncio.sleep(0.1)
            await asyncio.sleep(world.moment())
            await world.store_free()
            for budget in self._opened:
                if not (self.dead or budget.run.closed) and raises_left:
                    with suppress(StoreError):
                        budget.raise_limits()
        for budget in self._opened:
            budget.run.budget.waits_at_cap = False

    async def _flush(self):
        await self.world.store_free()
        with suppress(StoreError):
            self.store.flush()
            return True
        return False
