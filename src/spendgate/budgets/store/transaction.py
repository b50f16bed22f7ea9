"""The reads and writes that admit and settle calls."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from spendgate.budgets.admission import Balance
from spendgate.budgets.limits import NOTHING, Amount, Limits
from spendgate.budgets.periods import Period, period_at
from spendgate.budgets.records import Entry
from spendgate.budgets.store.database import Database
from spendgate.errors import StoreError

LEASE_S = 10.0
_BATCH = 500  # Parameters in one statement.

_ENTRY = msgspec.json.Decoder(Entry)


class Shared(NamedTuple):
    """A named budget in its current period."""

    balance: Balance
    period: Period
    parent: str | None


class Posting(NamedTuple):
    """One call as the store sees it: at its worst case while it is held, then as it ended."""

    call_id: str
    entry: Entry
    runs: tuple[str, ...]  # The runs that journal it.
    budgets: tuple[tuple[str, int], ...]  # Each named budget that it counts against, with its period's start.


class OpenRun(NamedTuple):
    """What it takes to rebuild a run's record from its journal."""

    id: str
    limits: Limits
    started: float
    opening: bytes | None  # Its ledger as it was at the start.


def decode_entry(text: str) -> Entry:
    return _ENTRY.decode(text)


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Transaction:
    """Runs alone in the store. `now` is the database's clock, which every process that shares it agrees on."""

    def __init__(self, database: Database, now: float, owner: str) -> None:
        self.database = database
        self.now = now
        self.owner = owner

    def shared(self, name: str) -> Shared | None:
        rows = self.database.execute(
            "SELECT parent, per, timezone, max_nano_usd, max_tokens, max_model_calls, max_tool_calls"
            " FROM budgets WHERE name = ?",
            (name,),
        )
        if not rows:
            return None
        parent, per, timezone, *caps = rows[0]
        period = period_at(self.now, per, timezone)
        totals = [NOTHING, NOTHING]  # Spent, then held.
        for live, *amount in self.database.execute(
            """SELECT 0, nano_usd, tokens, model_calls, tool_calls FROM spend WHERE budget = ? AND period = ?
            UNION ALL
            SELECT CASE WHEN lease_end > ? THEN 1 ELSE 0 END,
                SUM(nano_usd), SUM(tokens), SUM(model_calls), SUM(tool_calls)
            FROM holds LEFT JOIN owners ON owners.id = owner WHERE budget = ? AND period = ? GROUP BY 1""",
            (name, period.start, self.now, name, period.start),
        ):
            totals[live] = totals[live].plus(Amount._make(map(int, amount)))
        return Shared(Balance(name, tuple(caps), totals[0], totals[1], period.resets), period, parent)

    def hold(self, postings: Sequence[Posting]) -> None:
        self._journal(postings)
        rows = [
            (budget, call_id, period, self.owner, *entry.amount, _encode(entry))
            for call_id, entry, _, budgets in postings
            for budget, period in budgets
        ]
        if rows:
            self.database.execute_many("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def settle(self, postings: Sequence[Posting]) -> None:
        """Replace holds by what really happened. Repeating it changes nothing, so a doubtful commit can be retried."""
        self._journal(postings)
        by_budget: dict[str, list[Posting]] = {}
        for posting in postings:
            for budget, _ in posting.budgets:
                by_budget.setdefault(budget, []).append(posting)
        for budget, settled in by_budget.items():
            for start in range(0, len(settled), _BATCH):
                self._book(budget, {posting.call_id: posting.entry for posting in settled[start : start + _BATCH]})

    def renew_lease(self) -> None:
        self.database.execute("DELETE FROM owners WHERE id = ? OR lease_end < ?", (self.owner, self.now))
        self.database.execute("INSERT INTO owners VALUES (?, ?)", (self.owner, self.now + LEASE_S))

    def open_run(self, key: str, run: OpenRun) -> None:
        header = _encode((run.limits, run.started))
        self.database.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", (run.id, key, header, run.opening))

    def unclosed_run(self, key: str) -> tuple[OpenRun, list[Entry]] | None:
        """The run under this key that never closed, with its calls; those in flight come at their worst case."""
        rows = self.database.execute("SELECT id, header, opening FROM runs WHERE run_key = ?", (key,))
        if not rows:
            return None
        run_id, header, opening = rows[0]
        journal = self.database.execute("SELECT entry FROM journal WHERE run = ? ORDER BY call_id", (run_id,))
        try:
            limits, started = msgspec.json.decode(header, type=tuple[Limits, float])
            entries = [decode_entry(text) for (text,) in journal]
        except msgspec.DecodeError as error:
            raise StoreError(
                f"the store {self.database.name} has a damaged record of run {run_id} ({error}); "
                "restore the store, or start a new ledger"
            ) from None
        return OpenRun(run_id, limits, started, opening), [entry for entry in entries if entry.state != "unsent"]

    def forget_run(self, run_id: str) -> None:
        self.database.execute("DELETE FROM journal WHERE run = ?", (run_id,))
        self.database.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def _journal(self, postings: Sequence[Posting]) -> None:
        if rows := [(run, call_id, _encode(entry)) for call_id, entry, runs, _ in postings for run in runs]:
            self.database.execute_many(
                "INSERT INTO journal VALUES (?, ?, ?) ON CONFLICT (run, call_id) DO UPDATE SET entry = excluded.entry",
                rows,
            )

    def _book(self, budget: str, entries: dict[str, Entry]) -> None:
        # Only a hold that is still there is booked, and to the period that held it.
        released = self.database.execute(
            f"DELETE FROM holds WHERE budget = ? AND call_id IN ({','.join('?' * len(entries))})"
            " RETURNING call_id, period",
            (budget, *entries),
        )
        rows = []
        totals: dict[int, Amount] = {}
        for call_id, period in released:
            if (entry := entries[call_id]).state != "unsent":
                rows.append((budget, period, call_id, _encode(entry)))
                totals[period] = totals.get(period, NOTHING).plus(entry.amount)
        if rows:
            self.database.execute_many("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
            self.database.execute_many(
                "INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (budget, period) DO UPDATE SET "
                + ", ".join(f"{field} = spend.{field} + excluded.{field}" for field in Amount._fields),
                [(budget, period, *total) for period, total in totals.items()],
            )
