"""The verdict on a ledger, worked out once for the receipt, `check`, `report` and the pages."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from spendgate.budgets.amounts import NOTHING, Amount, Caps, Limit, Limits, dollars
from spendgate.errors import LedgerError
from spendgate.ledger import history, seal
from spendgate.ledger.book import Book
from spendgate.ledger.caps import document_limits
from spendgate.ledger.facts import LimitRaise, RunFacts
from spendgate.ledger.marker import EXPORT_PREFIX
from spendgate.ledger.rows import STATE_NOTES
from spendgate.ledger.run_rows import RecordedRun, recorded_runs
from spendgate.vmark import Finding, check
from spendgate.vmark.findings import counted
from spendgate.vmark.verify import in_report_order


class Standing(IntEnum):
    """From the most reassuring to the least. A ledger has the last of these that is true of it."""

    HELD = 0  # It verifies, within every limit, and there is nothing more to know.
    NOTED = 1  # As above, with something that a reviewer should read: an edit, a raise, a killed run, no run.
    STOPPED = 2  # A limit refused a call, cut a reply or ended the last run.
    UNMETERED = 3  # The last run, or the whole ledger, has no model call.
    OPEN = 4  # A run is still going, or died and was not recovered.
    OVER = 5  # A limit was passed, an assert is false, or a provider billed more than was held.
    UNVERIFIED = 6  # A seal is broken, or a figure is wrong or cannot be worked out.

    @property
    def tone(self) -> str:
        return "good" if self is Standing.HELD else "bad" if self >= Standing.OVER else "warn"


class MarkedCalls(NamedTuple):
    """How many calls have each note."""

    lowered: int = 0
    cut: int = 0
    unpriced: int = 0
    assumed: int = 0
    assumed_nano: int = 0  # What those were charged.


class JudgedRun(NamedTuple):
    """A run, with the row that recovered it if there is one."""

    number: int
    run_id: str
    limits: Limits
    ended: str  # "open", "closed" or "killed".
    spent: Amount
    total: Amount  # What counted against its limits: its own spend, and the ledger's before it.
    unrecorded: Amount | None  # What it may have spent besides. None if it is open and of format 1, so nobody knows.
    breaches: int
    marked: MarkedCalls
    facts: RunFacts | None  # Format 1 has none.
    raises: tuple[LimitRaise, ...]

    @property
    def passed(self) -> list[Limit]:
        """The limits that its own calls took the total past."""
        caps = zip(Limit, self.limits.caps, strict=True)
        return [limit for limit, cap in caps if cap is not None and self.spent[limit] and self.total[limit] > cap]

    @property
    def is_export(self) -> bool:
        """Whether it stands for a period of a named budget, whose refusals no export holds."""
        return self.run_id.startswith(EXPORT_PREFIX)

    @property
    def was_refused(self) -> bool:
        return bool(self.facts and (self.facts.refusals or self.facts.upstream_refused))

    @property
    def was_stopped(self) -> bool:
        return self.was_refused or bool(
            self.marked.cut or (self.facts and (self.facts.expired or self.facts.upstream_cut))
        )


class LedgerVerdict(NamedTuple):
    name: str
    standing: Standing
    findings: list[Finding]  # All that `check` reports.
    seal: str  # The latest digest, if there is one and all are true.
    spent: Amount
    caps: Caps  # Those that `spent` was spent under: the last run's, unless later rows have added to it.
    document_caps: Caps  # Those that the next run would start from.
    marked: MarkedCalls
    runs: list[JudgedRun]
    raises: list[LimitRaise]
    rows: list[RecordedRun]  # The table of runs.

    @property
    def passes(self) -> bool:
        """Whether `check` does."""
        return not any(found.is_problem for found in self.findings)

    @property
    def at_most_nano(self) -> int | None:
        """The most that can have been spent, with what open runs have not recorded. None if nobody knows."""
        gaps = [run.unrecorded for run in self.runs]
        return None if None in gaps else self.spent.nano_usd + sum(gap.nano_usd for gap in gaps if gap)

    @property
    def caps_changed(self) -> bool:
        """Whether `caps` are the last run's, and an earlier run or the ledger now has others."""
        all_caps = {self.document_caps, *(run.limits.caps for run in self.runs)}
        return len(all_caps) > 1 and self.caps == self.runs[-1].limits.caps

    @property
    def is_bound_elsewhere(self) -> bool:
        """Whether something other than `caps` stopped the last run: a named budget, an assert, the deadline."""
        facts = self.runs[-1].facts if self.runs else None
        if not facts:
            return False
        bound = facts.bound if facts.refusals else None
        is_other = bound and (bound.budget or all(bound.limit != limit.setting for limit in Limit))
        return bool(is_other or facts.expired or facts.upstream_refused or facts.upstream_cut)

    @property
    def tightest(self) -> Limit | None:
        """The limit that bound the last run, or else the one with the largest share used."""
        caps = {limit: cap for limit, cap in zip(Limit, self.caps, strict=True) if cap is not None}
        bound = self.runs and self.runs[-1].facts and self.runs[-1].facts.bound
        named = (limit for limit in caps if bound and not bound.budget and bound.limit == limit.setting)
        by_share = max(caps, key=lambda limit: self.spent[limit] / caps[limit] if caps[limit] else 1, default=None)
        return next(named, by_share)


def judge(book: Book, expected_seal: str | None = None) -> LedgerVerdict:
    """`expected_seal` is a digest from a receipt."""
    unreadable: list[Finding] = []
    try:
        rows = recorded_runs(book)
    except LedgerError as error:
        rows, unreadable = [], [Finding("SEAL", error.message)]
    of_seals = seal.findings(book.document, expected_seal, [row.sealed for row in rows])
    findings = [*check(book.evaluation), *book.overview().findings(), *of_seals]
    findings += [] if any(found.is_problem for found in of_seals) else unreadable
    amounts = history.row_amounts(book)
    marks = _Marks(book, amounts)
    runs = list(_judged_runs(rows, amounts, marks))
    last_state = rows[-1].sealed.state if rows else seal.SealedState()
    spent, document_caps = history.total(book, amounts, last_state), document_limits(book).caps
    notes = [*_run_notes(runs), *_edit_notes(book, rows), *_row_notes(rows, amounts)]
    findings += [*book.ambiguous_counts, *(Finding("NOTE", note) for note in notes)]
    later = _sum(amounts[max((row.rows.stop for row in rows if row.ended != "raised"), default=0) :])
    is_sealed = bool(rows) and not any(found.code == "SEAL" for found in findings)
    verdict = LedgerVerdict(
        name=book.name,
        standing=Standing.HELD,
        findings=in_report_order(findings),
        seal=rows[-1].sealed.digest if is_sealed else "",
        spent=spent,
        caps=runs[-1].limits.caps if runs and max(later) <= 0 else document_caps,
        document_caps=document_caps,
        marked=marks.within([range(len(amounts))]),
        runs=runs,
        raises=[each for row in rows for each in row.details.raises],
        rows=rows,
    )
    return verdict._replace(standing=_standing(verdict))


def _standing(verdict: LedgerVerdict) -> Standing:
    runs, last = verdict.runs, verdict.runs[-1] if verdict.runs else None
    if any(found.is_problem and found.code != "ASSERT" for found in verdict.findings):
        return Standing.UNVERIFIED
    caps = zip(verdict.spent, verdict.document_caps, strict=True)
    is_over = any(cap is not None and spent > cap for spent, cap in caps)  # A cap may have no assert.
    if is_over or not verdict.passes or any(run.passed or run.breaches for run in runs):
        return Standing.OVER
    if any(run.ended == "open" for run in runs):
        return Standing.OPEN
    if last and last.was_stopped:
        return Standing.STOPPED
    if not (last.spent.model_calls if last else any(verdict.spent)):
        return Standing.UNMETERED
    facts = (last and last.facts) or RunFacts()
    notable = verdict.findings, verdict.raises, verdict.marked.unpriced, facts.failures, facts.distrusting_hosts
    return Standing.NOTED if any(notable) or not (last and last.facts) else Standing.HELD


def _sum(amounts: Iterable[Amount]) -> Amount:
    return Amount._make(map(sum, zip(NOTHING, *amounts, strict=True)))


class _Marks:
    """Counts the notes of rows. A call's further rows repeat its note or name a part of it, and only add cost."""

    def __init__(self, book: Book, amounts: Sequence[Amount]) -> None:
        self._notes, self._amounts = history.row_notes(book), amounts

    def within(self, spans: Iterable[range]) -> MarkedCalls:
        counts = dict.fromkeys(MarkedCalls._fields, 0)
        marks: list[str] = []
        for row in (row for span in spans for row in span if self._notes[row]):
            amount = self._amounts[row]
            if self._notes[row] not in history.PARTS:
                marks = [mark.partition(" to ")[0] for mark in self._notes[row].split(", ")]
            elif not self._notes[row - 1]:
                marks = []
            is_assumed = STATE_NOTES["assumed"] in marks
            counts["assumed_nano"] += amount.nano_usd * is_assumed
            if amount.model_calls or amount.tool_calls:
                counts["assumed"] += is_assumed
                for name in ("lowered", "cut", "unpriced"):
                    counts[name] += name in marks
        return MarkedCalls(**counts)


def _grouped(rows: list[RecordedRun]) -> list[list[RecordedRun]]:
    """The rows of each run: its own, and the one that recovered it."""
    groups: list[list[RecordedRun]] = []
    for row in rows:
        if groups and row.settles(groups[-1][-1]):
            groups[-1].append(row)
        elif row.ended != "raised":
            groups.append([row])
    return groups


def _judged_runs(rows: list[RecordedRun], amounts: Sequence[Amount], marks: _Marks) -> Iterator[JudgedRun]:
    groups = _grouped(rows)
    edges = [0, *(group[0].rows.start for group in groups)]
    befores = accumulate((_sum(amounts[start:stop]) for start, stop in pairwise(edges)), Amount.plus)
    for number, (group, before) in enumerate(zip(groups, befores, strict=True), 1):
        first, last = group[0], group[-1]
        state, own = first.sealed.state, first.details.spent
        before = before._replace(
            model_calls=state.model_calls - own.model_calls, tool_calls=state.tool_calls - own.tool_calls
        )
        spent = _sum(row.details.spent for row in group)
        yield JudgedRun(
            number=number,
            run_id=last.run_id,
            limits=last.limits,
            ended=last.ended,
            spent=spent,
            total=before.plus(spent),
            unrecorded=NOTHING if last.ended != "open" else last.unrecorded if last.details.allowance else None,
            breaches=sum(row.breaches for row in group),
            marked=marks.within(row.rows for row in group),
            facts=last.details.facts if first.sealed.state.details else None,
            raises=tuple(each for row in group for each in row.details.raises),
        )


def _run_notes(runs: list[JudgedRun]) -> Iterator[str]:
    for run in runs:
        name = f"run {run.number}"
        for limit in run.passed:
            cap = limit.text(run.limits.caps[limit] or 0)
            yield f"{name} took the total to {limit.text(run.total[limit])}, past its {limit.setting} of {cap}"
        if run.breaches:
            yield f"in {name} a provider billed more than was held, for {counted(run.breaches, 'call')}"
        if run.ended == "killed":
            yield f"{name} was killed; what it may have had in flight was charged in full"
        elif run.ended == "open" and run.unrecorded is None:
            yield f"{name} is still going or never closed, so its last calls may be missing"
        elif run.ended == "open" and run.unrecorded is not None:
            more = dollars(run.unrecorded.nano_usd)
            yield f"{name} is still going or never closed, and may have spent {more} more than its rows hold"
        if run is not runs[-1] and run.was_stopped:
            yield f"a limit stopped {name}"


def _edit_notes(book: Book, rows: list[RecordedRun]) -> Iterator[str]:
    """Each setting that was changed by editing the file, which leaves no record of who did it."""
    numbers = {group[0].sealed.digest: f"run {number}" for number, group in enumerate(_grouped(rows), 1)}
    for before, row in pairwise(rows):
        for name, change in seal.changes(before.sealed.state, row.details.opening_params or row.sealed.state.params):
            yield f"{name} was changed {change} before {numbers.get(row.sealed.digest, 'a raise')}"
    for name, change in seal.changes(rows[-1].sealed.state, seal.Rules(book.document).params) if rows else ():
        yield f"{name} was changed {change} after the last run"


def _row_notes(rows: list[RecordedRun], amounts: Sequence[Amount]) -> Iterator[str]:
    """The rows of a sealed ledger that no run wrote."""
    if not rows:
        return
    if added := len(amounts) - rows[-1].rows.stop:
        yield f"{counted(added, 'row')} {'was' if added == 1 else 'were'} added after the last run, unsealed"
    edges = [*(row.rows.start for row in rows[1:]), len(amounts)]
    outside = (amount for row, edge in zip(rows, edges, strict=True) for amount in amounts[row.rows.stop : edge])
    if lowering := [amount.nano_usd for amount in outside if amount.nano_usd < 0]:
        verb = "takes" if len(lowering) == 1 else "take"
        yield f"{counted(len(lowering), 'row')} that no run wrote {verb} {dollars(-sum(lowering))} off the total"
