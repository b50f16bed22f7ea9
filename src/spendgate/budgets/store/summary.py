"""Reading the totals that the store keeps for reports, without holding up the calls that are being made."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from math import ceil
from typing import Any

from spendgate.budgets.amounts import Amount
from spendgate.budgets.periods import period_at, zone_named
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import CHARGED_TO

_ROWS_A_QUERY = 200_000
_END_OF_TIME = 2**62
_SUMS = ", ".join(f"CAST(SUM({field}) AS BIGINT)" for field in Amount._fields)


def daily_totals(
    store: Store, name: str, columns: Sequence[str], start: float, end: float, timezone: str = "UTC"
) -> Iterator[tuple[date, list[Any]]]:
    """For each day, the budget's totals by these columns of `summary`. A row ends with the fields of `Amount`.

    It covers the slots that begin from `start` and before `end`.
    """
    while (first := _slot(store, start, 0)) is not None and first < end:
        start = min(period_at(first, "day", timezone).end, end)
        if rows := _totals(store, name, columns, first, start):
            yield datetime.fromtimestamp(first, zone_named(timezone)).date(), rows


def partial_totals(store: Store, name: str, columns: Sequence[str], start: float, end: float) -> Iterator[list[Any]]:
    """As `daily_totals`, but in as few parts as keep each query well within PostgreSQL's time-out."""
    while start < end:
        last = _slot(store, start, _ROWS_A_QUERY)
        stop = min(end, _END_OF_TIME if last is None else last + 1)
        yield _totals(store, name, columns, start, stop)
        start = end if last is None else stop


def _slot(store: Store, start: float, skipped_rows: int) -> int | None:
    query = "SELECT slot FROM summary WHERE slot >= ? ORDER BY slot LIMIT 1 OFFSET ?"
    _, rows = store.read(query, (ceil(start), skipped_rows))
    return int(rows[0][0]) if rows else None


def _totals(store: Store, name: str, columns: Sequence[str], start: float, end: float) -> list[Any]:
    keys = ", ".join(columns)
    query = f"SELECT {keys}, {_SUMS} FROM summary WHERE slot >= ? AND slot < ? AND {CHARGED_TO} GROUP BY {keys}"
    return store.read(query, (ceil(start), ceil(end), f" {name} "))[1]
