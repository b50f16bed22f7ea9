"""The table of runs, read back as runs: what each was allowed, what it spent and how it ended."""

import re
from datetime import timedelta
from decimal import Decimal
from itertools import zip_longest
from typing import NamedTuple

from spendgate.budgets.amounts import NOTHING, Amount, Limits, dollars, nano_up
from spendgate.errors import LedgerError
from spendgate.ledger import history
from spendgate.ledger.book import Book
from spendgate.ledger.cells import as_word, unescape
from spendgate.ledger.facts import RunDetails
from spendgate.ledger.seal import SealedRun

_NOUNS = {"max_tokens": "tokens", "max_model_calls": "model calls", "max_tool_calls": "tool calls"}


class RecordedRun(NamedTuple):
    """One row of the table of runs. A run that was recovered has two, and `spendgate raise` adds one of its own."""

    run_id: str
    started: float
    limits: Limits
    ended: str  # "open", "closed", "killed" or "raised".
    breaches: int
    rows: range  # Those of the table of calls that it wrote.
    details: RunDetails
    sealed: SealedRun

    def settles(self, before: "RecordedRun") -> bool:
        """Whether this is the row with which recovery closed that one."""
        return (before.ended, self.ended) == ("open", "killed") and before.run_id == self.run_id

    @property
    def written(self) -> history.RunRows:
        return history.RunRows(self.rows, self.run_id, self.started, self.details.facts.tags, self.details.provider)

    @property
    def unrecorded(self) -> Amount:
        """What its allowance leaves room for beyond its rows."""
        allowance = self.details.allowance or NOTHING
        return allowance.minus(self.details.spent).highest(NOTHING)


class UnclosedRun(NamedTuple):
    """The last run on a ledger, if its row is still open."""

    run_id: str
    started: float  # To the second.
    limits: Limits
    recorded: Amount  # What its rows hold.
    allowance: Amount | None  # The most that it can have spent. A run of format 1 states none.
    entries: int  # How many entries its rows hold: the first that many that were added.


def recorded_runs(book: Book) -> list[RecordedRun]:
    """Raises if a seal is broken."""
    runs: list[RecordedRun] = []
    amounts = [] if all(sealed.state.details for sealed in book.runs) else history.row_amounts(book)
    for sealed in book.runs:
        try:
            runs.append(_read(amounts, sealed, runs[-1].rows.stop if runs else 0))
        except (ValueError, ArithmeticError):
            raise LedgerError(
                f"row {len(runs) + 1} of the runs in {book.name} is not as spendgate writes it; "
                "restore the file, or start a new ledger"
            ) from None
    return runs


def unclosed_run(runs: list[RecordedRun]) -> UnclosedRun | None:
    if not runs or (last := runs[-1]).ended != "open":
        return None
    details = last.details
    return UnclosedRun(last.run_id, last.started, last.limits, details.spent, details.allowance, details.entries)


def unrecovered(runs: list[RecordedRun]) -> Amount:
    """What open runs may have spent that no row holds."""
    total = NOTHING
    for run, after in zip_longest(runs, runs[1:]):
        if run.ended == "open" and not (after and after.settles(run)):
            total = total.plus(run.unrecorded)
    return total


def caps_text(limits: Limits) -> str:
    """A run's limits, as its row states them."""
    nano_usd = limits.caps.nano_usd
    parts = [] if nano_usd is None else [dollars(nano_usd)]
    parts += [f"{count} {noun}" for setting, noun in _NOUNS.items() if (count := getattr(limits, setting)) is not None]
    if limits.deadline is not None:
        parts.append(f"deadline {limits.deadline}")
    text = ", ".join(parts) or "none"
    return text if nano_usd is not None else as_word(text)


def _parse_caps(cell: str) -> Limits:
    text = unescape(cell).partition(";")[0]
    usd = re.match(r"\$([0-9.]+)", text)
    counts = {setting: int(n[1]) for setting, noun in _NOUNS.items() if (n := re.search(rf"([0-9]+) {noun}", text))}
    deadline = None
    if found := re.search(r"deadline (?:([0-9]+) days?, )?([0-9]+):([0-9]+):([0-9.]+)", text):
        days, hours, minutes, seconds = map(float, found.groups("0"))
        deadline = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    return Limits(max_usd=Decimal(usd[1]) if usd else None, deadline=deadline, **counts)


def _read(amounts: list[Amount], sealed: SealedRun, sealed_before: int) -> RecordedRun:
    run_id, started, caps, calls, spent, breaches, _ = sealed.cells
    if sealed.state.details:
        details = RunDetails.parse(sealed.state.details)
    else:
        stated = Amount(nano_usd=nano_up(Decimal(spent)), model_calls=int(calls))
        details = _format_1_details(amounts, stated, range(sealed_before, sealed.state.rows))
    rows = range(details.first_row, sealed.state.rows)
    heading = unescape(run_id), history.seconds(started), _parse_caps(caps)
    return RecordedRun(*heading, sealed.ended, int(breaches), rows, details, sealed)


def _format_1_details(amounts: list[Amount], stated: Amount, sealed_rows: range) -> RunDetails:
    """Format 1 does not say where a run's rows begin. They are the last of those it sealed that make up its totals."""
    first, spent, entries = sealed_rows.stop, NOTHING, 0
    while first > sealed_rows.start and (spent.nano_usd < stated.nano_usd or spent.model_calls < stated.model_calls):
        first -= 1
        spent = spent.plus(amounts[first])
        entries += bool(amounts[first].model_calls or amounts[first].tool_calls)
    spent = spent._replace(nano_usd=stated.nano_usd, model_calls=stated.model_calls)
    return RunDetails(first_row=first, entries=entries, spent=spent)
