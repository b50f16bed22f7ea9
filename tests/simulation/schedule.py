"""One schedule: the budgets, processes and faults that a seed picks, run to the end and then audited."""

import asyncio
import gc
import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from contextvars import Context
from datetime import datetime
from functools import reduce
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from zoneinfo import ZoneInfo

from spendgate.budgets.amounts import NOTHING, Amount
from spendgate.budgets.store.admin import set_budget
from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.transaction import LEASE_S
from spendgate.testing import FakeCore
from tests.simulation.budgets import TIMEZONES, Named
from tests.simulation.database import empty_store
from tests.simulation.process import Process
from tests.simulation.world import Violation, World


class Result(NamedTuple):
    seed: int
    failure: Exception | None
    seen: Counter
    trace: list


@contextmanager
def simulator():
    """Yields the function that runs one seed, with an empty environment and a temporary HOME."""
    gc.collect()  # An SDK client left by another test closes itself on whatever loop is running when it is collected.
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, HOME=home, clear=True):
        folder = Path(home).resolve()
        # In an empty context, since a hold that another test left open would count as each call's own.
        yield lambda seed: Context().run(_simulate, seed, folder)


def _simulate(seed, folder):
    world, failure = World(seed), None
    with world.installed():
        schedule = Schedule(world, folder)
        try:
            world.run(schedule.play())
        except Exception as error:
            failure = error
        trace = world.trace.copy()
        schedule.clear_away()
    return Result(seed, failure, world.seen, trace)


class Schedule:
    """Each kind of fault is off in many schedules, since a record must then equal the bill exactly."""

    def __init__(self, world, folder):
        self.world, self.folder = world, folder
        self.network_fault_rate = world.choice((0, 0, 0.05, 0.2))
        self.store_fault_rate = world.choice((0, 0, 0.03, 0.2))
        self.crashes = world.chance(0.3)
        self.remote = world.chance(0.3)
        self.provider = FakeCore()
        self.admin = empty_store()
        self.numbers = count(1)
        self.dead_owners = set()
        self.resumed = 0.0  # When the machine last woke from sleep.
        self.outage = (0, 0)  # From when until when a proxy in front of the provider answers 502, and bills nothing.
        self.outage_noticed = {}  # For each base URL, when a call was first charged for it.
        self.paid_tries = Counter()
        self.named, self.processes = [], []

    async def play(self):
        world = self.world
        timezone = world.choice(TIMEZONES)
        # A Monday and the first of a month, so that every kind of period ends there.
        midnight = datetime(2027, 2, 1, tzinfo=ZoneInfo(timezone)).timestamp()
        world.epoch = midnight - world.choice((0.05, 0.2, 5, 3600))
        with self.admin.transaction() as transaction:
            for number in range(world.choice((0, 0, 0, 1, 2, 3))):
                parent = world.choice([None, *self.named, *self.named])
                self.named.append(Named(world, transaction, f"team{number}", parent, timezone))
        for name in "abc"[: world.choice((1, 1, 2, 2, 2, 3)) if self.named else 1]:
            self.processes.append(Process(self, name))
        if world.chance(0.1):
            world.loop.call_later(world.moment() + world.moment(), self._sleep)
        helpers = [world.spawn(self._edit_named())] if self.named and world.chance(0.3) else []
        if world.chance(0.03):
            began = world.moment() + world.moment()
            self.outage = (began, began + world.choice((0.05, 2, 20, 200)))
        await asyncio.wait([world.spawn(process.live()) for process in self.processes])
        for task in helpers:
            task.cancel()
        await world.store_free()
        self._audit_runs()
        self._audit_store()

    def clear_away(self):
        for process in self.processes:
            process.kill()
        self.world.shut_down()
        for process in self.processes:
            for budget in process.budgets:
                if budget.kept_in == "ledger":
                    budget.path.unlink(missing_ok=True)

    @property
    def is_in_outage(self):
        return self.outage[0] <= self.world.now < self.outage[1]

    async def _edit_named(self):
        world = self.world
        for _ in range(2):
            await asyncio.sleep(world.moment() + world.moment())
            await world.store_free()
            with self.admin.transaction() as transaction:
                world.choice(self.named).edit(world, transaction)

    def _sleep(self):
        """The whole machine is suspended, so that leases lapse under processes that are alive."""
        self.world.note("machine", "slept past the lease")
        self.world.loop.now += LEASE_S + 1
        self.resumed = self.world.now

    def _audit_runs(self):
        for process in self.processes:
            process.kill()
            for budget in process.budgets:
                if budget.unclosed:
                    budget.open(process.healthy_store(), nested=False)
                    budget.close(keep=False)
                if budget.kept_in == "ledger" and budget.run:
                    budget.check_ledger(complete=True)

    def _audit_store(self):
        world = self.world
        _, holds = self.admin.read("SELECT owner, budget FROM holds")
        if leaked := [budget for owner, budget in holds if owner not in self.dead_owners]:
            raise Violation("leaked", f"a process that did not crash left holds on {leaked}")
        if left := self.admin.read("SELECT entry FROM journal UNION ALL SELECT run_key FROM runs")[1]:
            raise Violation("leaked", f"every run has closed, and the store still has {left}")
        if holds:
            world.note("store", "kept a dead process's holds")
        ended = world.wall_time()
        for named in self.named:
            world.epoch, world.loop.now = ended, 0
            with self.admin.transaction() as transaction:
                set_budget(transaction, named.name, named.settings)  # One that was lost comes back with its record.
            if len(named.bill.moments) > 1:
                world.note(named.name, "spent in two periods")
            for moment in named.bill.moments.values():
                world.epoch, world.loop.now = moment, 0
                with self.admin.transaction() as transaction:
                    balance = transaction.lineages([named.name])[named.name].balance
                # Setting a lost budget again rebuilds the total of the present period alone. Its history has them all.
                if not named.was_lost or named.bill.in_one_period(moment, ended):
                    named.bill.compare("the store", balance.spent.plus(balance.held), moment)
                entries = read_history(self.admin, named.name).entries(with_in_flight=True)
                named.bill.compare("its history", reduce(Amount.plus, (e.amount for e in entries), NOTHING), moment)
