"""A call's record as rows of whatever columns a ledger has."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache

from spendgate.budgets.amounts import Amount, usd_text
from spendgate.budgets.records import Entry, Line, Rates, State
from spendgate.ledger.cells import (
    MAX_NAME_CHARS,
    RATE_COLUMNS,
    TIME_FORMAT,
    TOKEN_COLUMNS,
    as_word,
    escape,
)

Row = dict[str, str]
"""Cells by header, as they stand in the file."""

Priced = list[tuple[int, int]]
"""Counts of tokens, each with its rate."""

STATE_NOTES: dict[State, str] = {"assumed": "charged its whole hold", "rejected": "rejected", "unsent": "unsent"}
CACHE_PARTS = ((1, "cache write"), (2, "cache read"))
FEE_PART = "fee as one token"
ALLOWANCE = "allowance"
BLENDED = "average rates"

_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_NOT_IN_A_COMMENT = re.compile(r"[<>|`]|-(?=-)|[^ -~]")


def time_text(seconds: float) -> str:
    return time.strftime(TIME_FORMAT, time.gmtime(seconds))


def comment_json(value: object) -> str:
    """JSON in ASCII that can end neither an HTML comment nor a table's cell. A lone surrogate becomes `?`."""
    return _NOT_IN_A_COMMENT.sub(_json_escape, _to_json(value).encode(errors="replace").decode())


def _json_escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}" if found[0] < "\x80" else json.dumps(found[0])[1:-1]


def allowance_entry(gap: Amount, step: int, at: float) -> Entry:
    """The charge for what a run that died may have spent beyond its rows."""
    line = Line("", input_tokens=gap.tokens, fee_nano=gap.nano_usd)
    return Entry(step, at, ALLOWANCE, (line,), "assumed", gap.model_calls, gap.tool_calls)


def notes(entry: Entry) -> list[str]:
    """What a reader should know about a call besides its cost."""
    found = [
        entry.breach and "breach",
        entry.lowered_to is not None and f"lowered to {entry.lowered_to}",
        entry.cut and "cut",
        STATE_NOTES.get(entry.state),
        entry.unpriced and "unpriced",
    ]
    return [note for note in found if note]


class Layout:
    """Fits entries to a table. `read` names the columns that formulas read, whose text must stand as it is.

    With `one_row`, a call that would take a row per rate takes one, at its average rates.

    A call's first row keeps its provider, request id and token, and its run and tags where they are not those of the
    run that writes it, as JSON in a comment. A table with neither a `Provider` nor a `Note` column keeps none.
    """

    def __init__(self, headers: Collection[str], read: Collection[str], *, one_row: bool) -> None:
        self._one_row = one_row
        self._headers = frozenset(headers)
        self._read = frozenset(read)
        self.comment_column = next((name for name in ("Provider", "Note") if name in self._headers - self._read), None)
        self._missing = [
            (kind, part) for kind, part in CACHE_PARTS if not {TOKEN_COLUMNS[kind], RATE_COLUMNS[kind]} <= self._headers
        ]

    def rows(self, entry: Entry, run_id: str = "", run_tags: Mapping[str, str] | None = None) -> list[Row]:
        rows: list[Row] = []
        remarks = notes(entry)
        for line in entry.lines:
            for part, piece in self._pieces(line):
                rows.append(self._row(entry, piece, [part] if part else remarks, first=not rows))
        if self._one_row and len(rows) > 1:
            rows = [self._row(entry, self._merged(entry, _average_rate), [*remarks, BLENDED], first=True)]
        if self.comment_column:
            rows[0][self.comment_column] += self._comment(entry, run_id, run_tags or {})
        return rows

    def _comment(self, entry: Entry, run_id: str, run_tags: Mapping[str, str]) -> str:
        texts = {
            "provider": entry.provider if self.comment_column != "Provider" else "",
            "request": entry.request_id,
            "token": entry.token,
            "run": entry.run if entry.run != run_id else "",
        }
        kept: dict[str, object] = {key: text[:MAX_NAME_CHARS] for key, text in texts.items() if text}
        if entry.tags != run_tags:
            kept["tags"] = dict(entry.tags)
        return f"<!--{comment_json(kept)}-->" if kept else ""

    def worst_case(self, entry: Entry) -> Row:
        """The call as one row that costs no less than it does, so that a limit on a row bounds the whole call."""
        return self._row(entry, self._merged(entry, _dearest_rate), notes(entry), first=True)

    def most_rows(self, entry: Entry) -> int:
        """How many rows this worst case may take once its real usage is known."""
        if self._one_row:
            return 1
        fee_rows = 0 if "Fee" in self._headers else sum(line.fee_nano != 0 for line in entry.lines)
        return sum(1 + len(self._missing) * any(line.rates) for line in entry.lines) + fee_rows

    def _merged(self, entry: Entry, rate_of: Callable[[Priced], int]) -> Line:
        """All its lines as one. What has no column of its own counts as input."""
        columns: list[Priced] = [[(0, rate)] for rate in entry.lines[0].rates]
        missing = dict(self._missing)
        for line in entry.lines:
            for kind, (tokens, rate) in enumerate(zip(line.counts, line.rates, strict=True)):
                if tokens:
                    columns[0 if kind in missing else kind].append((tokens, rate))
        fresh, written, read, output = (sum(tokens for tokens, _ in column) for column in columns)
        rates = list(map(rate_of, columns))
        fee_nano = sum(line.fee_nano for line in entry.lines)
        if fee_nano and "Fee" not in self._headers:
            rates[0] = _average_rate([(fresh, rates[0]), (1, fee_nano * 1_000_000)])
            fresh += 1
        return Line(entry.lines[0].model, Rates._make(rates), fresh, written, read, output, fee_nano)

    def _pieces(self, line: Line) -> Iterator[tuple[str, Line]]:
        """The line, then a row of plain input for each rate that has no columns, so that the Cost rule stays true."""
        extras = []
        for kind, part in self._missing:
            if tokens := line.counts[kind]:
                extras.append((part, Line(line.model, Rates(input=line.rates[kind]), tokens)))
        if line.fee_nano and "Fee" not in self._headers:
            extras.append((FEE_PART, Line(line.model, Rates(input=line.fee_nano * 1_000_000), 1)))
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
            "Provider": name_cell(entry.provider, guard="Provider" not in self._read),
            "Cost": usd_text(line.nano_usd, 9),  # Exact. A document's own rule may make something else of the row.
            "Fee": usd_text(line.fee_nano, 0) if line.fee_nano else "0",
            "ModelCalls": str(entry.model_calls) if first else "0",
            "ToolCalls": str(entry.tool_calls) if first else "0",
        }
        row.update(zip(TOKEN_COLUMNS, map(str, line.counts), strict=True))
        row.update(zip(RATE_COLUMNS, rate_cells(line.rates), strict=True))
        return row


def _dearest_rate(priced: Priced) -> int:
    return max(rate for _, rate in priced)


def _average_rate(priced: Priced) -> int:
    """Rounded up."""
    total = sum(tokens for tokens, _ in priced)
    return -(-sum(tokens * rate for tokens, rate in priced) // total) if total else priced[0][1]


@lru_cache(maxsize=1024)
def name_cell(name: str, *, guard: bool = True, limit: int | None = MAX_NAME_CHARS) -> str:
    cell = escape(name[:limit])
    return as_word(cell) if guard else cell


@lru_cache(maxsize=1024)
def rate_cells(rates: Rates) -> tuple[str, ...]:
    return tuple(map(usd_text, rates))
