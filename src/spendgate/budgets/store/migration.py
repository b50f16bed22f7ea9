"""Bringing a store of format 1 to format 2.

It all happens in the caller's transaction, so a migration that is interrupted leaves format 1 as it was. The work goes
in pages, which keeps memory flat and each statement within PostgreSQL's time-outs.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from spendgate.budgets.amounts import Amount
from spendgate.budgets.records import Entry, Line
from spendgate.budgets.store.balances import AMOUNT
from spendgate.budgets.store.database import Database, marks
from spendgate.budgets.store.transaction import Charge, add_to_summary, decode_entry

_PAGE = 2000


def migrate_from_1(database: Database) -> None:
    """The tables that format 2 adds must exist already."""
    for table, column in (
        ("budgets", "models TEXT"),
        ("budgets", "child_defaults TEXT"),
        ("tokens", "tags TEXT NOT NULL DEFAULT '{}'"),
        ("tokens", "read_only INTEGER NOT NULL DEFAULT 0"),
    ):
        database.execute(f"ALTER TABLE {table} ADD COLUMN {column}")
    # `entries` has a copy of a call for each of its budgets.
    for page in _pages(database, "entries", {"budget": "", "at": -1.0, "call_id": ""}, f"{AMOUNT}, entry"):
        names: defaultdict[tuple[float, str], str] = defaultdict(str)
        calls = {}
        for budget, at, call_id, *rest in page:
            names[at, call_id] += f" {budget}"
            calls[at, call_id] = rest
        database.execute_many(
            f"INSERT INTO calls VALUES ({marks(8)}) "
            "ON CONFLICT (at, call_id) DO UPDATE SET budgets = RTRIM(calls.budgets) || excluded.budgets",
            [(*key, f"{names[key]} ", *rest) for key, rest in calls.items()],
        )
    for page in _pages(database, "calls", {"at": -1.0, "call_id": ""}, f"budgets, entry, {AMOUNT}"):
        add_to_summary(
            database,
            [
                Charge(call_id, budgets.split(), _entry(text, at), Amount._make(amount))
                for at, call_id, budgets, text, *amount in page
            ],
        )
    database.execute("DROP TABLE entries")


def _pages(database: Database, table: str, before_first: dict[str, object], columns: str) -> Iterator[list[Any]]:
    """Every row, in the order of the table's key. Each starts with that key."""
    key, after = ", ".join(before_first), list(before_first.values())
    query = f"SELECT {key}, {columns} FROM {table} WHERE ({key}) > ({marks(len(after))}) ORDER BY {key} LIMIT {_PAGE}"
    while page := database.execute(query, after):
        yield page
        after = page[-1][: len(after)]


def _entry(text: str, at: float) -> Entry:
    try:
        return decode_entry(text)
    except msgspec.DecodeError:  # One damaged call must not lock its owner out of the store. Its amount is known.
        return Entry(0, at, "", (Line("(damaged)"),))
