"""The ledger that a run writes. It does no I/O, and the same arguments and entries always give the same file."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from spendgate.budgets.amounts import NOTHING, UNLIMITED, Amount, Limit, Limits, dollars, usd_text
from spendgate.budgets.records import Entry, Rates
from spendgate.budgets.value import replace
from spendgate.errors import LedgerError, UsageError
from spendgate.ledger import history, seal, template
from spendgate.ledger.book import Book, number
from spendgate.ledger.call_table import CallTable
from spendgate.ledger.caps import cap_edits, document_limits, raised
from spendgate.ledger.cells import escape
from spendgate.ledger.facts import LimitRaise, RunDetails, RunFacts
from spendgate.ledger.marker import RUNS, upgrade_edits
from spendgate.ledger.overview import table_row
from spendgate.ledger.rows import comment_json, name_cell, rate_cells, time_text
from spendgate.ledger.run_rows import RecordedRun, caps_text, recorded_runs, unclosed_run, unrecovered
from spendgate.vmark import Table, apply_edits

NEEDED_INPUTS = ("Step", "Model", "InputTok", "OutputTok", "InCostPerM", "OutCostPerM")
MAX_NAMES = 50  # Of hosts, and of credentials, in a run's row. The rest are only counted.
_BATCH = 1000  # Entries turned into rows at a time, which bounds the memory of a long export.


class RunLedger:
    """`opening` is the file as the run found it, or nothing for a new ledger. Not thread-safe.

    - `limits`: those in force. A flag lowers a cap for this run alone: its row says so, and the document keeps its own.
    - `spent`, `steps`: what the opening had spent, with any allowance that was not recovered, and its last step.
    - `unclosed`: the opening's last run, if that is still open. Settle it with `recovering` before spending.
    - `has_policy`: its rules go beyond plain limits on exact costs, so each call needs `objection`.
    - `allowance`, `facts`: set by the caller before `render`. The allowance is the most that this run can have spent.
    - `digest`: the seal, as of the last `render`.
    - `full`: why it can take no further call, if it cannot, as of the last `render`.
    - `cut`: how many of its calls stopped at a lowered limit, as of the last `render`.
    - `is_readable`: whether that file is within the size that `check` reads.

    With `to_spend` false it only records, so it opens a ledger that a breach or its size has shut.
    """

    def __init__(
        self, opening: bytes | None, limits: Limits, *, run_id: str, started: float, name: str, to_spend: bool = True
    ) -> None:
        book, self._earlier = _open(opening, limits, name)
        self._load(book)
        self._last = self._earlier[-1].sealed if self._earlier else seal.SealedRun((), "", seal.SealedState())
        self.unclosed = unclosed_run(self._earlier)
        self.full: str | None = None
        self._shut = None
        if to_spend and opening:  # A new ledger is sound.
            _require_sound(book, self._table)
            self._shut = self.full = _why_shut(book)
            if self._shut and not self.unclosed:  # An open run must be settled first, whatever else is wrong.
                raise LedgerError(self._shut)
        self.limits = document_limits(book).tightest(limits)
        total = history.total(book, history.row_amounts(book), self._last.state)
        self._recorded = total.highest(NOTHING)
        self.spent = self._recorded.plus(unrecovered(self._earlier))
        self.steps = self._last.state.steps + len(book.table) - self._last.state.rows
        self.has_policy = not self._table.is_plain
        self.allowance: Amount | None = None
        self.facts = RunFacts()
        self.digest = ""
        self.cut = 0
        self.is_readable = True

        self._run_id, self._started, self._ended = run_id, started, "open"
        self._first_row, self._opening_params = len(book.table), self._rules.params
        self._raises: list[LimitRaise] = []
        self._providers: set[str] = set()
        self._pending: list[Entry] = []
        self._total, self._entries, self._breaches, self._last_step = NOTHING, 0, 0, self.steps
        self._rates_met: dict[tuple[str, Rates], None] = {}
        self._heading = self._heading_cells()

    @classmethod
    def recovering(cls, opening: bytes, name: str) -> "RunLedger":
        """Goes on from a file whose last run is open, and only adds to it: `add` what is missing, then `end`."""
        ledger = cls(opening, UNLIMITED, run_id="", started=0, name=name, to_spend=False)
        if not ledger.unclosed:
            raise LedgerError(f"{name} has no open run to recover")
        last = ledger._earlier[-1]
        ledger._run_id, ledger._started, ledger.limits = last.run_id, last.started, last.limits
        ledger.facts, ledger.spent = last.details.facts, ledger.spent.minus(last.unrecorded)
        ledger.allowance = last.unrecorded if last.details.allowance else None
        ledger._heading = ledger._heading_cells()
        return ledger

    def _load(self, book: Book) -> None:
        self._book, self._table, self._rules = book, CallTable(book), seal.Rules(book.document)
        self._card = _rate_card(book)
        columns = map(self._card.sources, range(len(self._card.headers))) if self._card is not None else ()
        self._rates_listed = set(zip(*columns, strict=True))
        self._upgrade = upgrade_edits(book.document)

    def objection(self, projected: Sequence[Entry]) -> str | None:
        """With these worst cases added, the assert that fails or cannot be evaluated, if any does."""
        self._catch_up()
        return next(iter(self._book.problems(self._table.trial(projected))), None)

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)

    def raise_limits(self, limits: Limits, who: str, at: float, others: Sequence[LimitRaise] = ()) -> None:
        """Raise each limit that `limits` sets, and the document's cap if that is lower. An error changes nothing.

        `others` are recorded with them.
        """
        new_limits, raises = raised(self.limits, limits, who, at)
        if cap_edits(self._book, limits):
            book = Book(b"".join(self._chunks([])), self._book.name)
            self._load(Book(apply_edits(book.document.data, cap_edits(book, limits)), book.name))
        self.limits = new_limits
        self._raises += [*raises, *others]
        self._heading = self._heading_cells()

    def end(self, how: Literal["closed", "killed", "raised"]) -> None:
        self._ended = how

    def render(self) -> list[bytes]:
        """The whole file, in chunks that later calls leave alone."""
        chunks = self._chunks(None)
        size, limit = (sum(map(len, chunks)), self._table.row_count), self._book.size_limit
        self.full, self.is_readable = self._shut or limit.why_full(*size), limit.share_used(*size) <= 1
        return chunks

    def _chunks(self, own_row: list[bytes] | None) -> list[bytes]:
        """The file, with these lines in place of the run's own row."""
        self._catch_up()
        edits, rows = self._table.parts()
        document, runs = self._book.document, self._book.document.sheets[RUNS].table
        assert runs is not None
        pieces = [(start, end, [text]) for start, end, text in (*edits, *self._upgrade)]
        pieces.append((self._book.table.end, self._book.table.end, rows))
        pieces.append((runs.end, runs.end, [self._line(self._seal().row())] if own_row is None else own_row))
        if self._card is not None:
            pieces.append((self._card.end, self._card.end, self._new_rates()))
        chunks, at = [], 0
        for start, end, texts in sorted(pieces, key=lambda piece: piece[:2]):
            chunks += [document.data[at:start], *texts]
            at = end
        return [*chunks, document.data[at:]]

    def _catch_up(self) -> None:
        entries, self._pending = self._pending, []
        self._entries += len(entries)
        for entry in entries:
            self._total = self._total.plus(entry.amount)
            self._providers.add(entry.provider)
            self._breaches += entry.breach
            self.cut += entry.cut
            self._last_step = max(self._last_step, entry.step)
            for line in entry.lines:
                if any(line.rates):
                    self._rates_met[line.model, line.rates] = None
        layout, tags = self._table.layout, self.facts.tags
        for start in range(0, len(entries), _BATCH):
            self._table.extend(
                [row for e in entries[start : start + _BATCH] for row in layout.rows(e, self._run_id, tags)]
            )

    def _seal(self) -> seal.SealedRun:
        rules, total, everything = self._rules, self._total, self._recorded.plus(self._total)
        allowance = self.allowance if self._ended == "open" else None
        named = self._providers - {""}
        details = RunDetails(
            first_row=self._first_row,
            entries=self._entries,
            spent=total,
            allowance=allowance and allowance.highest(total),
            raises=tuple(self._raises),
            opening_params=None if self._opening_params == rules.params else self._opening_params,
            provider="" if self._table.layout.comment_column or len(named) != 1 else min(named),
            facts=_bounded(self.facts),
        )
        state = seal.SealedState(
            rows=self._table.row_count,
            steps=self._last_step,
            model_calls=everything.model_calls,
            tool_calls=everything.tool_calls,
            rules=rules.tags,
            params=rules.params,
            details=comment_json(msgspec.to_builtins(details)),
        )
        ended = self._ended + (f", at most {dollars(details.allowance.nano_usd)}" if details.allowance else "")
        cells = (*self._heading, str(total.model_calls), usd_text(total.nano_usd), str(self._breaches), ended)
        self.digest = seal.digest(self._last.digest, self._table.row_hash, rules.texts, cells, state)
        return seal.SealedRun(cells, self.digest, state)

    def _heading_cells(self) -> tuple[str, str, str]:
        """Those of the run's row that its calls do not change: its id, its start and its caps."""
        edited = (f"{name} changed {change}" for name, change in seal.changes(self._last.state, self._opening_params))
        raises = (f"{r.setting} raised from {r.old} to {r.new} by {r.who} at {time_text(r.at)}" for r in self._raises)
        caps = "; ".join([caps_text(self.limits), *edited, *map(escape, raises)])
        return name_cell(self._run_id), time_text(self._started), caps

    def _new_rates(self) -> list[bytes]:
        met = dict.fromkeys((name_cell(model), *rate_cells(rates)) for model, rates in self._rates_met)
        return [self._line(row) for row in met if row not in self._rates_listed]

    def _line(self, cells: Sequence[str]) -> bytes:
        return table_row(cells).encode() + self._book.document.newline


def raise_closed(opening: bytes, limits: Limits, who: str, at: float, *, name: str) -> bytes:
    """A ledger that no run has open, with its caps raised and a sealed row that says by whom and when."""
    if limits.deadline is not None:
        raise UsageError(f"a ledger keeps no deadline; give the next run on {name} its own --deadline")
    if not opening.strip():
        raise LedgerError(f"{name} is empty, so it has no cap to raise; `spendgate init` writes a new ledger")
    ledger = RunLedger(opening, UNLIMITED, run_id="raise", started=at, name=name, to_spend=False)
    if ledger.unclosed:
        raise LedgerError(
            f"the last run on {name} never closed; settle it with `spendgate run --ledger {name} -- true`"
        )
    before = ledger.limits
    ledger.raise_limits(limits, who, at)
    ledger.end("raised")
    return opening if ledger.limits == before else b"".join(ledger.render())


def _bounded(facts: RunFacts) -> RunFacts:
    return replace(
        facts,
        other_hosts=facts.other_hosts[:MAX_NAMES],
        more_hosts=facts.more_hosts + len(facts.other_hosts[MAX_NAMES:]),
        refused_hosts=facts.refused_hosts[:MAX_NAMES],
        distrusting_hosts=facts.distrusting_hosts[:MAX_NAMES],
        own_credentials=facts.own_credentials[:MAX_NAMES],
    )


def _open(opening: bytes | None, limits: Limits, name: str) -> tuple[Book, list[RecordedRun]]:
    """The document with a table of runs to add to, and the runs that are in it."""
    if not opening or opening.isspace():
        return Book(template.new_ledger(limits, sealed=True).encode(), name), []
    book = Book(opening, name)
    if book.runs:
        return book, recorded_runs(book)
    section = ("\n" if opening.endswith(b"\n") else "\n\n") + template.runs_section()
    book = Book(opening + section.encode().replace(b"\n", book.document.newline), name)
    if RUNS not in book.document.sheets:
        raise LedgerError(f"{name} ends inside a code fence or a comment; close it")
    return book, []


def _require_sound(book: Book, table: CallTable) -> None:
    missing = [header for header in NEEDED_INPUTS if header not in book.inputs]
    if missing or "Cost" in book.inputs or "Cost" not in book.sheet.columns:
        needs = f"the input columns {', '.join(missing)}" if missing else "a column Cost that a rule computes"
        raise LedgerError(f"a run cannot enter its calls in {book.name}: the table of calls needs {needs}")
    if flaws := table.flaws():
        raise LedgerError(f"{book.name} cannot be verified, so no call is sent: {flaws[0]}")
    rates = book.document.sheets.get("rates")
    if rates and "budget" in rates.scalars and book.cap(Limit.USD) is None:
        raise LedgerError(f"rates.budget in {book.name} is not a number; `spendgate check` says more")


def _why_shut(book: Book) -> str | None:
    breaches, accepted = (number(book.evaluation, f"{RUNS}.{name}") or 0 for name in ("breaches", "accepted_breaches"))
    if breaches > accepted:
        return (
            f"{book.name} records a breach: a provider billed more than was held. "
            f"To go on, review the marked rows and set `accepted_breaches` to {breaches}, or start a new ledger"
        )
    return book.size_limit.why_full(len(book.document.data), len(book.table))


def _rate_card(book: Book) -> Table | None:
    """The table that lists each model's rates, if it is ours to add to."""
    sheet = book.document.sheets.get("rates")
    if sheet is None or sheet.table is None or any(column.is_read or column.rule for column in sheet.columns.values()):
        return None
    return sheet.table if tuple(sheet.table.headers) == template.CARD_COLUMNS else None
