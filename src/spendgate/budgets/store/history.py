"""A named budget's calls in a span of time, read without holding up the calls that are being made."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime, time
from typing import NamedTuple

from spendgate.budgets.amounts import Amount
from spendgate.budgets.periods import Period, period_at, zone_named
from spendgate.budgets.records import SUMMED, Entry, Line
from spendgate.budgets.store.admin import Change, changes, find_budget, require_budget
from spendgate.budgets.store.balances import AMOUNT, BudgetSettings
from spendgate.budgets.store.database import decoding
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.summary import daily_totals
from spendgate.budgets.store.transaction import CHARGED_TO, SLOT_S, Charge, decode_entry
from spendgate.budgets.value import replace
from spendgate.errors import StoreError, UsageError

_PAGE = 2000


class BudgetHistory(NamedTuple):
    """A budget's record as it stood at one moment. To read another span, replace `period`."""

    store: Store
    name: str
    settings: BudgetSettings  # The budget's last, which also divide its past into periods.
    changes: list[Change]
    period: Period
    now: float  # Or the time of the latest call, if the clock has since been set back.
    archived_until: float  # Of calls before this, only totals are left.
    dead: dict[str, Charge]  # Holds whose owners died, by call. They are charged in full.
    in_flight: dict[str, Charge]

    @property
    def held(self) -> list[Entry]:
        """The period's calls in flight, at their worst case."""
        return [charge.entry for charge in self.within(self.in_flight)]

    def within(self, holds: dict[str, Charge]) -> list[Charge]:
        return [charge for charge in holds.values() if self.period.start <= charge.entry.at < self.period.end]

    def charges(self, *, with_in_flight: bool = False) -> Iterator[Charge]:
        """In the order in which they were held. Calls in flight come at their worst case."""
        holds = sorted(self.within(self.dead | self.in_flight if with_in_flight else self.dead), key=_held_at)
        return heapq.merge(self._archived(), self._settled(), holds, key=_held_at)

    def entries(self, *, with_in_flight: bool) -> Iterator[Entry]:
        """Those of `charges`, numbered."""
        step = 0
        for charge in self.charges(with_in_flight=with_in_flight):
            step += charge.entry.steps or charge.kind == "credit"
            yield replace(charge.entry, step=step)

    def _archived(self) -> Iterator[Charge]:
        columns, end = ("slot", "kind", "model", "provider"), min(self.archived_until, self.period.end)
        for _, rows in daily_totals(self.store, self.name, columns, self.period.start, end):
            for slot, kind, model, provider, *fields in sorted(rows):
                amount = Amount._make(fields)
                line = Line(model, input_tokens=amount.tokens, fee_nano=amount.nano_usd)
                entry = Entry(
                    0,
                    slot,
                    SUMMED,
                    (line,),
                    "assumed" if kind == "assumed" else "settled",
                    amount.model_calls,
                    amount.tool_calls,
                    provider=provider,
                )
                yield Charge("", [self.name], entry, amount)

    def _settled(self) -> Iterator[Charge]:
        # Later calls may have been let in on money that the holds above have since given back.
        start, end = max(self.period.start, self.archived_until), min(self.period.end, _just_after(self.now))
        for day, rows in daily_totals(self.store, self.name, ["slot"], start // SLOT_S * SLOT_S, end):
            totals = {slot: Amount._make(fields) for slot, *fields in rows}
            found = 0
            for charge in self._calls(max(start, min(totals)), min(end, max(totals) + SLOT_S)):
                found += charge.amount.model_calls
                if charge.call_id not in self.dead and charge.call_id not in self.in_flight:
                    yield charge
            counted = sum(total.model_calls for slot, total in totals.items() if start <= slot <= end - SLOT_S)
            if found < counted:
                raise StoreError(
                    f"{counted - found:,} calls of {self.name!r} on {day} have been deleted from the store "
                    f"{self.store.database.name}; restore it from a backup, or `spendgate budget archive` up to and "
                    "including that day, after which its totals stand in for its calls"
                )

    def _calls(self, start: float, end: float) -> Iterator[Charge]:
        after = float(start), ""
        while True:
            _, rows = self.store.read(
                f"SELECT at, call_id, budgets, entry, {AMOUNT} FROM calls WHERE (at, call_id) > (?, ?) AND at < ? "
                f"AND {CHARGED_TO} ORDER BY at, call_id LIMIT {_PAGE}",
                (*after, end, f" {self.name} "),
            )
            with decoding(self.store.database, self.name):
                for _, call_id, budgets, entry, *amount in rows:
                    yield Charge(call_id, budgets.split(), decode_entry(entry), Amount._make(amount))
            if len(rows) < _PAGE:
                return
            after = rows[-1][:2]


def read_history(store: Store, name: str, day: date | None = None) -> BudgetHistory:
    """The current period, or the one that contains `day` on the budget's own calendar. It may have been removed."""
    with store.transaction() as transaction:
        now, record = transaction.now, changes(transaction, name)
        last = next((change.settings for change in reversed(record) if change.settings), None)
        settings = find_budget(transaction, name) or last or require_budget(transaction, name)
        ((latest, archived_until),) = transaction.database.execute(
            "SELECT (SELECT MAX(at) FROM calls), (SELECT MAX(until) FROM archives)"
        )
        holds = transaction.database.execute(
            f"""SELECT call_id, budget, entry, (SELECT lease_end FROM owners WHERE id = owner), {AMOUNT} FROM holds
            WHERE call_id IN (SELECT call_id FROM holds WHERE budget = ?)""",
            (name,),
        )
    latest = max(now, latest or 0)
    if day is not None and settings.per is None:
        raise UsageError(
            f"{name!r} never starts afresh, so it has no period for {day}; leave --period out, or see that day with "
            f"`spendgate spend {name} --since {day} --until {day}`"
        )
    moment = now if day is None else datetime.combine(day, time(), zone_named(settings.timezone)).timestamp()
    if not 0 <= moment <= latest:
        raise UsageError(f"{name!r} has no period for {day}; give a day from 1970 up to today in {settings.timezone}")
    period = period_at(moment, settings.per, settings.timezone)
    history = BudgetHistory(store, name, settings, record, period, latest, archived_until or 0, {}, {})
    budgets = defaultdict(list)
    for call_id, budget, text, lease_end, *amount in holds:
        budgets[call_id].append(budget)
        if budget == name:
            with decoding(store.database, name):
                charge = Charge(call_id, budgets[call_id], decode_entry(text), Amount._make(amount))
            (history.in_flight if (lease_end or 0) > now else history.dead)[call_id] = charge
    return history


def _just_after(moment: float) -> float:
    return math.nextafter(moment, math.inf)


def _held_at(charge: Charge) -> float:
    return charge.entry.at
