"""Random budgets: named ones in the store, and trees of runs that are kept in memory, a journal or a ledger."""

import math
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from spendgate import vmark
from spendgate.budgets.amounts import NO_CAPS, NOTHING, Amount, Caps, Limits
from spendgate.budgets.store.admin import remove_budget, set_budget
from spendgate.budgets.store.balances import BudgetSettings
from spendgate.errors import UsageError
from spendgate.gate.gate import GATE
from spendgate.ledger import seal
from spendgate.ledger.template import new_ledger
from spendgate.runs.raising import RaiseRequest, raise_run
from spendgate.runs.run import open_run
from tests.simulation.bills import Bill
from tests.simulation.world import Violation

TIMEZONES = ("UTC", "Asia/Kathmandu", "America/Los_Angeles")


def random_limits(world, size=1):
    """Enough for a few calls, as a rule, so that most schedules reach a cap."""

    def maybe(probability, least, most):
        if world.chance(probability):
            return 0 if world.chance(0.01) else size * world.scale(least, most)
        return None

    nano_usd = maybe(0.7, 2 * 10**7, 10**9)
    usd = None if nano_usd is None else Decimal(nano_usd).scaleb(-9)
    return Limits(usd, maybe(0.3, 4000, 100_000), maybe(0.15, 2, 12), maybe(0.2, 1, 6))


class Named:
    def __init__(self, world, transaction, name, parent, timezone):
        self.name = name
        caps = random_limits(world, size=2).caps
        if caps == NO_CAPS:
            caps = Caps(10**8)
        settings = BudgetSettings(caps, world.choice((None, "day", "week", "month")), timezone, parent and parent.name)
        self.settings, self.was_lost = settings, False
        set_budget(transaction, name, settings)
        world.note(name, "named budget", settings)
        self.bill = Bill(name, caps, settings.per, timezone)
        self.bills = [self.bill, *(parent.bills if parent else ())]

    def edit(self, world, transaction):
        """Its owner halves or doubles its caps, or the store loses it."""
        if world.chance(0.1):
            with suppress(UsageError):  # It has a child, or is gone already.
                remove_budget(transaction, self.name)
                self.was_lost = True
                world.note(self.name, "lost from the store")
            return
        factor = world.choice((0.5, 2))
        caps = Caps._make(cap and int(cap * factor) for cap in self.settings.caps)
        with suppress(UsageError):  # Its parent is gone.
            set_budget(transaction, self.name, self.settings._replace(caps=caps))
            self.settings = self.settings._replace(caps=caps)
            self.bill.change_caps(caps, world.wall_time())
            world.note(self.name, "caps raised" if factor > 1 else "caps lowered", caps)


class RunPlan:
    """A run's settings, which outlast the process. `run` is its present opening."""

    def __init__(self, process, name, parent):
        world, schedule = process.world, process.schedule
        self.process, self.name, self.parent = process, name, parent
        self.limits = random_limits(world)
        if world.chance(0.1):
            self.limits = self.limits._replace(deadline=timedelta(milliseconds=world.scale(20, 1000)))
        self.kept_in = world.choices(("memory", "journal", "ledger"), (85, 14, 1) if parent else (46, 46, 8))[0]
        self.named = world.choice(schedule.named) if schedule.named and world.chance(0.4 if parent else 0.6) else None
        self.path = schedule.folder / f"{name}.md"
        self.run = None
        self.has_stop = world.chance(0.1)
        self.waits_at_cap = world.chance(0.3 if self.kept_in == "ledger" else 0.03)
        self.unclosed = False  # The store may have a record of it.
        self.expires = math.inf
        self.bill = Bill(name, self.limits.caps)
        world.note(name, f"run in {self.kept_in}", (self.limits, self.named and self.named.name))
        if self.kept_in == "ledger" and world.chance(0.06):
            column, most = world.choice((("OutputTok", world.scale(1000, 20_000)), ("ToolCalls", world.randint(1, 3))))
            rule = f"assert SUM({column}) <= {most}"
            world.note(name, "ledger with its own rule", rule)
            total = "spent = SUM(Cost)\n"
            self.path.write_text(new_ledger(self.limits, sealed=False).replace(total, f"{total}{rule}\n"))

    def bills(self):
        """Every bill that a call under this budget goes on, once each."""
        named, above = self.named.bills if self.named else (), self.parent.bills() if self.parent else ()
        return list(dict.fromkeys([self.bill, *named, *above]))

    def open(self, store, *, nested=True):
        world = self.process.world
        if self.kept_in == "memory":
            self.bill = Bill(self.name, self.limits.caps)
        self.unclosed = self.kept_in != "memory"
        self.run = open_run(
            self.limits,
            name=self.name,
            store=store,
            parents=[self.parent.run.budget] if self.parent and nested else [],
            ledger=self.path if self.kept_in == "ledger" else None,
            key=self.name if self.kept_in == "journal" else None,
            shared=[self.named.name] if self.named and nested else [],
            pin=world.chance(0.3),
            clock=world.loop.time,
        )
        deadline_s = self.limits.deadline.total_seconds() if self.limits.deadline else math.inf
        self.expires = min(world.wall_time() + deadline_s, self.parent.expires if self.parent else math.inf)
        self.run.budget.waits_at_cap = self.waits_at_cap
        if self.has_stop and (cap := self.run.budget.caps.nano_usd):
            self.run.budget.stop_at_nano = cap // 10
        if self.run.writer and (note := self.run.writer.recovery_note):
            world.note(self.name, "ledger recovered" if "restored" in note else "allowance charged")
            self.bill.by_allowance |= "restored" not in note
        self.bill.compare(f"its {self.kept_in}, on opening", self.run.budget.spent)

    def raise_limits(self):
        """Its owner doubles each cap."""
        budget = self.run.budget
        limits = Limits.of(Caps._make(cap and 2 * cap for cap in budget.caps))
        self.limits = limits._replace(deadline=self.limits.deadline)
        self.bill.change_caps(limits.caps, 0)
        if self.run.writer:
            raise_run(self.run, RaiseRequest(limits, None, "owner"))
        else:
            GATE.set_limits(budget, limits)
        self.process.world.note(self.name, "raised", limits)

    def close(self, *, keep=True):
        self.run.close(keep=keep and self.kept_in == "journal")
        self.unclosed = self.kept_in == "journal" and keep

    def check_allowance(self):
        """Were the machine to die now, the ledger as last written would have to cover the bill."""
        if self.run.writer and not self.run.closed:
            ledger = self.run.writer.ledger
            most, billed = ledger.spent.plus(ledger.allowance).nano_usd, self.bill.totals()[""].nano_usd
            if billed > most:
                raise Violation("under-recorded", f"{self.name} was billed {billed}, and its ledger allows {most}")
        if self.parent:
            self.parent.check_allowance()

    def check_at_rest(self):
        budget = self.run.budget
        if budget.held != NOTHING or budget.holds or GATE.waiting_under(budget):
            raise Violation("leaked", f"{self.name} holds {budget.held} and has calls waiting, with no call left")
        self.bill.compare("memory", budget.spent)

    def check_ledger(self, *, complete):
        """What `spendgate check` does. The file of a run that has not closed may lag behind the bill."""
        document = vmark.parse(self.path.read_bytes())
        evaluation = vmark.Evaluation(document)
        if problems := [f for f in [*vmark.check(evaluation), *seal.findings(document, None)] if f.is_problem]:
            raise Violation("bad ledger", f"{self.name}: {problems}")
        self.process.world.note(self.name, "ledger checked")
        if complete:
            usd, *counts = (evaluation.scalars[f"calls.{n}"] for n in ("spent", "tokens", "model_calls", "tool_calls"))
            self.bill.compare("its ledger", Amount(usd * 10**9, *counts))
