"""A call's record as rows of whatever columns a ledger has."""

import time
from collections.abc import Collection, Iterator
from functools import lru_cache

from spendgate.budgets.money import usd_text
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.ledger.cells import RATE_COLUMNS, TOKEN_COLUMNS, as_word, escape

Row = dict[str, str]
"""Cells by header, as they stand in the file."""

MAX_NAME_CHARS = 200
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

_STATE_NOTES = {"assumed": "charged its whole hold", "rejected": "rejected", "unsent": "unsent"}
_CACHE_PARTS = ((1, "cache write"), (2, "cache read"))


def time_text(seconds: float) -> str:
    return time.strftime(TIME_FORMAT, time.gmtime(seconds))


def notes(entry: Entry) -> list[str]:
    """What a reader should know about a call besides its cost."""
    found = [
        entry.breach and "breach",
        entry.lowered_to is not None and f"lowered to {entry.lowered_to}",
        entry.cut and "cut",
        _STATE_NOTES.get(entry.state),
        entry.unpriced and "unpriced",
    ]
    return [note for note in found if note]


class Layout:
    """Fits entries to a table. `read` names the columns that formulas read, whose text must stand as it is."""

    def __init__(self, headers: Collection[str], read: Collection[str]) -> None:
        self._headers = frozenset(headers)
        self._read = frozenset(read)
        self._missing = [
            (kind, part)
            for kind, part in _CACHE_PARTS
            if not {TOKEN_COLUMNS[kind], RATE_COLUMNS[kind]} <= self._headers
        ]

    def rows(self, entry: Entry) -> list[Row]:
        rows = []
        remarks = notes(entry)
        for line in entry.lines:
            for part, piece in self._pieces(line):
                rows.append(self._row(entry, piece, [part] if part else remarks, first=not rows))
        return rows

    def _pieces(self, line: Line) -> Iterator[tuple[str, Line]]:
        """The line, then a row of plain input for each rate that has no columns, so that the Cost rule stays true."""
        extras = []
        for kind, part in self._missing:
            if tokens := (line.cache_write_tokens, line.cache_read_tokens)[kind - 1]:
                extras.append((part, Line(line.model, Rates(input=line.rates[kind]), tokens)))
        if line.fee_nano and "Fee" not in self._headers:
            extras.append(("fee, as one token", Line(line.model, Rates(input=line.fee_nano * 1_000_000), 1)))
        yield "", line
        yield from extras

    def _row(self, entry: Entry, line: Line, remarks: list[str], *, first: bool) -> Row:
        step, note = str(entry.step), ", ".join(remarks)
        # A table with no place for the label or the note shows them with the step.
        if entry.label and "Label" not in self._headers:
            step += " " + entry.label[:MAX_NAME_CHARS]
        if note and "Note" not in self._headers:
            step += f" ({note})"
        row = {
            "Step": step if step.isdigit() else name_cell(step, limit=None),
            "Time": time_text(entry.at),
            "Label": name_cell(entry.label, guard="Label" not in self._read),
            "Model": name_cell(line.model, guard="Model" not in self._read),
            "Note": note,
            "Fee": usd_text(line.fee_nano, 0) if line.fee_nano else "0",
            "ModelCalls": str(entry.model_calls) if first else "0",
            "ToolCalls": str(entry.tool_calls) if first else "0",
        }
        row.update(zip(TOKEN_COLUMNS, map(str, line[2:6]), strict=True))
        row.update(zip(RATE_COLUMNS, rate_cells(line.rates), strict=True))
        return row


@lru_cache(maxsize=1024)
def name_cell(name: str, *, guard: bool = True, limit: int | None = MAX_NAME_CHARS) -> str:
    cell = escape(name[:limit])
    return as_word(cell) if guard else cell


@lru_cache(maxsize=1024)
def rate_cells(rates: Rates) -> tuple[str, ...]:
    return tuple(map(usd_text, rates))
