"""`init`, `gate` and `record`: a ledger that any harness can ask before a call, and tell after it."""

import os
import time
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from spendgate.budgets.amounts import UNLIMITED, Limit, Limits, dollars, nano_down
from spendgate.errors import LedgerError, UsageError
from spendgate.ledger import files
from spendgate.ledger.book import Book, number, split_lines
from spendgate.ledger.cells import (
    CAPS,
    COUNT_COLUMNS,
    FORMAT_1_COLUMNS,
    RATE_COLUMNS,
    TIME_FORMAT,
    TOKEN_COLUMNS,
    TOTALS,
    ambiguous_count,
    escape,
)
from spendgate.ledger.overview import lay_out
from spendgate.vmark import Evaluation, Fault, apply_edits, canonical
from spendgate.vmark.values import BARE, match_number


class Verdict(NamedTuple):
    """True if every assert holds. `spent` and `remaining` count the row, unless `gate` refused it.

    An amount is None where the document does not define it.
    """

    ok: bool
    step: int
    appended: bool
    cost: Decimal | None
    spent: Decimal | None
    remaining: Decimal | None
    budget: Decimal | None
    problems: list[str]
    message: str = ""

    def __bool__(self) -> bool:
        return self.ok


class _GatedBook(Book):
    @cached_property
    def unrecovered_rows(self) -> list[dict[str, str]]:
        """A row for what open runs may have spent beyond their own rows, if there is any such."""
        if not any(run.ended == "open" for run in self.runs):
            return []
        from spendgate.ledger.rows import Layout, allowance_entry  # Slow to import, and most ledgers need neither.
        from spendgate.ledger.run_rows import recorded_runs, unrecovered

        if not any(gap := unrecovered(recorded_runs(self))):
            return []
        row = Layout(self.inputs, (), one_row=True).worst_case(allowance_entry(gap, self.steps, time.time()))
        return [{header: row[header] for header in self.inputs if header in row}]

    def counted(self) -> Evaluation:
        """With the rows added so far, and with any allowance that was not recovered."""
        return self.tally.trial(self.unrecovered_rows)


def init(
    path: files.StrPath,
    *,
    max_usd: object = None,
    max_tokens: object = None,
    max_model_calls: object = None,
    max_tool_calls: object = None,
) -> None:
    """Write an empty ledger with these caps."""
    from spendgate.ledger.template import new_ledger  # Not at the top, where `gate` would pay for it.

    limits = Limits.parse(max_usd, max_tokens, max_model_calls, max_tool_calls)
    if limits == UNLIMITED:
        raise UsageError("a ledger needs a limit, such as --max-usd 2")
    with files.writing(path) as place:
        if files.read(place):
            raise LedgerError(f"{path} already exists; edit its cap there, or name a new file")
        files.replace(place, [new_ledger(limits, sealed=False).encode()])


def gate(path: files.StrPath, row: Mapping[str, object] | None = None, *, append: bool = False) -> Verdict:
    """Whether every assert holds with this row added; with no row, whether anything is left.

    With `append`, a row that fits is added in the same atomic step.
    """
    if not append:
        book = _with_room(_open(path, path))
        return _project(book, row, append=False) if row else _anything_left(book)
    if not row:
        raise UsageError("--append needs a row, given as COLUMN=VALUE")
    with files.writing(path) as place:
        book = _with_room(_open(place, path))
        verdict = _project(book, row, append=True)
        if verdict:
            _save(book, place)
    return verdict


def record(path: files.StrPath, row: Mapping[str, object]) -> Verdict:
    """Append what really happened, whatever the asserts then say. A correction has negative amounts."""
    with files.writing(path) as place:
        book = _open(place, path)
        cost = _cost(_add(book, _cells(book, row)))
        _save(book, place)
    after = book.counted()
    return _worded(book, _verdict(book, after, book.problems(after), cost, appended=True))


def _open(place: files.StrPath, path: files.StrPath) -> _GatedBook:
    book = _GatedBook.load(place, os.fspath(path))
    if not book.evaluation.assertions and not book.flaws(book.evaluation):
        raise LedgerError(f"{path} has no assert, so it limits nothing; add one such as `assert spent <= rates.budget`")
    return book


def _with_room(book: _GatedBook) -> _GatedBook:
    if full := book.size_limit.why_full(len(book.document.data), len(book.table)):
        raise LedgerError(full)
    return book


def _project(book: _GatedBook, row: Mapping[str, object], *, append: bool) -> Verdict:
    cells = _cells(book, row)
    before = book.counted()
    cost = _cost(_add(book, cells))
    after = book.counted()
    if negative := _negatives(book, cells) or (["Cost"] if cost and cost < 0 else []):
        raise UsageError(f"{negative[0]} is negative, which a projection cannot be; `record` takes corrections")
    problems = book.problems(after)
    return _worded(book, _verdict(book, before if problems else after, problems, cost, append and not problems))


def _anything_left(book: _GatedBook) -> Verdict:
    now = book.counted()
    problems = book.problems(now)
    if problems and not len(book.table):
        problems = book.problems(book.tally.trial([book.empty_row()]))
    for limit in Limit:
        cap, used = book.cap(limit), number(now, f"calls.{TOTALS[limit]}")
        if not problems and cap is not None and used is not None and used >= cap:
            problems = [f"assert {TOTALS[limit]} <= rates.{CAPS[limit]}: all {canonical(cap)} is used"]
    return _worded(book, _verdict(book, now, problems, None, appended=False))


def _cells(book: _GatedBook, row: Mapping[str, object]) -> dict[str, str]:
    """The row as cells, with every input column filled."""
    columns = f"the columns are {', '.join(book.inputs)}"
    cells = {}
    for header, value in row.items():
        column = book.sheet.columns.get(header) or book.sheet.aliases.get(header)
        if not column or column.rule:
            cause = f"{header} is computed" if column else f"{book.name} has no column {header}"
            raise UsageError(f"{cause}; {columns}")
        cells[column.name] = escape(f"{Decimal(str(value)):f}" if isinstance(value, float | Decimal) else str(value))
        if column.name in COUNT_COLUMNS and not column.is_text and (doubt := ambiguous_count(cells[column.name])):
            if isinstance(value, str):
                raise UsageError(f"{header} is {doubt}")
            cells[column.name] += "0"  # A number from Python is not ambiguous, and its cell must not be.
        found = None if column.is_text else match_number(cells[column.name])
        if found and found.decoration not in (BARE, book.decoration(column.name)):
            raise UsageError(f"{header} must be a plain number, without a unit or exponent; got {value!r}")
    cells = _defaults(book, cells) | cells
    if missing := [header for header in book.inputs if header not in cells]:
        raise UsageError(f"the row is missing {', '.join(missing)}; {columns}")
    return cells


def _defaults(book: _GatedBook, given: dict[str, str]) -> dict[str, str]:
    """What the columns that spendgate adds to the usual six hold if they are not given."""
    if not (book.marker.version and set(FORMAT_1_COLUMNS) - {"Cost"} <= set(book.inputs)):
        return {}
    defaults = {
        "Time": time.strftime(TIME_FORMAT, time.gmtime()),
        "Label": "",
        "Note": "",
        "Fee": "0",
        "ToolCalls": "0",
    }
    if "Provider" in book.inputs:
        defaults["Provider"] = ""
    defaults["ModelCalls"] = "0" if _negatives(book, given) else "1"
    for tokens, rate in zip(TOKEN_COLUMNS[1:3], RATE_COLUMNS[1:3], strict=True):
        if given.get(tokens, "0") == "0":  # Tokens without their rate would be free.
            defaults |= {tokens: "0", rate: "0"}
    return defaults


def _negatives(book: _GatedBook, cells: dict[str, str]) -> list[str]:
    numbers = {header: match_number(cell) for header, cell in cells.items() if not book.sheet.columns[header].is_text}
    return [header for header, found in numbers.items() if found and found.value < 0]


def _add(book: _GatedBook, cells: dict[str, str]) -> Evaluation:
    """Add the row in memory. One that cannot be evaluated would leave the ledger shut for good, so it is an error."""
    after = book.tally.extend([cells])
    last_cells = (column[-1] for column in after.columns.values() if column)
    causes = [cell.cause for cell in last_cells if isinstance(cell, Fault)] + [a.cause for a in after.assertions]
    this_row = f", row {len(book.table) + 1} ("
    if cause := next((cause for cause in causes if cause.startswith("calls.") and this_row in cause), None):
        raise UsageError(f"the row cannot be evaluated: {cause}")
    for rule in book.sheet.of_kind("rule"):  # A figure that is too large fails its whole column.
        if rule.id in book.evaluation.columns and isinstance(fault := after.results[rule], Fault):
            raise UsageError(f"the row cannot be evaluated: {fault.cause}")
    return after


def _save(book: _GatedBook, place: str) -> None:
    edits, lines = book.updates()
    overview, cells = book.overview(), split_lines(lines)
    overview.add(cells)
    added = (book.table.end, book.table.end, lay_out(book.document, book.table, cells))
    data, rows = apply_edits(book.document.data, [*edits, *overview.edits(), added]), len(book.table) + 1
    if book.size_limit.share_used(len(data), rows) > 1:
        raise LedgerError(f"the row was not added, as {book.size_limit.why_full(len(data), rows)}")
    files.replace(place, [data])


def _cost(after: Evaluation) -> Decimal | None:
    cost = after.columns.get("calls.Cost", [None])[-1]
    return cost if isinstance(cost, Decimal) else None


def _verdict(book: _GatedBook, state: Evaluation, problems: list[str], cost: Decimal | None, appended: bool) -> Verdict:
    spent, remaining, budget = (number(state, name) for name in ("calls.spent", "calls.remaining", "rates.budget"))
    if remaining is None and spent is not None and budget is not None:
        remaining = budget - spent
    return Verdict(not problems, book.steps + 1, appended, cost, spent, remaining, budget, problems)


def _worded(book: _GatedBook, verdict: Verdict) -> Verdict:
    amounts = (verdict.cost, verdict.remaining, verdict.budget)
    cost, left, budget = (amount is not None and dollars(nano_down(amount)) for amount in amounts)
    balance = left and budget and f"{left} of {budget} is left"
    if verdict.ok and not cost and not verdict.appended:
        lines = [f"step {verdict.step} may go ahead" + (f": {balance}" if balance else "")]
    elif verdict.ok:
        done, leaving = ("added", "leaving") if verdict.appended else ("fits", "and would leave")
        price = f": it costs {cost}" + (f", {leaving} {left}" if left else "") if cost else ""
        lines = [f"step {verdict.step} {done}{price}"]
    elif flaws := [flaw for flaw in book.flaws(book.counted()) if flaw in verdict.problems]:
        outcome = "was recorded, but cannot be checked" if verdict.appended else "is refused, as it cannot be checked"
        lines = [f"step {verdict.step} {outcome}: {book.name} has an error", *flaws]
    else:
        lines = [f"budget exhausted at step {verdict.step}" + ", which was recorded" * verdict.appended]
        lines += verdict.problems
        if balance:
            lines.append(balance + (f", and this step needs {cost}" if cost and not verdict.appended else ""))
    if book.unrecovered_rows:
        lines.append(
            "the allowance of a run that is still going or never closed counts as spent; "
            f"if it has died, settle it with `spendgate run --ledger {book.name} -- true`"
        )
    return verdict._replace(message="\n  ".join(lines))
