"""A ledger's rows, read back as calls."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from math import ceil
from typing import NamedTuple, TypeVar

import msgspec

from spendgate.budgets.amounts import Amount, nano_up
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.budgets.value import replace
from spendgate.ledger.book import Book, number
from spendgate.ledger.cells import RATE_COLUMNS, TOKEN_COLUMNS, cell_name, unescape
from spendgate.ledger.rows import BLENDED, CACHE_PARTS, FEE_PART, STATE_NOTES
from spendgate.ledger.seal import SealedState
from spendgate.vmark import read_number

T = TypeVar("T")

PARTS = (*(part for _, part in CACHE_PARTS), FEE_PART)
_MARK = "(?:{})".format("|".join([*PARTS, *STATE_NOTES.values(), BLENDED, "breach|cut|unpriced|lowered to [0-9]+"]))


class RunRows(NamedTuple):
    """The rows that one run wrote, and what holds for each of them unless it says otherwise."""

    rows: range
    run_id: str
    started: float
    tags: Mapping[str, str]
    provider: str


class _CallComment(msgspec.Struct):
    provider: str = ""
    request: str = ""
    token: str = ""
    run: str = ""
    tags: dict[str, str] | None = None


def total(book: Book, amounts: Sequence[Amount], sealed: SealedState) -> Amount:
    """What all rows have spent: in dollars, their exact cost or the document's own total, whichever is higher."""
    exact_nano, tokens = sum(amount.nano_usd for amount in amounts), sum(amount.tokens for amount in amounts)
    stated = number(book.evaluation, "calls.spent")
    stated_nano = sum(numbers(book, "Cost", nano_up)) if stated is None else nano_up(stated)
    # A table without these columns leaves the counts to the last seal.
    counts = {"ModelCalls": sealed.model_calls + len(book.table) - sealed.rows, "ToolCalls": sealed.tool_calls}
    calls = (sum(numbers(book, name)) if name in book.inputs else count for name, count in counts.items())
    return Amount(max(exact_nano, stated_nano), tokens, *calls)


def numbers(book: Book, header: str, convert: Callable[[Decimal], int] = ceil) -> list[int]:
    """A column's values. A missing column, or a cell that is not a number, counts as 0."""
    if computed := book.evaluation.columns.get(f"calls.{header}"):
        return [convert(value) if isinstance(value, Decimal) else 0 for value in computed]

    def read(text: str) -> int:
        if text.isascii() and text.isdigit() and len(text) < 20:
            return convert(Decimal(text))
        return convert(found.value) if (found := read_number(text)) else 0

    return _column(book, header, read)


def lines(book: Book) -> Iterator[Line]:
    """Each row's tokens at its rates, whatever the document's `Cost` rule makes of them."""
    rates = map(cache(Rates), *(numbers(book, header, nano_up) for header in RATE_COLUMNS))
    tokens = (numbers(book, header) for header in TOKEN_COLUMNS)
    return map(Line, _column(book, "Model", unescape), rates, *tokens, numbers(book, "Fee", nano_up))


def row_amounts(book: Book) -> list[Amount]:
    """What each row counts against the limits, at its exact cost."""
    if "ModelCalls" in book.sheet.columns:
        model_calls = numbers(book, "ModelCalls")
    else:
        model_calls = [int(note not in PARTS) for note in row_notes(book)]
    costs, tokens = [], []
    for line in lines(book):
        costs.append(line.nano_usd)
        tokens.append(line.tokens)
    return list(map(Amount, costs, tokens, model_calls, numbers(book, "ToolCalls")))


def _column(book: Book, header: str, read: Callable[[str], T]) -> list[T]:
    column = book.sheet.columns.get(header)
    return list(map(cache(read), book.table.texts(column.index) if column else [""] * len(book.table)))


def _sources(book: Book, header: str, read: Callable[[str], T]) -> list[T]:
    """As `_column`, from the cells as they stand, for one whose comments would make each cell slow to parse."""
    column = book.sheet.columns.get(header)
    return list(map(cache(read), book.table.sources(column.index))) if column else [read("")] * len(book.table)


def entries(book: Book, runs: Sequence[RunRows]) -> list[Entry]:
    """The calls, which add up to the document's own `Cost` column. A run's rows have its id, tags and provider."""
    found: list[Entry] = []
    counts_calls = "ModelCalls" in book.sheet.columns
    writers: list[RunRows | None] = [None] * len(book.table)
    for run in runs:
        writers[run.rows.start : run.rows.stop] = [run] * len(run.rows)
    texts = (_column(book, header, cell_name) for header in ("Step", "Label"))
    counts = (numbers(book, header) for header in ("ModelCalls", "ToolCalls"))
    costs, times = numbers(book, "Cost", nano_up), _column(book, "Time", seconds)
    rows = zip(lines(book), costs, times, *texts, row_notes(book), *counts, _comments(book), writers, strict=False)
    for line, cost, at, step, label, note, model_calls, tool_calls, comment, writer in rows:
        # Only a run puts a label and a note in `Step`. Anyone else's text is all name, even `2024 (draft)`.
        step_number, step_label, _ = _split_step(step) if writer or step.isdigit() else (0, step, "")
        if cost != line.nano_usd:
            line = replace(line, fee_nano=line.fee_nano + cost - line.nano_usd)
        is_part = not (model_calls or tool_calls) if counts_calls else note in PARTS
        if is_part and found and step_number == found[-1].step and label in ("", found[-1].label):
            found[-1] = _joined(found[-1], line, note)
            continue
        entry = Entry(
            step=step_number or (found[-1].step if found else 0) + 1,
            at=at or (writer.started if writer else 0.0),
            label=label or step_label,
            lines=(line,),
            model_calls=model_calls if counts_calls else 1,
            tool_calls=tool_calls,
            tags=comment.tags if comment.tags is not None else writer.tags if writer else {},
            token=comment.token,
            run=comment.run or (writer.run_id if writer else ""),
            provider=comment.provider or (writer.provider if writer else ""),
            request_id=comment.request,
        )
        found.append(_noted(entry, note) if note else entry)
    return found


def row_notes(book: Book) -> list[str]:
    """Each row's note, which stands in `Step` where the table has no column for it."""
    if "Note" in book.sheet.columns:
        return _sources(book, "Note", cell_name)
    return _column(book, "Step", lambda step: _split_step(unescape(step))[2])


def _comments(book: Book) -> Iterator[_CallComment]:
    names = _sources(book, "Provider", cell_name)
    for name, *cells in zip(names, _sources(book, "Provider", str), _sources(book, "Note", str), strict=True):
        comment = _CallComment()
        for cell in cells:
            if (start := cell.find("<!--{")) >= 0:
                with suppress(ValueError):  # Then somebody else wrote it.
                    comment = msgspec.json.decode(cell[start + 4 : -3], type=_CallComment)
        comment.provider = comment.provider or name
        yield comment


def _split_step(step: str) -> tuple[int, str, str]:
    """Its number or 0, its label and its note: `7 critic (cut)` has all three."""
    found = re.fullmatch(rf"([0-9]{{1,15}})(?: (.*?))??(?: \(({_MARK}(?:, {_MARK})*)\))?", step)
    return (int(found[1]), found[2] or "", found[3] or "") if found else (0, step, "")


def _joined(entry: Entry, line: Line, note: str) -> Entry:
    """With one more row of the same call. One that stood in for a missing column goes back to what it was."""
    rates = entry.lines[-1].rates
    if note == FEE_PART:
        line = Line(line.model, rates, fee_nano=line.nano_usd)
    elif note in PARTS:
        kind = note.replace(" ", "_")
        rates = rates._replace(**{kind: line.rates.input})
        line = Line(line.model, rates, fee_nano=line.fee_nano, **{f"{kind}_tokens": line.input_tokens})
    return replace(entry, lines=(*entry.lines, line))


def _noted(entry: Entry, note: str) -> Entry:
    marks = note.split(", ")
    lowered = re.search(r"lowered to ([0-9]{1,15})", note)
    return replace(
        entry,
        state=next((state for state, mark in STATE_NOTES.items() if mark in marks), "settled"),
        lowered_to=int(lowered[1]) if lowered else None,
        cut="cut" in marks,
        breach="breach" in marks,
        unpriced="unpriced" in marks,
    )


def seconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return 0.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
