"""The ledger that a run writes. It does no I/O, and the same arguments and entries always give the same file."""

from collections.abc import Sequence
from decimal import Decimal
from math import floor
from typing import Literal

from spendgate.budgets.limits import MAX_COUNT, NOTHING, Amount, Limits
from spendgate.budgets.money import MAX_USD, dollars, nano_up, usd_text
from spendgate.budgets.records import Entry, Rates
from spendgate.errors import LedgerError
from spendgate.ledger import history, seal, template
from spendgate.ledger.body import Body
from spendgate.ledger.book import Book, number
from spendgate.ledger.cells import as_word, table_row
from spendgate.ledger.marker import RUNS
from spendgate.ledger.rows import name_cell, rate_cells, time_text
from spendgate.vmark import Table

NEEDED_INPUTS = ("Step", "Model", "InputTok", "OutputTok", "InCostPerM", "OutCostPerM")


class RunLedger:
    """`opening` is the file as the run found it, or nothing for a new ledger. Not thread-safe.

    - `limits`: those in force. A flag lowers a cap for this run alone: its row says so, and the document keeps its own.
    - `spent`, `steps`: what the opening had spent, and its last step's number.
    - `has_policy`: its rules go beyond plain limits on exact costs, so each call needs `objection`.
    - `digest`: the seal, as of the last `render`.
    - `full`: why it can take no further call, if it cannot, as of the last `render`.
    - `is_readable`: whether that file is within the size that `check` reads.
    """

    def __init__(self, opening: bytes | None, limits: Limits, *, run_id: str, started: float, name: str) -> None:
        book, earlier = _open(opening, limits, name)
        self._last = earlier[-1] if earlier else seal.SealedRun((), "", seal.Facts())
        self._book, self._body, self._rules = book, Body(book), seal.Rules(book.document)
        _require_sound(book, self._body)
        self.limits = _caps(book).tightest(limits)
        self.spent = _spent(book, self._last.facts)
        self.steps = self._last.facts.steps + len(book.table) - self._last.facts.rows
        self.has_policy = not self._body.is_plain
        self.digest = ""
        self.full: str | None = None
        self.is_readable = True

        changed = [
            f"; {param} changed {change}" for param, change in seal.changes(self._last.facts, self._rules.params)
        ]
        self._heading = (name_cell(run_id), time_text(started), _caps_text(self.limits) + "".join(changed))
        self._ended = "open"
        self._pending: list[Entry] = []
        self._total, self._breaches, self._last_step = NOTHING, 0, self.steps
        self._card = _rate_card(book)
        self._rates_met: dict[tuple[str, Rates], None] = {}

    def objection(self, projected: Sequence[Entry]) -> str | None:
        """With these worst cases added, the assert that fails or cannot be evaluated, if any does."""
        self._catch_up()
        return next(iter(self._book.problems(self._body.trial(projected))), None)

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)

    def end(self, how: Literal["closed", "killed"]) -> None:
        self._ended = how

    def render(self) -> list[bytes]:
        """The whole file, in chunks that later calls leave alone."""
        self._catch_up()
        edits, rows = self._body.parts()
        document, runs = self._book.document, self._book.document.sheets[RUNS].table
        assert runs is not None
        pieces = [(start, end, [text]) for start, end, text in edits]
        pieces.append((self._book.table.end, self._book.table.end, rows))
        pieces.append((runs.end, runs.end, [self._line(self._seal().row())]))
        if self._card is not None:
            pieces.append((self._card.end, self._card.end, self._new_rates(self._card)))
        chunks, at = [], 0
        for start, end, texts in sorted(pieces, key=lambda piece: piece[:2]):
            chunks += [document.data[at:start], *texts]
            at = end
        chunks.append(document.data[at:])
        size = sum(map(len, chunks)), self._body.row_count
        self.full, self.is_readable = self._book.why_full(*size), self._book.share_used(*size) <= 1
        return chunks

    def _catch_up(self) -> None:
        entries, self._pending = self._pending, []
        for entry in entries:
            self._total = self._total.plus(entry.amount)
            self._breaches += entry.breach
            self._last_step = max(self._last_step, entry.step)
            for line in entry.lines:
                if any(line.rates):
                    self._rates_met[line.model, line.rates] = None
        self._body.extend(entries)

    def _seal(self) -> seal.SealedRun:
        rules, total, everything = self._rules, self._total, self.spent.plus(self._total)
        cells = (*self._heading, str(total.model_calls), usd_text(total.nano_usd), str(self._breaches), self._ended)
        facts = seal.Facts(self._body.row_count, self._last_step, *everything[2:], rules.tags, rules.params)
        self.digest = seal.digest(self._last.digest, self._body.row_hash, rules.texts, cells, facts)
        return seal.SealedRun(cells, self.digest, facts)

    def _new_rates(self, card: Table) -> list[bytes]:
        listed = set(zip(*map(card.sources, range(len(card.headers))), strict=True))
        met = dict.fromkeys((name_cell(model), *rate_cells(rates)) for model, rates in self._rates_met)
        return [self._line(row) for row in met if row not in listed]

    def _line(self, cells: Sequence[str]) -> bytes:
        return table_row(cells).encode() + self._book.document.newline


def _open(opening: bytes | None, limits: Limits, name: str) -> tuple[Book, list[seal.SealedRun]]:
    """The document with a table of runs to add to, and the runs that are in it."""
    if not opening or opening.isspace():
        return Book(template.new_ledger(limits, sealed=True).encode(), name), []
    book = Book(opening, name)
    if full := book.why_full(len(opening), len(book.table)):
        raise LedgerError(full)
    if book.runs:
        return book, book.runs
    section = ("\n" if opening.endswith(b"\n") else "\n\n") + template.runs_section()
    book = Book(opening + section.encode().replace(b"\n", book.document.newline), name)
    if RUNS not in book.document.sheets:
        raise LedgerError(f"{name} ends inside a code fence or a comment; close it")
    return book, []


def _require_sound(book: Book, body: Body) -> None:
    missing = [header for header in NEEDED_INPUTS if header not in book.inputs]
    if missing or "Cost" in book.inputs or "Cost" not in book.sheet.columns:
        needs = f"the input columns {', '.join(missing)}" if missing else "a column Cost that a rule computes"
        raise LedgerError(f"a run cannot enter its calls in {book.name}: the table of calls needs {needs}")
    if flaws := body.flaws():
        raise LedgerError(f"{book.name} cannot be verified, so no call is sent: {flaws[0]}")
    rates = book.document.sheets.get("rates")
    if rates and "budget" in rates.scalars and book.cap(0) is None:
        raise LedgerError(f"rates.budget in {book.name} is not a number; `spendgate check` says more")
    breaches, accepted = (number(book.evaluation, f"{RUNS}.{name}") or 0 for name in ("breaches", "accepted_breaches"))
    if breaches > accepted:
        raise LedgerError(
            f"{book.name} records a breach: a provider billed more than was held. "
            f"To go on, review the marked rows and set `accepted_breaches` to {breaches}, or start a new ledger"
        )


def _caps(book: Book) -> Limits:
    usd, *counts = map(book.cap, range(4))
    tokens, model_calls, tool_calls = (None if n is None else min(max(floor(n), 0), MAX_COUNT) for n in counts)
    return Limits(None if usd is None else min(max(usd, Decimal(0)), Decimal(MAX_USD)), tokens, model_calls, tool_calls)


def _spent(book: Book, sealed: seal.Facts) -> Amount:
    exact_nano = tokens = 0
    for line in history.lines(book):
        exact_nano += line.nano_usd
        tokens += line.tokens
    stated = number(book.evaluation, "calls.spent")
    stated_nano = sum(history.numbers(book, "Cost", nano_up)) if stated is None else nano_up(stated)
    # A table without these columns leaves the counts to the last seal.
    counts = {"ModelCalls": sealed.model_calls + len(book.table) - sealed.rows, "ToolCalls": sealed.tool_calls}
    calls = (sum(history.numbers(book, name)) if name in book.inputs else count for name, count in counts.items())
    return Amount._make(max(amount, 0) for amount in (max(exact_nano, stated_nano), tokens, *calls))


def _rate_card(book: Book) -> Table | None:
    """The table that lists each model's rates, if it is ours to add to."""
    sheet = book.document.sheets.get("rates")
    if sheet is None or sheet.table is None or any(column.is_read or column.rule for column in sheet.columns.values()):
        return None
    return sheet.table if tuple(sheet.table.headers) == template.CARD_COLUMNS else None


def _caps_text(limits: Limits) -> str:
    nano_usd, *counts = limits.caps
    nouns = ("tokens", "model calls", "tool calls")
    parts = [] if nano_usd is None else [dollars(nano_usd)]
    parts += [f"{count} {noun}" for count, noun in zip(counts, nouns, strict=True) if count is not None]
    if limits.deadline is not None:
        parts.append(f"deadline {limits.deadline}")
    text = ", ".join(parts) or "none"
    return text if nano_usd is not None else as_word(text)
