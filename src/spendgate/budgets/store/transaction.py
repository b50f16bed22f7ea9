"""The reads and writes that admit and settle calls."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from spendgate.budgets.amounts import MAX_COUNT, NOTHING, Amount, Limits, total
from spendgate.budgets.records import Entry, Line
from spendgate.budgets.store.balances import AMOUNT, StoredBudget, batches, read_balances, read_settings
from spendgate.budgets.store.database import Database, marks
from spendgate.budgets.value import Value, replace
from spendgate.errors import StoreError

LEASE_S = 10.0
SLOT_S = 900  # The span of a row of `summary`. In every time zone, midnight is a multiple of it.
CHARGED_TO = "REPLACE(budgets, ?, '') <> budgets"
"""A condition on `calls` or `summary`. Its parameter is a budget's name between spaces."""

_SORTED = msgspec.json.Encoder(order="sorted")
_SUMS = ", ".join(f"{field} = {{table}}.{field} + excluded.{field}" for field in Amount._fields)
_ENTRY = msgspec.json.Decoder(Entry)

Key = tuple[object, ...]
Totals = dict[Key, Amount]
"""What to add to rows of `held` or `spend`, by their keys."""


class Posting(Value, frozen=True):
    """One call as the store sees it: at its worst case while it is held, then as it ended."""

    call_id: str
    entry: Entry
    amount: Amount  # The entry's.
    runs: tuple[str, ...]  # The runs that journal it.
    budgets: tuple[tuple[str, int], ...]  # Each named budget that it counts against, with its period's start.


class Charge(Value, frozen=True):
    """A call that has ended, or a credit, as it is recorded."""

    call_id: str
    budgets: list[str]
    entry: Entry
    amount: Amount

    @property
    def kind(self) -> str:
        return "credit" if self.amount.nano_usd < 0 else "assumed" if self.entry.state == "assumed" else "settled"

    def by_model(self) -> dict[str, Amount]:
        """Its amount, split between the models that answered. The call itself counts for the first."""
        first, *others = self.entry.lines
        shares = {first.model: self.amount}
        for line in others:
            share = _storable(Amount(line.nano_usd, line.tokens))
            shares[first.model] = shares[first.model].minus(share)
            shares[line.model] = shares.get(line.model, NOTHING).plus(share)
        return shares


class OpenRun(NamedTuple):
    """A run whose calls the store keeps until it closes."""

    id: str
    limits: Limits
    started: float


def decode_entry(text: str) -> Entry:
    return _ENTRY.decode(text)


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _storable(amount: Amount) -> Amount:
    """An absurd figure from an upstream must not overflow a column, and so jam every later transaction."""
    return amount if max(amount) <= MAX_COUNT else Amount._make(min(n, MAX_COUNT) for n in amount)


def _totals(amounts: Iterable[tuple[Key, Sequence[int]]]) -> Totals:
    grouped = defaultdict(list)
    for key, amount in amounts:
        grouped[key].append(amount)
    return {key: Amount._make(map(sum, zip(*group, strict=True))) for key, group in grouped.items()}


def _add(database: Database, table: str, key: str, totals: Totals) -> None:
    if rows := [(*keys, *amount) for keys, amount in totals.items()]:
        sums = _SUMS.format(table=table)
        database.execute_many(
            f"INSERT INTO {table} VALUES ({marks(len(rows[0]))}) ON CONFLICT ({key}) DO UPDATE SET {sums}", rows
        )


def _spaced(names: Iterable[str]) -> str:
    return f" {' '.join(sorted(names))} "


def add_to_summary(database: Database, charges: Iterable[Charge]) -> None:
    totals: Totals = {}
    for charge in charges:
        entry, budgets = charge.entry, _spaced(charge.budgets)
        slot, tags = int(entry.at // SLOT_S) * SLOT_S, _SORTED.encode(entry.tags).decode()
        for model, amount in charge.by_model().items():
            # PostgreSQL's text cannot hold a NUL, and its keys cannot be as long as these columns together.
            group = budgets, charge.kind, model.replace("\0", "\ufffd"), entry.provider, entry.token, entry.run, tags
            key = slot, hashlib.blake2b("\0".join(group).encode(), digest_size=12).hexdigest(), *group
            totals[key] = totals[key].plus(amount) if key in totals else amount
    _add(database, "summary", "slot, digest", totals)


class Transaction:
    """Runs alone in the store. `now` is the database's clock, which every process that shares it agrees on."""

    def __init__(self, database: Database, now: float, owner: str) -> None:
        self.database = database
        self.now = now
        self.owner = owner

    def lineages(self, names: Iterable[str]) -> dict[str, StoredBudget]:
        """These named budgets and their ancestors, as far as they exist."""
        return read_balances(self.database, self.now, read_settings(self.database, names))

    def live_tokens(self, digests: Sequence[str]) -> set[str]:
        """Those of these tokens that are good right now."""
        live = "SELECT digest FROM tokens WHERE revoked IS NULL AND (expires IS NULL OR expires > ?) AND digest IN"
        found = (self.database.execute(f"{live} ({marks(len(some))})", [self.now, *some]) for some in batches(digests))
        return {digest for rows in found for (digest,) in rows}

    def hold(self, postings: Sequence[Posting]) -> None:
        if journal := [(run, each.call_id, encode(each.entry)) for each in postings for run in each.runs]:
            self.database.execute_many("INSERT INTO journal VALUES (?, ?, ?)", journal)
        if rows := [
            (each.call_id, budget, period, self.owner, *_storable(each.amount), encode(each.entry))
            for each in postings
            for budget, period in each.budgets
        ]:
            self.database.execute_many("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            self.add_held(_totals([(row[1:4], row[4:8]) for row in rows]))

    def settle(self, postings: Sequence[Posting]) -> None:
        """Replace holds by what really happened. Repeating it changes nothing, so a doubtful commit can be retried."""
        if journal := [(encode(each.entry), run, each.call_id) for each in postings for run in each.runs]:
            self.database.execute_many("UPDATE journal SET entry = ? WHERE run = ? AND call_id = ?", journal)
        for batch in batches([posting for posting in postings if posting.budgets]):
            self._book({posting.call_id: posting for posting in batch})

    def add_held(self, totals: Totals) -> None:
        _add(self.database, "held", "budget, period, owner", totals)

    def add_spend(self, totals: Totals) -> None:
        _add(self.database, "spend", "budget, period", totals)

    def record(self, charges: Sequence[Charge]) -> None:
        """Keep calls for exports and reports. `add_spend` is what counts them against their budgets."""
        self.database.execute_many(
            "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (each.entry.at, each.call_id, _spaced(each.budgets), *each.amount, encode(each.entry))
                for each in charges
            ],
        )
        add_to_summary(self.database, charges)

    def renew_lease(self) -> None:
        self.database.execute(f"DELETE FROM held WHERE ({AMOUNT}) = (0, 0, 0, 0)")
        self.database.execute("DELETE FROM owners WHERE id = ? OR lease_end < ?", (self.owner, self.now))
        self.database.execute("INSERT INTO owners VALUES (?, ?)", (self.owner, self.now + LEASE_S))

    def resume_run(self, key: str, run_id: str, limits: Limits, started: float) -> tuple[OpenRun, list[Entry]]:
        """The run under this key that never closed, with its calls, or else a new one as described."""
        if found := self.unclosed_run(key):
            return found
        self.database.execute("INSERT INTO runs VALUES (?, ?, ?, NULL)", (run_id, key, encode((limits, started))))
        return OpenRun(run_id, limits, started), []

    def unclosed_run(self, key: str) -> tuple[OpenRun, list[Entry]] | None:
        """The run under this key that never closed, with its calls; those in flight come at their worst case."""
        rows = self.database.execute("SELECT id, header FROM runs WHERE run_key = ?", (key,))
        if not rows:
            return None
        run_id, header = rows[0]
        journal = self.database.execute("SELECT entry FROM journal WHERE run = ? ORDER BY call_id", (run_id,))
        try:
            limits, started = msgspec.json.decode(header, type=tuple[Limits, float])
            entries = [decode_entry(text) for (text,) in journal]
        except msgspec.DecodeError as error:
            raise StoreError(
                f"the store {self.database.name} has a damaged record of run {run_id} ({error}); "
                "restore the store, or start a new ledger"
            ) from None
        return OpenRun(run_id, limits, started), [entry for entry in entries if entry.state != "unsent"]

    def forget_run(self, run_id: str) -> None:
        self.database.execute("DELETE FROM journal WHERE run = ?", (run_id,))
        self.database.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def _book(self, postings: dict[str, Posting]) -> None:
        # Only a hold that is still there is booked, and to the period that held it.
        released = self.database.execute(
            f"DELETE FROM holds WHERE call_id IN ({marks(len(postings))}) "
            f"RETURNING call_id, budget, period, owner, {AMOUNT}",
            list(postings),
        )
        charges: dict[str, Charge] = {}
        spent = []
        for call_id, budget, period, *_ in released:
            posting = postings[call_id]
            if posting.entry.state != "unsent":
                if call_id not in charges:
                    charges[call_id] = Charge(call_id, [], posting.entry, _storable(posting.amount))
                charges[call_id].budgets.append(budget)
                spent.append(((budget, period), charges[call_id].amount))
        for posting in postings.values():
            if posting.call_id not in charges and posting.entry.state != "unsent" and (excess := self._excess(posting)):
                charges[excess.call_id] = excess
                spent += [(key, excess.amount) for key in posting.budgets]
        self.record(list(charges.values()))
        freed = _totals([(row[1:4], row[4:]) for row in released])
        self.add_held({key: NOTHING.minus(amount) for key, amount in freed.items()})
        self.add_spend(_totals(spent))

    def _excess(self, posting: Posting) -> Charge | None:
        """What a call was billed above its record, where a credit made its hold final while its process slept."""
        excess_id = f"{posting.call_id}-excess"
        recorded = self.database.execute(
            f"SELECT {AMOUNT} FROM calls WHERE at = ? AND call_id IN (?, ?)",
            (posting.entry.at, posting.call_id, excess_id),
        )
        nano_usd, tokens, *_ = _storable(posting.amount).minus(total(map(Amount._make, recorded))).highest(NOTHING)
        if not (recorded and (nano_usd or tokens)):
            return None
        line = Line(posting.entry.lines[0].model, input_tokens=tokens, fee_nano=nano_usd)
        entry = replace(posting.entry, lines=(line,), model_calls=0, tool_calls=0)
        return Charge(excess_id, [budget for budget, _ in posting.budgets], entry, entry.amount)
