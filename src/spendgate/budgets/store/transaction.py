"""The reads and writes that admit and settle calls."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from spendgate.budgets.limits import MAX_COUNT, Amount, Limits
from spendgate.budgets.records import Entry
from spendgate.budgets.store.balances import AMOUNT, batches, read_balances, read_settings
from spendgate.budgets.store.balances import Shared as Shared
from spendgate.budgets.store.database import Database, marks
from spendgate.errors import StoreError

LEASE_S = 10.0

_ENTRY = msgspec.json.Decoder(Entry)

Totals = defaultdict[tuple[object, ...], Amount]
"""What to add to rows of `held` or `spend`, by their keys."""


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


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _storable(entry: Entry) -> Amount:
    """An absurd figure from an upstream must not overflow a column, and so jam every later transaction."""
    amount = entry.amount
    return amount if max(amount) <= MAX_COUNT else Amount._make(min(n, MAX_COUNT) for n in amount)


class Transaction:
    """Runs alone in the store. `now` is the database's clock, which every process that shares it agrees on."""

    def __init__(self, database: Database, now: float, owner: str) -> None:
        self.database = database
        self.now = now
        self.owner = owner

    def lineages(self, names: Iterable[str]) -> dict[str, Shared]:
        """These named budgets and their ancestors, as far as they exist."""
        return read_balances(self.database, self.now, read_settings(self.database, names))

    def hold(self, postings: Sequence[Posting]) -> None:
        if journal := [(run, call_id, encode(entry)) for call_id, entry, runs, _ in postings for run in runs]:
            self.database.execute_many("INSERT INTO journal VALUES (?, ?, ?)", journal)
        rows = []
        held: Totals = defaultdict(Amount)
        for call_id, entry, _, budgets in postings:
            if budgets:
                amount, text = _storable(entry), encode(entry)
                for budget, period in budgets:
                    rows.append((call_id, budget, period, self.owner, *amount, text))
                    held[budget, period, self.owner] = held[budget, period, self.owner].plus(amount)
        if rows:
            self.database.execute_many("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            self.add_held(held)

    def settle(self, postings: Sequence[Posting]) -> None:
        """Replace holds by what really happened. Repeating it changes nothing, so a doubtful commit can be retried."""
        if journal := [(encode(entry), run, call_id) for call_id, entry, runs, _ in postings for run in runs]:
            self.database.execute_many("UPDATE journal SET entry = ? WHERE run = ? AND call_id = ?", journal)
        for batch in batches([posting for posting in postings if posting.budgets]):
            self._book({posting.call_id: posting.entry for posting in batch})

    def add_held(self, totals: Totals) -> None:
        self._add("held", "budget, period, owner", totals)

    def add_spend(self, totals: Totals) -> None:
        self._add("spend", "budget, period", totals)

    def renew_lease(self) -> None:
        self.database.execute(f"DELETE FROM held WHERE ({AMOUNT}) = (0, 0, 0, 0)")
        self.database.execute("DELETE FROM owners WHERE id = ? OR lease_end < ?", (self.owner, self.now))
        self.database.execute("INSERT INTO owners VALUES (?, ?)", (self.owner, self.now + LEASE_S))

    def open_run(self, key: str, run: OpenRun) -> None:
        header = encode((run.limits, run.started))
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

    def _book(self, entries: dict[str, Entry]) -> None:
        # Only a hold that is still there is booked, and to the period that held it.
        released = self.database.execute(
            f"DELETE FROM holds WHERE call_id IN ({marks(len(entries))}) "
            f"RETURNING call_id, budget, period, owner, {AMOUNT}",
            list(entries),
        )
        charges = {call_id: (_storable(e), encode(e)) for call_id, e in entries.items() if e.state != "unsent"}
        rows = []
        held: Totals = defaultdict(Amount)
        spend: Totals = defaultdict(Amount)
        for call_id, budget, period, owner, *worst in released:
            held[budget, period, owner] = held[budget, period, owner].minus(Amount._make(worst))
            if call_id in charges:
                amount, text = charges[call_id]
                rows.append((budget, entries[call_id].at, call_id, *amount, text))
                spend[budget, period] = spend[budget, period].plus(amount)
        self.database.execute_many("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.add_held(held)
        self.add_spend(spend)

    def _add(self, table: str, key: str, totals: Totals) -> None:
        if rows := [(*keys, *amount) for keys, amount in totals.items()]:
            sums = ", ".join(f"{field} = {table}.{field} + excluded.{field}" for field in Amount._fields)
            self.database.execute_many(
                f"INSERT INTO {table} VALUES ({marks(len(rows[0]))}) ON CONFLICT ({key}) DO UPDATE SET {sums}", rows
            )
